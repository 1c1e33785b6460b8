"""`fit` and `evaluate`: configure, train and score one model."""
