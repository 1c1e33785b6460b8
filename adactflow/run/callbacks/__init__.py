"""Callbacks that `fit` adds to its Trainer."""
