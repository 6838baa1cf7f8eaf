"""The global step: optimisers, the correction of the Gaussian, and the verdict."""
