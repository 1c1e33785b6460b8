"""Run a model with a probe at every call site, and record each call of an activation."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from adactflow.conversion import classes, runtime
from adactflow.conversion.analysis import dataflow, recognition
from adactflow.conversion.analysis.call_sites import CallSite
from adactflow.conversion.analysis.calls import (
    ActivationCall,
    ActivationChannels,
    ModelAnalysis,
    StackFrame,
)
from adactflow.conversion.analysis.dataflow import TensorInfo, collect_tensors
from adactflow.conversion.analysis.recognition import ActivationCategory
from adactflow.conversion.rewriting import CallSiteEdit
from adactflow.modules import call_model, iterate_named_tensors

# The temporary child module that holds the probes for a module's function calls.
PROBES_ATTRIBUTE = "_adactflow_probes"
NOT_EDITABLE_REASON = (
    "its source is not available, its function or arguments vary, or its module cannot take "
    "another child; use a module such as nn.ReLU"
)


class ProbesCalledAsLayerError(Exception):
    """A module called `PROBES_ATTRIBUTE`, so it runs all its children and cannot take another."""


class _Tracer(TorchFunctionMode):
    """Observes every operator and every module call of one forward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.tracker = dataflow.DataflowTracker()
        self.calls: list[ActivationCall] = []
        self.stack: list[StackFrame] = []
        self.module_call_count = 0
        self.is_paused = False
        self.convertible_modules = recognition.get_convertible_modules(model)
        self.weight_paths = {
            id(t): path
            for path, t in iterate_named_tensors(model)
            if recognition.is_unquantized_float(t)
        }
        # Each use of a weight, with the number of activation calls that precede it.
        self.weight_uses: list[tuple[int, Tensor]] = []

    def push_frame(self, module_path: str, *_: Any) -> None:
        self.module_call_count += 1
        self.stack.append(StackFrame(module_path, self.module_call_count))

    def pop_frame(self, *_: Any) -> None:
        self.stack.pop()

    def record_inputs(self, _: nn.Module, *inputs: Any) -> None:
        for x in collect_tensors(inputs):
            self.tracker.infos[x] = TensorInfo(is_feature=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.is_paused:
            return result
        for tensor in collect_tensors((args, kwargs)):
            if id(tensor) in self.weight_paths:
                self.weight_uses.append((len(self.calls), tensor))
        name = recognition.get_label(func)
        is_activation = name in recognition.OPERATORS and args
        if is_activation and self.stack[-1].module_path in self.convertible_modules:
            reason = "it is trained already" if name == "prelu" else NOT_EDITABLE_REASON
            category = recognition.classify_operator(name)
            self.record_call(args[0], result, label=name, category=category, skip_reason=reason)
        else:
            self.tracker.record_operator(name, args, kwargs, result)
        return result

    def record_call(self, x: Tensor, y: Tensor, is_in_place: bool = False, **fields: Any) -> None:
        """Record `y = activation(x)`, with further `fields` of the `ActivationCall`."""
        info = self.tracker.get_info(x)
        axis = self.tracker.get_channel_axis(x)
        usage = self.tracker.record_activation(x, y, is_in_place)
        if not x.is_floating_point():
            return
        channels = x.shape[axis] if x.ndim else 1
        call = ActivationCall(
            stack=tuple(self.stack),
            input_layout=ActivationChannels(channels, -1 if axis == x.ndim - 1 else axis),
            input_info=info,
            position_count=dataflow.count_positions(x, axis),
            is_spatial=x.ndim > 2 and not info.is_pooled,
            device=x.device,
            usage=usage,
            **fields,
        )
        self.calls.append(call)

    def assign_weight_paths(self) -> None:
        """Give each call the last weight used before it on its device, or else the first after."""
        weight_by_device = {weight.device: weight for _, weight in reversed(self.weight_uses)}
        pending_uses = collections.deque(self.weight_uses)
        for call_index, call in enumerate(self.calls):
            while pending_uses and pending_uses[0][0] <= call_index:
                _, weight = pending_uses.popleft()
                weight_by_device[weight.device] = weight
            call.weight_path = self.weight_paths.get(id(weight_by_device.get(call.device)))


class _Probe(nn.Module):
    """Computes the original `activation`, and reports each call to `tracer`."""

    activation: Any

    def __init__(
        self,
        tracer: _Tracer,
        activation: Any,
        attribute_path: str | None,
        call_site: CallSite | None = None,
        iteration_index: int = 0,
    ) -> None:
        super().__init__()
        self.tracer = tracer
        vars(self)["activation"] = activation  # not registered as a child
        self.attribute_path = attribute_path
        self.call_site = call_site
        self.iteration_index = iteration_index

    @functools.cached_property
    def category(self) -> ActivationCategory:
        """Cached, because a recurrent model calls the probe at every time step."""
        return recognition.classify_activation(self.activation)

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        x, *other_arguments = *args, *kwargs.values()
        if not isinstance(x, Tensor):
            if self.call_site and self.attribute_path is None:  # `x.relu()` on another type
                raise TypeError(f"{self.call_site.location} is not applied to a tensor")
            return self.activation(*args, **kwargs)
        self.tracer.is_paused = True
        try:
            x_copy = x.clone()
            args, kwargs = tree_map(lambda value: x_copy if value is x else value, (args, kwargs))
            y = self.activation(*args, **kwargs)
            if y is x_copy:
                x.copy_(y)
            self.tracer.record_call(
                x,
                y,
                is_in_place=y is x_copy,
                label=recognition.get_label(self.activation),
                category=self.category,
                skip_reason="it is called with further arguments" if other_arguments else None,
                attribute_path=self.attribute_path,
                call_site=self.call_site,
                iteration_index=self.iteration_index,
                has_keyword_input=not args,
            )
        finally:
            self.tracer.is_paused = False
        return y


class _ProbeList(runtime.PerCallSite):
    """Holds the probes of the edited call sites. Any other caller reaches `fallback`."""

    def __init__(self, fallback: Callable[..., Any]) -> None:
        super().__init__()
        vars(self)["forward"] = fallback


def trace_calls(model: nn.Module, example_input: Any, analysis: ModelAnalysis) -> Any:
    """Run `model` with probes, set `analysis.calls`, and return the output.

    The probes are reached through the same edits as the learnable activations will be, so a call
    that bypasses the edits is recorded without a `call_site`.
    """
    tracer = _Tracer(model)
    with contextlib.ExitStack() as cleanup:
        for path, module in model.named_modules():
            push_frame = functools.partial(tracer.push_frame, path)
            cleanup.enter_context(module.register_forward_pre_hook(push_frame, prepend=True))
            cleanup.enter_context(module.register_forward_hook(tracer.pop_frame, always_call=True))
        input_hook = model.register_forward_pre_hook(tracer.record_inputs, with_kwargs=True)
        cleanup.enter_context(input_hook)
        _install_probes(model, tracer, analysis, cleanup)
        with tracer:
            output = call_model(model, example_input)
    tracer.tracker.record_reads(collect_tensors(output))
    tracer.assign_weight_paths()
    analysis.calls = tracer.calls
    return output


def _install_probes(
    model: nn.Module, tracer: _Tracer, analysis: ModelAnalysis, cleanup: contextlib.ExitStack
) -> None:
    """Redirect the attributes and call sites of `analysis` to probes, until `cleanup` exits."""
    attributes = analysis.attributes
    default_probes = {path: _Probe(tracer, a.activation, path) for path, a in attributes.items()}
    attribute_probes: dict[str, _ProbeList] = {}  # by attribute path
    function_probes: dict[str, _ProbeList] = {}  # by owner path
    edits = collections.defaultdict(list)  # by owner path
    for site in analysis.call_sites:
        if path := site.attribute_path:
            activation = attributes[path].activation
            probes = attribute_probes.setdefault(path, _ProbeList(default_probes[path]))
        else:
            activation = site.function
            reject_call = functools.partial(_reject_call, site.owner_path)
            probes = function_probes.setdefault(site.owner_path, _ProbeList(reject_call))
        indices = tuple(range(len(probes), len(probes) + site.iteration_count))
        probes.extend(_Probe(tracer, activation, path, site, i) for i in range(len(indices)))
        child_name = None if path else PROBES_ATTRIBUTE
        edits[site.owner_path].append(CallSiteEdit(site.location, indices, child_name))

    for owner_path, owner_edits in edits.items():
        owner = model.get_submodule(owner_path)
        cleanup.callback(classes.set_class, owner, type(owner))
        runtime.add_edits(owner, owner_edits)
        if owner_path in function_probes:
            setattr(owner, PROBES_ATTRIBUTE, function_probes[owner_path])
            cleanup.callback(owner._modules.pop, PROBES_ATTRIBUTE)
    for path, (parent, name, activation) in attributes.items():
        cleanup.callback(recognition.set_activation, parent, name, activation)
        recognition.set_activation(parent, name, attribute_probes.get(path, default_probes[path]))


def _reject_call(owner_path: str, *_: Any, **__: Any) -> None:
    raise ProbesCalledAsLayerError(owner_path)
