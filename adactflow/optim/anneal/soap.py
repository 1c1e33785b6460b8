"""SOAP (Vyas et al., 2024): Adam in the eigenbases of a gradient's row and column moments.

The first axis of every tensor is the ensemble member, so that members can be sharded over ranks.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

ADAM_BETA1 = 0.9
ADAM_BETA2 = 0.97
# Above float32's rounding error in a gradient, which is all that some rotated coordinates contain.
EPSILON = 1e-6
# A longer side of a matrix is not rotated, because its eigenbasis costs the cube of its length.
MAX_ROTATED_SIZE = 320
MOMENT_DECAY = 0.95
MOMENT_UPDATE_INTERVAL = 3
BASIS_UPDATE_INTERVAL = 48
# Smaller values are flushed to 0, because most CPUs are slow on subnormal numbers.
MIN_MAGNITUDE = 1e-30

# Stored in checkpoints. The keys are "momentum" and "square" (Adam's averages), and for each side
# that is rotated, "rows axes" and "rows moments" or "columns axes" and "columns moments".
SoapState = dict[str, Tensor]


def create_state(value: Tensor, is_matrix: bool) -> SoapState:
    """Return the initial state for `value`. Without `is_matrix`, the update is plain Adam."""
    state = {"momentum": torch.zeros_like(value), "square": torch.zeros_like(value)}
    for side, size in zip(("rows", "columns"), value.shape[1:], strict=False):
        if is_matrix and size <= MAX_ROTATED_SIZE:
            state[f"{side} axes"] = torch.eye(size).to(value).repeat(len(value), 1, 1)
            state[f"{side} moments"] = torch.zeros_like(state[f"{side} axes"])
    return state


def compute_update(state: SoapState, gradient: Tensor, step: int) -> Tensor:
    """Advance `state`, and return the change to subtract at a learning rate of 1. `step` >= 1."""
    is_warmup_update = step < BASIS_UPDATE_INTERVAL and step.bit_count() == 1
    if is_warmup_update or step % MOMENT_UPDATE_INTERVAL == 0:
        _accumulate_moments(state, gradient)
    if is_warmup_update or step % BASIS_UPDATE_INTERVAL == 0:
        _update_bases(state)
    bases = state.get("rows axes"), state.get("columns axes")
    gradient = _rotate_matrix(gradient, *bases)
    # These interpolation weights include Adam's bias correction.
    momentum = state["momentum"].lerp_(gradient, (1 - ADAM_BETA1) / (1 - ADAM_BETA1**step))
    square = state["square"].lerp_(gradient.square(), (1 - ADAM_BETA2) / (1 - ADAM_BETA2**step))
    update = square.add(EPSILON**2).rsqrt_().mul_(momentum)
    return _rotate_matrix(update, *(None if basis is None else basis.mT for basis in bases))


def _rotate_matrix(matrix: Tensor, row_basis: Tensor | None, column_basis: Tensor | None) -> Tensor:
    matrix = matrix if row_basis is None else torch.bmm(row_basis.mT, matrix)
    return matrix if column_basis is None else torch.bmm(matrix, column_basis)


def _accumulate_moments(state: SoapState, gradient: Tensor) -> None:
    for key, matrix in (("rows moments", gradient), ("columns moments", gradient.mT)):
        if key in state:
            state[key].baddbmm_(matrix, matrix.mT, beta=MOMENT_DECAY)


def _update_bases(state: SoapState) -> None:
    """Take one step of orthogonal iteration, and rotate Adam's averages into the new bases."""
    rotations: list[Tensor | None] = [None, None]
    for index, side in enumerate(("rows", "columns")):
        if f"{side} axes" in state:
            basis, moments = state[f"{side} axes"], state[f"{side} moments"]
            # The shift keeps directions with no gradient from following rounding errors.
            shift = 1e-4 * moments.diagonal(0, 1, 2).mean(1)[:, None, None] + EPSILON**2
            state[f"{side} axes"] = torch.linalg.qr(moments @ basis + shift * basis).Q
            rotations[index] = basis.mT @ state[f"{side} axes"]
    state["momentum"] = _rotate_matrix(state["momentum"], *rotations)
    squared_rotations = (None if rotation is None else rotation.square() for rotation in rotations)
    state["square"] = _rotate_matrix(state["square"], *squared_rotations)
    for key in state.keys() - {"value"}:  # the caller keeps its parameter and its average here too
        state[key] = F.hardshrink(state[key], MIN_MAGNITUDE).contiguous()
