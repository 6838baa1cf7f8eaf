"""Groups of a formula: derivatives from its linear predictor, with nothing to compile."""
