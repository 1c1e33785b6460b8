"""Solvers for the symmetric linear systems of second-order steps. All ranks get rank 0's result."""

import torch
from torch import Tensor

from adactflow import distributed
from adactflow.errors import Diverged

MIN_DAMPING = 1e-12
# A diagonal entry below this fraction of the largest is treated as 0.
MIN_RELATIVE_DIAGONAL = 1e-14
# A column is linearly dependent if the earlier columns explain all but this fraction of its square.
MIN_SQUARED_PIVOT = 1e-11


def solve_damped(matrix: Tensor, vector: Tensor, damping: float = 0.0) -> Tensor:
    """Solve (matrix + damping * its diagonal) z = vector. A singular matrix is damped further."""
    scaled_matrix, scale = _scale_to_unit_diagonal(matrix, vector)
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    damping = max(damping, MIN_DAMPING)
    while True:
        cholesky, failed_minor = torch.linalg.cholesky_ex(scaled_matrix + damping * identity)
        if not failed_minor:
            solution = torch.cholesky_solve((scale * vector)[:, None], cholesky)[:, 0]
            return distributed.broadcast(scale * solution)
        damping *= 100


def solve_orthogonal_least_squares(gram: Tensor, correlations: Tensor) -> Tensor:
    """Solve gram W = correlations, with zero weights on columns that depend on earlier ones.

    The inverse of the Cholesky factor is the Gram-Schmidt basis, so its pivots show dependence.
    """
    scaled_gram, scale = _scale_to_unit_diagonal(gram, correlations)
    columns = scale.nonzero()[:, 0]
    while True:
        cholesky, failed_minor = torch.linalg.cholesky_ex(scaled_gram[columns][:, columns])
        is_dependent = ~(cholesky.diagonal().square() > MIN_SQUARED_PIVOT)  # also true for NaN
        if failed_minor:
            is_dependent[failed_minor - 1] = True
        if not is_dependent.any():
            break
        columns = columns[columns != columns[is_dependent][0]]
    weights = torch.zeros_like(correlations)
    weights[columns] = torch.cholesky_solve((scale[:, None] * correlations)[columns], cholesky)
    return distributed.broadcast(scale[:, None] * weights)


def _scale_to_unit_diagonal(matrix: Tensor, right_hand_side: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scaled matrix and the scale, which is 0 where the diagonal is negligible."""
    if not (matrix.isfinite().all() and right_hand_side.isfinite().all()):
        raise Diverged("the curvature or the gradient is not finite")
    diagonal = matrix.diagonal()
    scale = torch.where(diagonal > MIN_RELATIVE_DIAGONAL * diagonal.max(), diagonal.rsqrt(), 0)
    return matrix * scale * scale[:, None], scale
