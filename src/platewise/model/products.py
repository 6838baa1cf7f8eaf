"""Small matrix products, rewritten as elementwise arithmetic."""

from platewise.model.rewrites import without_small_products as call

__all__ = ["call"]
