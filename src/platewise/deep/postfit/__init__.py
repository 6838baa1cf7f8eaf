"""What a fitted deep model is asked."""
