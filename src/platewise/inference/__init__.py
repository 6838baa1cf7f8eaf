"""Inference on the global parameters theta, and the verdict on it."""
