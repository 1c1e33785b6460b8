"""Figures of activations and runs. They use no global Matplotlib state, and need no display."""
