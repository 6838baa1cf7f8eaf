"""What every kind of fit tells its user."""
