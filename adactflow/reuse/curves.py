"""One learned curve as plain values, and the activation that is rebuilt from them."""

import base64
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from adactflow.activations.adact import AdAct
from adactflow.activations.state import SETTINGS_KEY, record_reused_values
from adactflow.conversion.replacement import ActivationSpec, build_activation
from adactflow.conversion.runtime import ChannelsFirst
from adactflow.errors import UsageError
from adactflow.plugins import registry


@dataclass(frozen=True)
class Curve:
    """A trained activation. Configs, checkpoints and files of curves store the field names."""

    activation: str  # the name of a plugin
    arguments: dict[str, Any]
    channels: int | None  # the width that it must be built with, or None for any
    state: str = ""  # its tensors, as a safetensors file in base64

    @classmethod
    def create(cls, activation: str, arguments: dict[str, Any], spec: ActivationSpec) -> Self:
        """Return a curve without `state`. It is shared if no tensor's shape follows the width."""
        curve = cls(activation, arguments, channels=None)
        shapes = curve._list_shapes(spec.channels, spec.channel_dim)
        try:
            is_shared = shapes == curve._list_shapes(2 * spec.channels, spec.channel_dim)
        except ValueError:  # an argument has a value for each channel
            is_shared = False
        return curve if is_shared else cls(activation, arguments, spec.channels)

    def read_state(self, tensors: Mapping[str, Tensor], path: str, spec: ActivationSpec) -> Self:
        """Return a copy with the tensors of the activation at `path`, without its wrappers."""
        is_transposed = isinstance(self._build(spec.channels, spec.channel_dim), ChannelsFirst)
        prefix = f"{path}." + "activation." * (spec.is_in_place + is_transposed)
        state = {
            name.removeprefix(prefix): tensor.detach().cpu().contiguous().clone()
            for name, tensor in tensors.items()
            if name.startswith(prefix) and not name.endswith(SETTINGS_KEY)
        }
        if any(tensor.isnan().any() for tensor in state.values()):
            raise UsageError(f"The source's curve {path} contains NaN; use an earlier checkpoint.")
        text = base64.b64encode(safetensors.torch.save(state)).decode() if state else ""
        return dataclasses.replace(self, state=text)

    def build_module(self, channels: int, channel_dim: int, trainable: bool) -> nn.Module:
        """Return an activation that computes this curve, which becomes its initial value."""
        module = self._build(channels, channel_dim)
        activation = module.activation if isinstance(module, ChannelsFirst) else module
        # With its own settings in the state dict, an AdAct takes a refined curve's hinge count.
        settings = {k: v for k, v in activation.state_dict().items() if k.endswith(SETTINGS_KEY)}
        try:
            state = safetensors.torch.load(base64.b64decode(self.state))
            if getattr(activation, "base", None) is None:  # only a conversion supplies a module
                state = {k: v for k, v in state.items() if not k.startswith("base.")}
            activation.load_state_dict(settings | state)
        except (RuntimeError, ValueError, safetensors.SafetensorError) as error:
            message = " ".join(str(error).split())
            raise UsageError(
                f"The source's curves do not fit {self.activation}: {message}"
            ) from error
        if isinstance(activation, AdAct):  # any optimizer's weight decay then pulls to this curve
            activation.start.copy_(activation.heights.detach())
            activation.offset.detach().zero_()
        if not trainable:
            _convert_parameters_to_buffers(activation)
        record_reused_values(activation)
        return module

    def _build(self, channels: int, channel_dim: int) -> nn.Module:
        factory = registry.load_and_check_plugin("activation", self.activation, self.arguments)
        with torch.device("cpu"):
            return build_activation(factory, self.channels or channels, channel_dim, self.arguments)

    def _list_shapes(self, channels: int, channel_dim: int) -> list[torch.Size]:
        state = self._build(channels, channel_dim).state_dict()
        return [tensor.shape for name, tensor in state.items() if not name.endswith(SETTINGS_KEY)]


def _convert_parameters_to_buffers(activation: nn.Module) -> None:
    """PEFT and fine-tuning callbacks would enable the gradients of a frozen parameter again."""
    for module in activation.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, parameter.detach())
