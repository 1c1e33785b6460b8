"""Tell a model's inputs from the targets in the batches that a user passes."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from adactflow.errors import UsageError

# The attribute of a converted model that describes its `example_input`, as an `_InputSignature`.
INPUT_SIGNATURE_ATTRIBUTE = "_adactflow_input_signature"


class _InputSignature(NamedTuple):
    """The positional arguments to pass to a model."""

    min_count: int
    max_count: int
    starts_with_container: bool = False  # the first argument is itself a tuple or a mapping


def record_input_signature(model: nn.Module, example_input: Any) -> None:
    if isinstance(example_input, Mapping):
        return
    args = example_input if isinstance(example_input, tuple) else (example_input,)
    starts_with_container = any(isinstance(first, tuple | Mapping) for first in args[:1])
    vars(model)[INPUT_SIGNATURE_ATTRIBUTE] = len(args), len(args), starts_with_container


def iterate_inputs(model: nn.Module, batches: Tensor | Iterable[Any]) -> Iterator[Any]:
    """Yield each of `batches`, which may also be a single batch, as an input for `call_model`.

    A tuple or a list holds the positional arguments of `model`, followed by any targets. Its first
    item may instead hold all the arguments, as a tuple or a mapping.
    """
    min_count, max_count, starts_with_container = _get_input_signature(model)
    is_single_batch = isinstance(batches, Tensor | Mapping) or (
        isinstance(batches, tuple)
        and (min_count > 1 or 1 < len(batches) <= max_count)
        and not all(isinstance(item, tuple | list | Mapping) for item in batches)
    )
    for batch in [batches] if is_single_batch else batches:
        if not isinstance(batch, tuple | list):
            yield batch
        elif isinstance(batch[0], tuple | Mapping) and not starts_with_container:
            yield batch[0]
        elif isinstance(batch, tuple) and min_count < min(len(batch), max_count):
            raise UsageError(
                f"Item {min_count} of a tuple in `batches` could be a target or an optional "
                f"argument of {type(model).__name__}; pass dicts of keyword arguments instead."
            )
        else:
            yield tuple(batch[:min_count])


def _get_input_signature(model: nn.Module) -> _InputSignature:
    """Return the signature of the model's example input, or else that of its `forward`."""
    if recorded := vars(model).get(INPUT_SIGNATURE_ATTRIBUTE):
        return _InputSignature(*recorded)
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    children = list(model.children())
    if not positional and len(children) == 1:  # a wrapper, such as DistributedDataParallel
        return _get_input_signature(children[0])
    required_count = sum(p.default is p.empty for p in positional)
    return _InputSignature(max(1, required_count), len(positional))
