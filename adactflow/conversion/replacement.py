"""The record of one activation's replacement, which `convert` and `load_curves` both apply.

Paths in a record are relative to the replaced activation, with ".." for the parent module. They
therefore stay valid if the model is wrapped, or if a submodule is used on its own.
"""

import abc
import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from adactflow.activations.fixed_functions import make_hookless_function
from adactflow.activations.parameters import mark_learnable_activation
from adactflow.activations.state import record_initial_values
from adactflow.conversion import hooks, runtime
from adactflow.conversion.analysis import recognition
from adactflow.conversion.analysis.call_sites import CallSite
from adactflow.conversion.site_keys import compute_site_keys
from adactflow.errors import UsageError
from adactflow.integrations.offloading import get_execution_device
from adactflow.modules import iterate_named_tensors
from adactflow.plugins import protocols

ActivationFactory = Callable[..., nn.Module]

# The attribute of a new module that holds `Replacement.to_dict()` for each conversion of it.
REPLACEMENTS_ATTRIBUTE = "_adactflow_replacements"
# The stored keys for the fields of `ActivationSpec` and `EditSpec`, in order.
ACTIVATION_SPEC_KEYS = ("label", "channels", "channel_dim", "in_place", "weights", "keyword")
SITE_SPEC_KEYS = ("arguments", "description")  # they follow, and are stored only if they are set
EDIT_SPEC_KEYS = ("owner", "location", "members", "keys")
WIDENABLE_LAYERS = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


class ActivationSpec(NamedTuple):
    """Describes one new activation."""

    original_label: str
    channels: int
    channel_dim: int
    is_in_place: bool
    weight_path: str | None  # the weight whose device and dtype it takes
    has_keyword_input: bool = False  # the model calls it as in `self.act(input=x)`
    # From a `SiteAwareFactory`: further arguments for this activation, and its name in the report.
    arguments: dict[str, Any] | None = None
    description: str | None = None

    def to_dict(self) -> dict[str, Any]:
        keys = ACTIVATION_SPEC_KEYS + (SITE_SPEC_KEYS if self.arguments else ())
        return dict(zip(keys, self, strict=False))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(*(stored[key] for key in ACTIVATION_SPEC_KEYS + SITE_SPEC_KEYS if key in stored))


class EditSpec(NamedTuple):
    """Describes a `CallSiteEdit` without referring to classes or functions."""

    owner_path: str
    location: str
    activation_indices: list[int]
    site_keys: Sequence[str] = ()  # from `compute_site_keys`; `apply_replacement` sets them


@dataclass(frozen=True)
class Replacement:
    """Replaces one activation with a new one, or with a `PerCallSite` of several."""

    activation_name: str  # the name of a plugin or, only for messages, of a factory
    is_plugin: bool
    arguments: dict[str, Any]
    original_descriptions: list[str]  # `describe_function` of what each spec replaces
    specs: list[ActivationSpec | None]  # None keeps the original function
    edits: list[EditSpec]
    norm_caller_path: str | None  # if the activation's parent is a BatchNorm, that layer's caller

    def get_arguments(self, spec: ActivationSpec) -> dict[str, Any]:
        return self.arguments | (spec.arguments or {})

    def to_dict(self) -> dict[str, Any]:
        """Return the form that pickles and files of curves store."""
        return {
            "activation": self.activation_name,
            "is_plugin": self.is_plugin,
            "arguments": self.arguments,
            "replaces": self.original_descriptions,
            "curves": [spec and spec.to_dict() for spec in self.specs],
            "routes": [dict(zip(EDIT_SPEC_KEYS, edit, strict=True)) for edit in self.edits],
            "caller": self.norm_caller_path,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            activation_name=stored["activation"],
            is_plugin=stored["is_plugin"],
            arguments=stored["arguments"],
            original_descriptions=stored["replaces"],
            specs=[spec and ActivationSpec.from_dict(spec) for spec in stored["curves"]],
            edits=[
                EditSpec(*(edit[key] for key in EDIT_SPEC_KEYS if key in edit))
                for edit in stored["routes"]
            ],
            norm_caller_path=stored["caller"],
        )


class SiteAwareFactory(abc.ABC):
    """An activation factory whose arguments refer to a file or an object, and differ by site."""

    @abc.abstractmethod
    def embed_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return equivalent `arguments` that are plain values, and that refer to no file."""

    @abc.abstractmethod
    def assign_arguments(
        self,
        arguments: Mapping[str, Any],
        replacements: Mapping[str, Replacement],
        unselected_paths: Sequence[str],
    ) -> dict[str, Replacement]:
        """Return `replacements`, by path, with each spec given its embedded arguments or removed.

        Args:
            unselected_paths: The model's other hidden activations.
        """


def get_replacements(module: nn.Module) -> list[Replacement]:
    """Return the replacements that led to `module`, oldest first."""
    return [Replacement.from_dict(d) for d in vars(module).get(REPLACEMENTS_ATTRIBUTE, ())]


def is_converted(model: nn.Module) -> bool:
    return any(REPLACEMENTS_ATTRIBUTE in vars(module) for module in model.modules())


def make_relative_path(path: str, start: str) -> str:
    """Return the module path `path` relative to `start`, as in "../conv/weight"."""
    names = path.split(".") if path else []
    start_names = start.split(".")
    while names and len(start_names) > 1 and names[0] == start_names[0]:
        del names[0], start_names[0]
    return "/".join([".."] * len(start_names) + names)


def resolve_relative_path(path: str | None, start: str) -> str | None:
    """Invert `make_relative_path`. Return None if `path` is None or leads out of the model."""
    if path is None:
        return None
    names = path.split("/")
    start_names = start.split(".")
    level_count = names.count("..")
    if level_count > len(start_names):
        return None
    ancestor_names = start_names[: len(start_names) - level_count]
    return recognition.join_path(*ancestor_names, *names[level_count:])


def build_activation(
    factory: ActivationFactory, channels: int, channel_dim: int, arguments: dict[str, Any]
) -> nn.Module:
    """Call `factory` with `arguments`, and with `channels` and `channel_dim` if it accepts them."""
    layout = protocols.filter_accepted_arguments(
        factory, channels=channels, channel_dim=channel_dim
    )
    module = factory(**layout, **arguments)
    if not isinstance(module, nn.Module):
        raise UsageError(f"An activation factory must return an nn.Module, not {type(module)}.")
    record_initial_values(module)  # the factory may have edited them after construction
    mark_learnable_activation(module)
    if "channels" in layout and "channel_dim" not in layout and channel_dim != 1:
        return runtime.ChannelsFirst(module, channel_dim)
    return module


def apply_replacement(
    model: nn.Module,
    path: str,
    replacement: Replacement,
    factory: ActivationFactory,
    originals: Sequence[Any],
    call_sites: Sequence[CallSite],
    devices: Mapping[int, torch.device],
) -> None:
    """Build the new activations, set them at `path`, and edit the code that calls them.

    Args:
        originals: The fixed activation for each of `replacement.specs`.
        call_sites: The call site for each of `replacement.edits`.
        devices: Devices by index in `replacement.specs`. The default is that of the spec's weight.
    """
    replacement = _add_site_keys(model, replacement, call_sites)
    modules = []
    for index, (original, spec) in enumerate(zip(originals, replacement.specs, strict=True)):
        original = hooks.copy_without_hooks(original)  # they move to the new module
        if spec is None:
            is_module = isinstance(original, nn.Module)
            modules.append(original if is_module else runtime.FunctionModule(original))
            continue
        function = _make_out_of_place(original)
        arguments = replacement.get_arguments(spec)
        arguments = protocols.get_matching_arguments(factory, function, arguments)
        with torch.device("cpu"):  # a factory may compute values, which the meta device lacks
            module = build_activation(factory, spec.channels, spec.channel_dim, arguments)
        layer, weight = _find_weight(model, path, resolve_relative_path(spec.weight_path, path))
        module.to(devices.get(index) or get_execution_device(layer) or weight.device, weight.dtype)
        if factor := protocols.get_widening_factor(module):
            _widen_preceding_layers(model, path, factor)
        module = runtime.InPlace(module) if spec.is_in_place else module
        if spec.has_keyword_input:
            module.register_forward_pre_hook(runtime.pass_input_by_position, with_kwargs=True)
        modules.append(module)

    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    original = originals[0]
    module = modules[0] if len(modules) == 1 else runtime.PerCallSite(modules)
    module.train(original.training if name in parent._modules else parent.training)
    history = getattr(original, REPLACEMENTS_ATTRIBUTE, [])
    vars(module)[REPLACEMENTS_ATTRIBUTE] = [*history, replacement.to_dict()]
    # With a single activation, the edited call sites of an attribute are the unexecuted ones.
    spec = replacement.specs[0] if len(modules) == 1 else None
    if spec and spec.channels > 1 and any(site.attribute_path for site in call_sites):
        function = recognition.get_forward_function(original)
        vars(module)[runtime.FALLBACK_ATTRIBUTE] = spec.channels, spec.channel_dim, function
    if name in parent._modules:
        hooks.move_hooks(original, module)
    recognition.set_activation(parent, name, module)

    edits_by_owner = collections.defaultdict(list)
    for edit_spec, site in zip(replacement.edits, call_sites, strict=True):
        edit = site.create_edit(edit_spec.activation_indices, name)
        edits_by_owner[model.get_submodule(site.owner_path)].append(edit)
    for owner, edits in edits_by_owner.items():
        runtime.add_edits(owner, edits)
    _prevent_bypass(model, path, resolve_relative_path(replacement.norm_caller_path, path))


def _add_site_keys(
    model: nn.Module, replacement: Replacement, call_sites: Sequence[CallSite]
) -> Replacement:
    keys = {
        site.key: site_keys
        for owner_path in {site.owner_path for site in call_sites}
        for site, site_keys in compute_site_keys(model, owner_path).items()
    }
    edits = zip(replacement.edits, call_sites, strict=True)
    new_edits = [edit._replace(site_keys=keys.get(site.key, [])) for edit, site in edits]
    return dataclasses.replace(replacement, edits=new_edits)


def _make_out_of_place(activation: Any) -> Any:
    """Return a function equal to `activation` that does not modify its input."""
    x = torch.linspace(-8, 8, 6, dtype=torch.float32, device="cpu")
    if make_hookless_function(activation)(x) is not x:
        return activation
    if isinstance(activation, nn.Module) and hasattr(activation, "inplace"):
        activation = copy.deepcopy(activation)
        activation.inplace = False
        return activation
    return functools.partial(runtime.call_on_copy, activation)


def _find_weight(model: nn.Module, path: str, weight_path: str | None) -> tuple[nn.Module, Tensor]:
    """Return the layer and the tensor at `weight_path`, or else those nearest to `path`."""
    if weight_path is not None:
        layer_path, _, name = weight_path.rpartition(".")
        with contextlib.suppress(AttributeError, KeyError):  # the layer may have been replaced
            layer = model.get_submodule(layer_path)
            return layer, dict(iterate_named_tensors(layer))[name]
    while path:
        path = path.rpartition(".")[0]
        ancestor = model.get_submodule(path)
        for name, tensor in iterate_named_tensors(ancestor):
            if recognition.is_unquantized_float(tensor):
                return ancestor.get_submodule(name.rpartition(".")[0]), tensor
    return model, torch.empty(0)


def _prevent_bypass(model: nn.Module, path: str, norm_caller_path: str | None) -> None:
    """Disable the code in PyTorch that would skip or overwrite the new activation at `path`."""
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    if isinstance(parent, _BatchNorm) and norm_caller_path is not None:
        norm_path = parent_path.removeprefix(norm_caller_path).removeprefix(".")
        hook = functools.partial(runtime.restore_norm_children, norm_path)
        model.get_submodule(norm_caller_path).register_forward_pre_hook(hook)
    if isinstance(parent, nn.TransformerEncoderLayer):
        # The fast path for inference computes ReLU or GELU itself.
        parent.activation_relu_or_gelu = 0
        for encoder in model.modules():
            if isinstance(encoder, nn.TransformerEncoder) and parent in encoder.layers:
                encoder.use_nested_tensor = False
    if isinstance(parent, nn.TransformerDecoderLayer):
        # Its `__setstate__` sets the activation to F.relu unless the instance dict has the name.
        vars(parent)[name] = parent._modules[name]


def _widen_preceding_layers(model: nn.Module, path: str, factor: int) -> None:
    """Widen the layer and any norms before `path`, for an activation such as maxout."""
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    names = list(parent._modules) if isinstance(parent, nn.Sequential) else [name]
    for layer_name in reversed(names[: names.index(name)]):
        layer = parent.get_submodule(layer_name)
        if not isinstance(layer, WIDENABLE_LAYERS | _BatchNorm) or list(layer.children()):
            break
        setattr(parent, layer_name, _widen_layer(layer, factor))
        if isinstance(layer, WIDENABLE_LAYERS):
            return
    raise UsageError(
        f"This activation needs a wider layer before it, but {path} does not follow a linear or "
        "convolutional layer in an nn.Sequential. Select other activations with `where`."
    )


@torch.no_grad()
def _widen_layer(layer: nn.Module, factor: int) -> nn.Module:
    """Return a copy of `layer` with `factor` units for each of its units."""
    widened = copy.deepcopy(layer)
    for name, parameter in layer.named_parameters():
        values = parameter.repeat_interleave(factor, 0)
        if values.ndim > 1:  # equal units would tie, so the new ones get random weights
            values.normal_(std=float(parameter.square().mean().sqrt()))
            values[::factor] = parameter
        setattr(widened, name, nn.Parameter(values, parameter.requires_grad))
    for name, buffer in layer.named_buffers():
        if buffer.ndim:
            setattr(widened, name, buffer.repeat_interleave(factor, 0))
    for name in ("out_features", "out_channels", "num_features"):
        if hasattr(layer, name):
            setattr(widened, name, getattr(layer, name) * factor)
    return widened
