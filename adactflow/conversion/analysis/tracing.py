"""Trace a model in evaluation and training mode, with as many edited call sites as it allows."""

import collections
import contextlib
import copy
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from adactflow.conversion.analysis import recognition
from adactflow.conversion.analysis.call_sites import find_call_sites
from adactflow.conversion.analysis.calls import (
    ActivationCall,
    ModelAnalysis,
)
from adactflow.conversion.analysis.dataflow import collect_tensors
from adactflow.conversion.analysis.probes import ProbesCalledAsLayerError, trace_calls
from adactflow.errors import UsageError
from adactflow.modules import call_model, iterate_named_tensors, preserve_model_state

# Relative to an output's largest value. A probe copies its input, which can change later rounding.
OUTPUT_TOLERANCE = 1e-3


def analyze_model(model: nn.Module, example_input: Any) -> ModelAnalysis:
    """Find and trace the activations of `model`, and leave `model` unchanged."""
    with contextlib.ExitStack() as stack:
        # Dynamo is slow to import, and no model is compiled before it has been imported.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        analysis = _trace_evaluation(model, example_input)
        # Many models have an optional sigmoid gate, which does not justify a second trace.
        labels = {recognition.get_label(s.function) for s in analysis.get_unexecuted_call_sites()}
        if analysis.get_unexecuted_attributes() or labels - {"sigmoid"}:
            # The copy runs user code. If it fails, its calls are reported as not reached.
            with contextlib.suppress(Exception), preserve_model_state(model):
                analysis.calls += _trace_training_only_calls(model, example_input, analysis)
    return analysis


def _scan_model(model: nn.Module) -> ModelAnalysis:
    """Find the activation attributes, and the call sites of functions and reused attributes."""
    attributes = recognition.find_activation_attributes(model)
    sites = find_call_sites(model, attributes)
    use_counts: collections.Counter[str | None] = collections.Counter()
    for site in sites:
        use_counts[site.attribute_path] += site.iteration_count
    sites = [site for site in sites if site.function or use_counts[site.attribute_path] > 1]
    return ModelAnalysis(attributes, sites, calls=[])


def _trace_evaluation(model: nn.Module, example_input: Any) -> ModelAnalysis:
    """Trace `model`, and retry with fewer edited call sites until its output is preserved."""
    analysis = _scan_model(model)
    expected = _compute_output(model, example_input)
    while True:
        sites = analysis.call_sites
        try:
            with preserve_model_state(model):
                output = trace_calls(model.eval(), example_input, analysis)
            if not _are_outputs_close(output, expected):
                # The output of a nondeterministic model cannot be verified.
                reruns = (_compute_output(model, example_input) for _ in range(2))
                if all(_are_outputs_close(rerun, expected) for rerun in reruns):
                    raise ValueError("the model's output changed")
            return analysis
        except ProbesCalledAsLayerError as error:
            (owner,) = error.args
            analysis.call_sites = [s for s in sites if s.attribute_path or s.owner_path != owner]
        except Exception as error:  # the model is user code
            analysis.edit_error = cause = f"{type(error).__name__}: {error}"
            if not sites:
                raise UsageError(
                    f"Tracing {type(model).__name__} with `example_input` failed after its "
                    f"activations were replaced by probes: {cause}. Check for code that "
                    "reads their type or attributes."
                ) from error
            # Drop the edits of function calls first, and then all edits.
            attribute_sites = [site for site in sites if site.attribute_path]
            analysis.call_sites = attribute_sites if attribute_sites != sites else []


def _compute_output(model: nn.Module, example_input: Any) -> Any:
    # Any torch function mode disables the fast path of nn.Transformer, as the tracer does.
    with preserve_model_state(model), BaseTorchFunctionMode():
        return call_model(model.eval(), example_input)


def _are_outputs_close(actual: Any, expected: Any) -> bool:
    actual, expected = collect_tensors(actual), collect_tensors(expected)
    return len(actual) == len(expected) and all(map(_are_tensors_close, actual, expected))


def _are_tensors_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    if actual.is_meta or actual.numel() == 0 or not actual.is_floating_point():
        return True
    actual, expected = (x.float().nan_to_num(0, 0, 0) for x in (actual, expected))
    return bool((actual - expected).abs().max() <= OUTPUT_TOLERANCE * expected.abs().max())


def _trace_training_only_calls(
    model: nn.Module, example_input: Any, analysis: ModelAnalysis
) -> list[ActivationCall]:
    """Return the calls that are missing from `analysis`, such as those of an auxiliary head.

    This traces a copy on the meta device, because training can change a model irreversibly.
    """
    meta_tensors = {id(tensor): _copy_to_meta(tensor) for _, tensor in iterate_named_tensors(model)}
    meta_model = copy.deepcopy(model, memo=meta_tensors)
    for module in meta_model.modules():
        # BatchNorm stays in evaluation mode, because in training it rejects a batch of one.
        module.training = not getattr(module, "track_running_stats", False)
    training = _scan_model(meta_model)
    original_sites = {site.key: site for site in analysis.call_sites}
    training.call_sites = [site for site in training.call_sites if site.key in original_sites]
    torch.default_generator.manual_seed(0)  # random branches must not change the conversion
    trace_calls(meta_model, example_input, training)

    known_origins = {_get_origin(call) for call in analysis.calls}
    new_calls = [call for call in training.calls if _get_origin(call) not in known_origins]
    for call in new_calls:
        call.is_training_only = True
        if call.call_site:
            call.call_site = original_sites[call.call_site.key]
    return new_calls


def _get_origin(call: ActivationCall) -> object:
    """Identify `call` by its attribute and call site, or else by the module that made it."""
    if call.attribute_path or call.call_site:
        return call.attribute_path, call.iteration_key
    return call.stack[-1].module_path


def _copy_to_meta(tensor: Tensor) -> Tensor:
    empty = torch.empty_like(tensor, device="meta")
    return nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty
