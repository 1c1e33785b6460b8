"""Compare variants of a model over folds and seeds."""
