"""A forwarder for the predictor."""

from platewise.mixed.formula.design import positive_rows

__all__ = ["positive_rows"]
