"""A NumPyro model, split into a `Hierarchy` and its `Groups`."""
