"""Open the converted models of older releases: pickles up to 0.7, and the checkpoints of 0.3."""

import collections
import functools
import threading
import warnings
from typing import Any

from torch import Tensor, nn

from adactflow.activations.adact import AdAct
from adactflow.conversion import runtime
from adactflow.conversion.analysis.grouping import CallGroup, ReplacementTarget
from adactflow.conversion.analysis.recognition import is_torch_activation
from adactflow.conversion.replacement import ActivationFactory
from adactflow.errors import ConversionWarning
from adactflow.integrations.pretrained import save_pretrained


def was_converted_by_0_3(target: ReplacementTarget, group: CallGroup) -> bool:
    """Return False for function calls, results read through the input, and training-only calls."""
    calls = [call for sibling in target.groups for call in sibling.calls]
    return (
        (isinstance(group.original, nn.Module) or is_torch_activation(group.original))
        and all(call.attribute_path and not call.usage.is_read_through_input for call in calls)
        and not all(call.is_training_only for call in group.calls)
    )


def register_state_dict_hook(
    model: nn.Module,
    targets: list[ReplacementTarget],
    converted_groups: set[CallGroup],
    factory: ActivationFactory,
    arguments: dict[str, Any],
) -> None:
    """Let a state dict of 0.3 omit the activations that 0.3 did not convert, if `model` has any.

    This needs a hook on `model`, because a submodule sees only its own entries of a state dict.
    """
    paths = [
        group.path
        for target in targets
        for group in target.groups
        if group in converted_groups and not was_converted_by_0_3(target, group)
    ]
    starts_as_original = factory is AdAct and arguments.keys() <= {"hinges", "span", "shared"}
    if paths and starts_as_original:
        hook = functools.partial(runtime.upgrade_state_dict, paths)
        model.register_load_state_dict_pre_hook(hook)


# If a model of 0.3 is pickled again, the pickle names `PerCall` and `reset_call_order` here.
class PerCall(nn.ModuleList):
    """A reused activation of 0.3, which passes each call to its next child."""

    turns: dict[int, int]  # the next child's index by thread id; pickles store this name

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        warnings.warn(
            "This model was pickled by adactflow 0.3, which selects activations by the order of "
            "calls. Convert a new model, and load this one's state_dict() into it.",
            ConversionWarning,
            stacklevel=1,
        )

    def forward(self, x: Tensor) -> Tensor:
        index = self.turns.get(threading.get_ident(), 0)
        self.turns[threading.get_ident()] = (index + 1) % len(self)
        return self[index](x)


def reset_call_order(path: str, owner: nn.Module, _: Any) -> None:
    """Restart the `PerCall` at `path` from its first child, as a forward pre-hook of `owner`."""
    getattr(owner.get_submodule(path), "turns", {}).pop(threading.get_ident(), None)


class _DataclassAsDict(dict[str, Any]):
    """Unpickles a removed dataclass as a dict of its fields, and is pickled as a plain dict."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.update(fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


_OldLoop = collections.namedtuple("_OldLoop", ["depth", "turns", "layers", "counts_indices"])


def _create_instance(original_class: type, old_edits: Any, fused_methods: Any = ()) -> Any:
    """Translate the `Edit` dataclasses of 0.4 to 0.7 to the layout of `CallSiteEdit.to_tuple`."""
    edits = []
    for edit in old_edits:
        location = edit["location"]
        method = location["cls"], location["method"]
        fields = [location[key] for key in ("call", "helper", "label", "loop", "wrapped")]
        edits.append(((method, *fields), edit["members"], edit["attribute"]))
    return runtime.create_instance(original_class, edits, fused_methods)


PICKLED_NAMES: dict[str, object] = {
    "adactflow.integrations.transformers.save_pretrained": save_pretrained,
    "adactflow.surgery.adapters.ChannelsFirst": runtime.ChannelsFirst,
    "adactflow.surgery.adapters.Function": runtime.FunctionModule,
    "adactflow.surgery.adapters.InPlace": runtime.InPlace,
    "adactflow.surgery.adapters.NormThenChildren": runtime.SyncBatchNormWithChildren,
    "adactflow.surgery.adapters.PerCall": PerCall,
    "adactflow.surgery.adapters.PerPlace": runtime.PerCallSite,
    "adactflow.surgery.adapters.curve_or_fallback": runtime.call_with_fallback,
    "adactflow.surgery.adapters.keep_norms_activation": runtime.restore_norm_children,
    "adactflow.surgery.adapters.restart_calls": reset_call_order,
    "adactflow.surgery.huggingface.save_pretrained": save_pretrained,
    "adactflow.surgery.recognition._on_a_copy": runtime.call_on_copy,
    # The field names of these three are the keys of `Replacement.to_dict`.
    "adactflow.surgery.replacement.Curve": _DataclassAsDict,
    "adactflow.surgery.replacement.Replacement": _DataclassAsDict,
    "adactflow.surgery.replacement.Route": _DataclassAsDict,
    "adactflow.surgery.rewriting.Edit": _DataclassAsDict,
    "adactflow.surgery.rewriting.Location": _DataclassAsDict,
    "adactflow.surgery.rewriting._blank_instance": _create_instance,
    "adactflow.surgery.syntax.Loop": _OldLoop,
    "adactflow.surgery.upgrade.start_missing_curves": runtime.upgrade_state_dict,
}
