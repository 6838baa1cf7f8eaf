"""The errors and intervals of a maximum-likelihood fit."""
