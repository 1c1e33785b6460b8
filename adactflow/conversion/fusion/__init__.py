"""Run a piecewise activation in one kernel with the adjacent BatchNorm, residual or gate."""
