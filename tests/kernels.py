"""Select and observe the operator's backends, for the tests and for scripts/check_device.py."""

import contextlib
import functools
from unittest import mock

from adactflow.ops import backends, dispatch, plans, reference, statistics
from adactflow.ops.operands import PASS_ARGUMENTS

# The pass argument whose presence shows that an operand is fused.
OPERAND_ARGUMENTS = {"norm": "weight", "residual": "residual", "gate": "gate"}


def use_interpreter():
    """Run the Triton backend on CPU tensors. This requires TRITON_INTERPRET=1."""
    from adactflow.ops.cuda import launch, tiling

    backends.BACKENDS["cpu"] = backends.BACKENDS["cuda"]
    # The interpreter runs one program at a time, so fewer programs are faster.
    tiling.MIN_WARPS = 8
    launch.MIN_OUTPUTS_FOR_WIDE_TILES = 0
    _patch_language_once_per_launch()


@functools.cache
def _patch_language_once_per_launch():
    """Stop the interpreter from patching Triton on every helper call, a third of its run time."""
    from triton.runtime.interpreter import InterpretedFunction

    original_run = InterpretedFunction.run
    original_call = InterpretedFunction.__call__
    patched_modules = set()

    def run_kernel(kernel, *arguments, **options):
        patched_modules.clear()
        return original_run(kernel, *arguments, **options)

    def call_helper(helper, *arguments, **options):
        if helper.fn.__module__ in patched_modules:
            return helper.rewrite()(*arguments, **options)
        patched_modules.add(helper.fn.__module__)
        return original_call(helper, *arguments, **options)

    InterpretedFunction.run = run_kernel
    InterpretedFunction.__call__ = call_helper


@contextlib.contextmanager
def isolate_backends():
    """Yield `BACKENDS` with empty plan caches, and restore both on exit."""
    with (
        mock.patch.dict(backends.BACKENDS),
        mock.patch.object(plans, "_plan_cache", {}),
        mock.patch.object(dispatch, "_validated_plans", plans.GuardedCache()),
        mock.patch.object(statistics, "_validated_plans", plans.GuardedCache()),
    ):
        yield backends.BACKENDS


@contextlib.contextmanager
def record_passes():
    """Yield a list of the completed passes and their operands, such as "forward norm residual"."""
    records = []
    original_run_pass = plans.ExecutionPlan.run_pass

    def run_and_record(plan, pass_name, tensors):
        arguments = dict(zip(PASS_ARGUMENTS[pass_name], tensors, strict=True))
        operands = [
            name for name, key in OPERAND_ARGUMENTS.items() if arguments.get(key) is not None
        ]
        has_run = original_run_pass(plan, pass_name, tensors)
        if has_run:
            records.append(" ".join([pass_name, *operands]))
        return has_run

    with mock.patch.object(plans.ExecutionPlan, "run_pass", run_and_record):
        yield records


@contextlib.contextmanager
def record_launches():
    """Yield a list of the names of the launched Triton kernels."""
    from adactflow.ops.cuda.launch import BoundKernel

    kernel_names = []
    original_launch = BoundKernel.__call__

    def launch_and_record(bound_kernel, *tensors):
        original_launch(bound_kernel, *tensors)
        kernel_names.append(bound_kernel.kernel.fn.__name__)

    with mock.patch.object(BoundKernel, "__call__", launch_and_record):
        yield kernel_names


def forbid_reference():
    """Return a context in which the reference implementation raises AssertionError."""
    fail = mock.Mock(
        side_effect=AssertionError("The operator fell back to the reference implementation.")
    )
    return mock.patch.multiple(
        reference, evaluate_fused=fail, compute_gradients=fail, compute_statistics=fail
    )
