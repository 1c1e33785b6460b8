"""Convert the usual formats of a batch of tokens to inputs and their next tokens."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from adactflow.data.text.module import IGNORED_TARGET
from adactflow.errors import UsageError, check_choice

MAPPING_KEYS = ("input_ids", "labels", "attention_mask")


def unpack_token_batch(batch: Any) -> tuple[Tensor, Tensor]:
    """Return int64 inputs and targets of one shape. `LanguageModel` documents the formats."""
    if isinstance(batch, Mapping):
        for key in batch:  # Ignoring one such as position_ids would change the loss.
            check_choice("batch key", key, MAPPING_KEYS)
        tokens = batch.get("input_ids")
        tokens, labels = _check_tokens(tokens, batch.get("labels", tokens))
        if "attention_mask" in batch:
            tokens, labels = _move_padding_to_end(tokens, labels, batch["attention_mask"] == 0)
        return tokens[:, :-1], labels[:, 1:]
    tensors = _check_tokens(*batch) if isinstance(batch, list | tuple) else _check_tokens(batch)
    if len(tensors) == 1:
        return tensors[0][:, :-1], tensors[0][:, 1:]
    return tensors[0], tensors[1]


def check_shifted(inputs: Tensor, targets: Tensor) -> None:
    """Raise for labels in the convention of transformers, from which a model learns to copy."""
    is_ignored = targets == IGNORED_TARGET
    is_shifted = ((targets[:, :-1] == inputs[:, 1:]) | is_ignored[:, :-1]).all()
    if ((targets == inputs) | is_ignored).all() and not is_shifted:
        raise UsageError(
            "A batch's targets equal its inputs, but must be the next tokens; pass the tokens "
            "alone to have them shifted."
        )


def _check_tokens(*tensors: Any) -> list[Tensor]:
    is_valid = len(tensors) in (1, 2) and all(
        isinstance(t, Tensor)
        and t.ndim == 2
        and t.shape == tensors[0].shape
        and not t.is_floating_point()
        for t in tensors
    )
    if not is_valid:
        raise UsageError(
            "Each batch must be integer tokens of shape (rows, positions), a mapping with such "
            "input_ids, or a pair of such inputs and targets."
        )
    return [tensor.long() for tensor in tensors]


def _move_padding_to_end(
    tokens: Tensor, labels: Tensor, is_padding: Tensor
) -> tuple[Tensor, Tensor]:
    """A causal model needs no mask for padding that follows the tokens."""
    order = is_padding.byte().argsort(dim=1, stable=True)
    return tokens.gather(1, order), labels.masked_fill(is_padding, IGNORED_TARGET).gather(1, order)
