"""Many responses of one design, each with a fit and a verdict of its own."""
