"""How a deep model is trained."""
