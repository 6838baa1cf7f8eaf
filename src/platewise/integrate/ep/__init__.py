"""Several grouping factors: expectation propagation, with a correction for what it leaves out."""
