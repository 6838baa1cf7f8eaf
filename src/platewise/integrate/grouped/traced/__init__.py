"""Groups of any `Hierarchy`: derivatives by JAX, in compiled programs."""
