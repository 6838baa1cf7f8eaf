"""One grouping factor: a Laplace proposal and importance weights in each group."""
