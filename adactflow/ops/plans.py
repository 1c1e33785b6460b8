"""Execution plans, which run the operator as passes of a backend's kernels, and their caches.

For small tensors, deciding how to run a call costs more than running it. A plan therefore stores
those decisions for all calls whose tensors have the same metadata. It holds no tensor and no
tensor value, so it cannot become stale.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, empty_like

from adactflow.ops import backends, reference, torch_internals
from adactflow.ops.operands import (
    KernelSpec,
    OperatorOptions,
    PassLauncher,
    PassName,
    PiecewiseInputs,
    TensorTuple,
    make_selector,
    match_strides,
)

MAX_CACHE_KEYS = 4096
MAX_ENTRIES_PER_KEY = 32


class GuardedCache[Value]:
    """A map from a key and the metadata of a tuple of tensors to a value. It holds no tensor.

    Reading the type, dtype, device, shape and strides of every tensor in Python takes longer than
    the kernel of a small layer, so a native guard compares them. The key must determine which
    tensors are None, and the first tensor must not be None.
    """

    def __init__(self) -> None:
        self.entries: dict[Hashable, list[tuple[Callable[..., bool], Any, Value]]] = {}

    def get(self, key: Hashable, tensors: TensorTuple) -> Value | None:
        for guard, select_present, value in self.entries.get(key, ()):
            if guard(*select_present(tensors)):
                return value
        return None

    def add(self, key: Hashable, tensors: TensorTuple, value: Value) -> None:
        select_present = make_selector(tensors)
        guard = torch_internals.make_tensor_guard(select_present(tensors))
        if guard is None:
            return
        if len(self.entries) >= MAX_CACHE_KEYS:
            self.entries.clear()
        older_entries = self.entries.get(key, [])[: MAX_ENTRIES_PER_KEY - 1]
        self.entries[key] = [(guard, select_present, value), *older_entries]


class ExecutionPlan:
    """The launchers of the passes of one operator call, created on first use."""

    def __init__(self, x: Tensor, options: OperatorOptions, *operands: Tensor | None) -> None:
        """`operands` are the other tensors of the shape of `x`."""
        self.options = options
        self.launchers: dict[PassName, PassLauncher | None] = {}
        dense_strides = empty_like(x, device="meta").stride()
        self.is_dense = all(t is None or t.stride() == dense_strides for t in (x, *operands))

    def run_pass(self, pass_name: PassName, tensors: TensorTuple) -> bool:
        """Run a pass on its `PASS_ARGUMENTS`. Return False if x is empty or has no backend."""
        try:
            if pass_name not in self.launchers:
                self.launchers[pass_name] = self._create_launcher(pass_name, tensors)
            launch = self.launchers[pass_name]
            if launch is None:
                return False
            launch(tensors)
        except backends.BackendUnavailableError as error:
            # Use the reference implementation on this device type for the rest of the process.
            device_type = tensors[0].device.type
            backends.warn_of_fallback(f"on {device_type}, since {error}")
            backends.BACKENDS.pop(device_type, None)
            self.launchers[pass_name] = None
            return False
        return True

    def _create_launcher(self, pass_name: PassName, tensors: TensorTuple) -> PassLauncher | None:
        x = tensors[0]
        if not backends.has_kernels(x) or x.numel() == 0:
            return None
        has_curve = pass_name in ("forward", "backward")
        spec = KernelSpec.from_arguments(tensors, self.options.base) if has_curve else None
        backend = backends.import_backend(x.device.type)
        return backend.create_launcher(pass_name, tensors, spec, self.options)


class StatisticsPlan(ExecutionPlan):
    """The plan for the tensors (x, running_mean, running_variance, batch_count)."""

    def __init__(self, tensors: TensorTuple, options: OperatorOptions) -> None:
        super().__init__(tensors[0], options)

    def compute_statistics(self, tensors: TensorTuple) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of each channel, and update the running statistics."""
        x, running_mean, running_variance, batch_count = tensors
        if running_mean is None:
            channel_count = x.shape[self.options.channel_dim]
            mean = x.new_empty(channel_count, dtype=reference.get_compute_dtype(x))
        else:
            mean = empty_like(running_mean)
        variance = empty_like(mean)
        dense_x = x if self.is_dense else x.clone()
        arguments = dense_x, running_mean, running_variance, batch_count, mean, variance
        if self.run_pass("statistics", arguments):
            return mean, variance
        running = running_mean, running_variance, batch_count
        options = self.options
        return reference.compute_statistics(x, options.channel_dim, options.momentum, running)


class PiecewisePlan(ExecutionPlan):
    """The plan for tensors in the order of `PiecewiseInputs`."""

    def __init__(self, tensors: TensorTuple, options: OperatorOptions) -> None:
        inputs = PiecewiseInputs(*tensors)
        super().__init__(inputs.x, options, inputs.residual, inputs.gate)
        # The plans of eager backward calls, by the metadata of the saved tensors and `grad_y`.
        self.backward_plans = GuardedCache[PiecewisePlan]()
        # With a norm, the kernels write the gradient of a shared curve once for each channel.
        is_shared = inputs.mean is not None and len(inputs.knots) != len(inputs.mean)
        self.shared_channel_count = inputs.x.shape[options.channel_dim] if is_shared else None

    def forward(self, tensors: TensorTuple) -> Tensor:
        y = empty_like(tensors[0])
        dense_tensors = tensors if self.is_dense else _make_inputs_dense(tensors)
        if not self.run_pass("forward", (*dense_tensors, y)):
            y.copy_(reference.evaluate_fused(PiecewiseInputs(*tensors), self.options))
        return y

    def backward(self, tensors: TensorTuple, grad_y: Tensor) -> TensorTuple:
        """Return tensors in the order of `PiecewiseGradients`."""
        gradients = allocate_gradients(tensors, self.shared_channel_count)
        grad_x, grad_z, grad_gate, grad_table, grad_derivatives, grad_weight, grad_bias = gradients
        dense_tensors = tensors if self.is_dense else _make_inputs_dense(tensors)
        grad_y = match_strides(grad_y, grad_x)
        if self.options.from_batch:
            # `grad_x` depends on sums over the whole batch, so a second pass computes it from the
            # gradient of the preactivation z. Without a residual, it does so in place.
            z_buffer = grad_x if grad_z is None else grad_z
            x, _, _, _, _, _, _, mean, variance, weight, _ = dense_tensors
            first_arguments = (
                *dense_tensors, grad_y,
                None, z_buffer, grad_gate, grad_table, grad_derivatives, grad_weight, grad_bias,
            )  # fmt: skip
            second_arguments = x, mean, variance, weight, z_buffer, grad_weight, grad_bias, grad_x
            has_run = self.run_pass("backward", first_arguments)
            has_run = has_run and self.run_pass("norm_backward", second_arguments)
        else:
            has_run = self.run_pass("backward", (*dense_tensors, grad_y, *gradients))
        if not has_run:
            return self._compute_reference_gradients(tensors, grad_y)
        if self.shared_channel_count is None:
            return gradients
        grad_table = grad_table.sum(0, keepdim=True)
        if grad_derivatives is not None:
            grad_derivatives = grad_derivatives.sum(0, keepdim=True)
        return grad_x, grad_z, grad_gate, grad_table, grad_derivatives, grad_weight, grad_bias

    def _compute_reference_gradients(self, tensors: TensorTuple, grad_y: Tensor) -> TensorTuple:
        """Return the gradients with the strides of a kernel's outputs, as compiled graphs need."""
        values = reference.compute_gradients(PiecewiseInputs(*tensors), grad_y, self.options)
        pairs = zip(allocate_gradients(tensors), select_differentiable(values), strict=True)
        return tuple(None if buffer is None else buffer.copy_(value) for buffer, value in pairs)


_plan_cache: dict[tuple[Any, ...], Any] = {}


def get_plan[P: ExecutionPlan](
    plan_type: Callable[..., P], tensors: TensorTuple, options: OperatorOptions
) -> P:
    """Return the cached or a new plan for `tensors`, which must have been validated."""
    metadata = [
        None if t is None else (type(t), t.dtype, t.device, t.shape, t.stride()) for t in tensors
    ]
    key = torch.get_num_threads(), options, *metadata
    plan = _plan_cache.get(key)
    if plan is None:
        if len(_plan_cache) >= MAX_CACHE_KEYS:  # the shapes keep changing
            _plan_cache.clear()
        plan = _plan_cache[key] = plan_type(tensors, options)
    return plan


def select_differentiable(tensors: TensorTuple) -> TensorTuple:
    """Reorder `PiecewiseInputs` to match `PiecewiseGradients`, and drop the other inputs."""
    x, _, coefficients, _, derivatives, residual, gate, _, _, weight, bias = tensors
    return x, residual, gate, coefficients, derivatives, weight, bias


def allocate_gradients(tensors: TensorTuple, channel_count: int | None = None) -> TensorTuple:
    """Return empty `PiecewiseGradients`. `channel_count` overrides the row count of the tables."""
    x, _, coefficients, _, derivatives, residual, gate, _, _, weight, _ = tensors
    return (
        empty_like(x),
        None if residual is None else empty_like(x),
        None if gate is None else empty_like(x),
        _allocate_table(coefficients, channel_count),
        None if derivatives is None else _allocate_table(derivatives, channel_count),
        None if weight is None else empty_like(weight),
        None if weight is None else empty_like(weight),
    )


def _allocate_table(table: Tensor, channel_count: int | None) -> Tensor:
    if channel_count is None:
        return empty_like(table, memory_format=torch.contiguous_format)
    return table.new_empty((channel_count, *table.shape[1:]))


def _make_inputs_dense(tensors: TensorTuple) -> PiecewiseInputs:
    """Give x, the residual and the gate the strides of the outputs."""
    inputs = PiecewiseInputs(*tensors)
    x = match_strides(inputs.x, empty_like(inputs.x))
    residual = None if inputs.residual is None else match_strides(inputs.residual, x)
    gate = None if inputs.gate is None else match_strides(inputs.gate, x)
    return inputs._replace(x=x, residual=residual, gate=gate)
