"""The CPU backend of the operator, written in Numba."""
