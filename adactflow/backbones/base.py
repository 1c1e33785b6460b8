"""Base classes and input validation for the built-in backbones."""

import abc
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from adactflow import distributed
from adactflow.errors import UsageError


class InitialWeightsMixin(nn.Module):
    """Detects whether a network is untrained, without adding an entry to its state dict."""

    # The last values of each parameter after construction, by name. Pickles hold this attribute.
    _initial: dict[str, list[float]] | None = None

    def record_initial_weights(self) -> None:
        """Record the current weights as the initial ones. Call this at the end of `__init__`."""
        values = self._get_last_values()
        self._initial = {name: v.tolist() for name, v in values.items() if not v.is_meta}

    def has_initial_weights(self) -> bool:
        """Return whether the last 64 values of every parameter equal their initial values.

        This is a collective: all ranks must call it, and all receive the result of rank 0.
        """
        current = self._get_last_values()
        matches = [
            name in current and torch.equal(current[name], current[name].new_tensor(values))
            for name, values in (self._initial or {}).items()
        ]
        return distributed.broadcast_object(bool(matches) and all(matches))

    def _get_last_values(self) -> dict[str, Tensor]:
        return {name: p.detach().flatten()[-64:] for name, p in self.named_parameters()}


class DataDependentBackbone(InitialWeightsMixin, abc.ABC):
    """A network with fixed transforms that are fitted to the inputs before training."""

    sample_size = 16384

    @abc.abstractmethod
    def adapt(self, sample: Tensor) -> None:
        """Fit the transforms to `sample`, which has at most `sample_size` training inputs."""


def check_image_shape(backbone_name: str, input_shape: Sequence[int]) -> None:
    if len(input_shape) != 3:
        raise UsageError(
            f"The {backbone_name} backbone requires samples of shape (channels, height, width), "
            f"got {tuple(input_shape)}; use the mlp backbone."
        )
