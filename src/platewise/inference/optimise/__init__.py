"""The mode of the marginal density, and its curvature."""
