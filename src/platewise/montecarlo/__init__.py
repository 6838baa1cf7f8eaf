"""Draws, weights, chains and their diagnostics. Nothing here knows of groups."""
