"""Densities and changes of variables that propose values of theta."""
