"""What a fitted mixed model is asked."""
