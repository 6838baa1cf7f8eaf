"""The front end for mixed models written as formulas."""
