"""The front end for models written as JAX functions or in NumPyro."""
