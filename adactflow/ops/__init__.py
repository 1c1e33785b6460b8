"""The per-channel piecewise-polynomial operator that evaluates every piecewise activation."""

from adactflow.ops.dispatch import piecewise
from adactflow.ops.operands import Norm
from adactflow.ops.statistics import batch_statistics

__all__ = ["Norm", "batch_statistics", "piecewise"]
