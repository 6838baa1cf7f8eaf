"""Tables in, and saved fits in and out."""
