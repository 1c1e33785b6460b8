"""A Dynamo backend that compiles a formula and its gradients with Inductor.

Dynamo turns a method into a pure function of tensors and sizes, and guards everything else that the
method reads. The default backend would save intermediate tensors, compute the input's gradient and
the parameters' in separate loops, and not support double backward.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.exc import ShortenTraceback
from torch._guards import TracingContext
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.inductor_prims import force_stride_order
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from adactflow.ops.backends import warn_of_fallback
from adactflow.ops.elementwise.autograd import CompiledFormula, apply_compiled, compute_gradients
from adactflow.ops.elementwise.decompositions import CPU_DECOMPOSITIONS

# The combinations of dtype, layout, gradient mode and attribute values that one method compiles.
MAX_VARIANTS = 32
INDUCTOR_OPTIONS = {
    "compile_threads": 1,  # Two kernels need no pool of worker processes.
    "deterministic": True,  # Autotuning could choose another order of summation in a resumed run.
    "reorder_for_locality": False,  # See `_compute_ordered_gradients`.
    # Inductor stores an expression that reads many tensors, even if they are only parameters.
    "realize_reads_threshold": 64,
    "realize_acc_reads_threshold": 64,
    "cpp.vec_exp_u20": True,  # An inlined exp, accurate to 2 ULP.
}
# Unlike `config.patch`, this adds only a few microseconds to a call.
_patch_dynamo_config = torch._dynamo.config._make_closure_patcher(
    force_parameter_static_shapes=False,  # Layers of all widths share one kernel.
    force_nn_module_property_static_shapes=False,
    specialize_float=True,
)


class _UnsupportedFormulaError(Exception):
    """The backward pass cannot recompute the formula from its inputs."""


def compile_forward(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return `forward`, compiled on demand for inputs and parameters of any size."""

    def compile_or_warn(graph: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        try:
            # The caller's hooks, such as those of `checkpoint`, must not receive fake tensors.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
                return _compile_graph(graph, example_inputs)
        # ShortenTraceback is the base class of Inductor's errors, such as for a missing Triton.
        except (ShortenTraceback, InvalidCxxCompiler, _UnsupportedFormulaError) as error:
            reason = str(error).partition("\n")[0]
            warn_of_fallback(f"for {forward.__qualname__}, which does not compile: {reason}")
            return graph.forward

    compiled = torch.compile(  # type: ignore[call-overload]
        forward,
        backend=compile_or_warn,
        dynamic=True,
        recompile_limit=MAX_VARIANTS,
        isolate_recompiles=True,
    )

    def call_compiled(*args: Any, **kwargs: Any) -> Tensor:
        restore_config = _patch_dynamo_config()
        try:
            return compiled(*args, **kwargs)
        finally:
            restore_config()

    return call_compiled


def _compile_graph(graph: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    tensors = {i: value for i, value in enumerate(example_inputs) if isinstance(value, Tensor)}
    if not tensors:
        return graph.forward
    indices = sorted(tensors, key=lambda index: -tensors[index].numel())  # The input comes first.
    device_type = tensors[indices[0]].device.type
    formula = _bind_autocast_state(graph, device_type)
    fake_mode = _get_fake_mode()
    inputs = tree_map_only(Tensor, fake_mode.from_tensor, example_inputs)
    with fake_mode:
        inputs = tree_map_only(Tensor, Tensor.detach, inputs)
    outputs = [node.meta["example_value"] for node in graph.graph.output_node().all_input_nodes]
    if not (torch.is_grad_enabled() and any(getattr(y, "requires_grad", False) for y in outputs)):
        return _compile_function(formula, inputs, device_type)

    with fake_mode:
        grad_y = torch.empty_like(_check_recomputation(formula, inputs))
    indices = [index for index in indices if tensors[index].requires_grad]
    forward = _compile_function(formula, inputs, device_type)
    gradients = functools.partial(_compute_ordered_gradients, formula, indices)
    backward = _compile_function(gradients, [grad_y, *inputs], device_type)
    compiled = CompiledFormula(formula, forward, backward, indices)
    return lambda *inputs: (apply_compiled(*inputs, compiled),)


def _get_fake_mode() -> Any:
    """Return Dynamo's fake mode. It guards every assumption about the sizes of its tensors."""
    return TracingContext.get().fake_mode


def _bind_autocast_state(graph: fx.GraphModule, device_type: str) -> Callable[..., Any]:
    """Return a function that runs `graph` in the current autocast state, also during backward."""
    dtype = torch.get_autocast_dtype(device_type)
    is_enabled = torch.is_autocast_enabled(device_type)

    def evaluate_formula(*inputs: Any) -> Any:
        with torch.autocast(device_type, dtype, is_enabled, cache_enabled=False):
            return graph(*inputs)

    return evaluate_formula


def _check_recomputation(formula: Callable[..., Any], inputs: Sequence[Any]) -> Tensor:
    """Return the output of `formula`. Raise unless a second evaluation would give the same."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    versions = [tensor._version for tensor in tensors]
    nodes = make_fx(formula)(*inputs).graph.nodes
    if versions != [tensor._version for tensor in tensors]:
        raise _UnsupportedFormulaError("it modifies its input or a buffer in place.")
    if any(torch.Tag.nondeterministic_seeded in getattr(n.target, "tags", ()) for n in nodes):
        raise _UnsupportedFormulaError("it draws random numbers.")
    y, *other_outputs = formula(*inputs)
    if other_outputs:
        raise _UnsupportedFormulaError("it has several outputs, or a graph break.")
    return y


def _compute_ordered_gradients(
    formula: Callable[..., Any], indices: list[int], grad_y: Tensor, *inputs: Any
) -> tuple[Tensor | None, ...]:
    """Return the gradients, in an order that lets Inductor compute them in one loop.

    On a CPU, it fuses a store with the sums that follow it, but not with those that precede it.
    """
    (grad_x,) = compute_gradients(formula, inputs, indices[:1], grad_y)
    if grad_x is not None:
        grad_x = force_stride_order(grad_x, grad_x.stride())
    return grad_x, *compute_gradients(formula, inputs, indices[1:], grad_y)


def _compile_function(
    function: Callable[..., Any], inputs: Sequence[Any], device_type: str
) -> Callable[..., Any]:
    """Compile `function`, which may compute gradients, for the fake `inputs`."""
    decompositions = CPU_DECOMPOSITIONS if device_type == "cpu" else {}
    with torch.no_grad(), torch.autocast(device_type, enabled=False):
        # A GPU's autograd thread would not see Dynamo's thread-local state.
        with _get_fake_mode(), torch.autograd.set_multithreading_enabled(False):
            graph = make_fx(function, decompositions)(*inputs)
        return torch._inductor.compile(graph, list(inputs), INDUCTOR_OPTIONS)
