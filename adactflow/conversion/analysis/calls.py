"""The results of analyzing a model: each call of an activation, with its layout and role."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from adactflow.conversion.analysis import recognition
from adactflow.conversion.analysis.call_sites import CallSite
from adactflow.conversion.analysis.dataflow import OutputUsage, TensorInfo
from adactflow.conversion.analysis.recognition import ActivationAttribute, ActivationCategory


class ActivationChannels(NamedTuple):
    channels: int
    channel_dim: int


# One function for all channels, which accepts an input of any width.
SHARED_LAYOUT = ActivationChannels(channels=1, channel_dim=-1)


class StackFrame(NamedTuple):
    """One call of a module during the trace."""

    module_path: str
    call_number: int


@dataclass(eq=False)
class ActivationCall:
    """One call of an activation in a forward pass."""

    label: str  # the name of the activation, for messages
    category: ActivationCategory
    stack: tuple[StackFrame, ...]  # the enclosing module calls, outermost first
    input_layout: ActivationChannels
    input_info: TensorInfo
    position_count: int
    is_spatial: bool  # the input is a feature map or a token sequence, before global pooling
    device: torch.device
    usage: OutputUsage
    skip_reason: str | None  # why it cannot be replaced
    attribute_path: str | None = None  # None for a function call such as `F.relu(x)`
    call_site: CallSite | None = None  # None if the call did not go through an edited call site
    iteration_index: int = 0  # in the loop over layers that encloses `call_site`
    weight_path: str | None = None  # the nearest weight on `device`, normally of the layer before
    has_keyword_input: bool = False
    is_training_only: bool = False

    @property
    def layout(self) -> ActivationChannels:
        """The layout for a replacement. It is shared if the width may depend on the input."""
        has_fixed_width = self.attribute_path is not None or self.input_info.has_fixed_width
        return self.input_layout if has_fixed_width else SHARED_LAYOUT

    @property
    def iteration_key(self) -> tuple[tuple[str, str], int] | None:
        """The call site and the iteration, in a form that is equal in every copy of the model."""
        return (self.call_site.key, self.iteration_index) if self.call_site else None

    @property
    def non_hidden_role(self) -> str | None:
        """A description of the call's role, or None if it is a hidden layer's activation."""
        usage = self.usage
        if self.attribute_path is not None:
            if self.category == "relu_like":
                return None
            if self.category == "saturating" and usage.is_multiplied:
                return "a gate"
            return None if usage.feeds_weights else "a bound on an output"
        # Activation functions, unlike modules, are also general arithmetic, so these are stricter.
        if not self.input_info.is_feature:
            return "applied to parameters"
        if usage.must_be_positive:
            return "it keeps a value positive"
        if self.category == "relu_like" or self.label.lower() in recognition.ELU_LIKE_OPERATORS:
            ends_layer = self.input_info.has_fixed_width and not usage.is_reduced_to_scalar
            is_hidden = usage.feeds_weights or usage.feeds_weights_directly or ends_layer
            return None if is_hidden else "a part of a loss or a formula"
        if usage.is_multiplied:
            return "a gate"
        return None if usage.feeds_weights_directly else "a bound on an output"


@dataclass
class ModelAnalysis:
    """The results of reading a model's source and of tracing it."""

    attributes: dict[str, ActivationAttribute]
    call_sites: list[CallSite]
    calls: list[ActivationCall]  # in execution order, followed by the training-only calls
    edit_error: str | None = None  # why some call sites had to stay unedited

    def get_unexecuted_attributes(self) -> list[str]:
        executed_paths = {call.attribute_path for call in self.calls}
        return [path for path in self.attributes if path not in executed_paths]

    def get_unexecuted_call_sites(self) -> list[CallSite]:
        executed_keys = {call.call_site.key for call in self.calls if call.call_site}
        return [site for site in self.call_sites if site.key not in executed_keys]
