"""Run code around the parameter update of any torch optimizer, without subclassing it."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

HOOKS_ATTRIBUTE = "_adactflow_update_hooks"

ContextFactory = Callable[[], contextlib.AbstractContextManager[None]]


def add_update_context(optimizer: Optimizer, create_context: ContextFactory) -> None:
    """Run each step inside `create_context()`, within the contexts that were added earlier.

    The step's closure, in which Lightning runs the forward and backward passes, stays outside.
    """
    if HOOKS_ATTRIBUTE not in vars(optimizer):
        hooks = vars(optimizer)[HOOKS_ATTRIBUTE] = _UpdateHooks()
        optimizer.register_step_pre_hook(hooks.on_step_start)
        optimizer.register_step_post_hook(hooks.on_step_end)
    vars(optimizer)[HOOKS_ATTRIBUTE].context_factories.append(create_context)


class _UpdateHooks:
    def __init__(self) -> None:
        self.context_factories: list[ContextFactory] = []
        self.open_contexts = contextlib.ExitStack()
        self.depth = 0  # The hooks nest if a step calls its base class's step.

    def on_step_start(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self.depth += 1
        if self.depth > 1:
            return args, kwargs
        if kwargs.get("closure") is not None:
            kwargs = {**kwargs, "closure": self._wrap_closure(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):  # args[0] is the optimizer
            args = (args[0], self._wrap_closure(args[1]), *args[2:])
        else:
            self._enter_contexts()
        return args, kwargs

    def on_step_end(self, *_: Any) -> None:
        self.depth -= 1
        if self.depth == 0:
            self.open_contexts.close()

    def _wrap_closure(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def run_closure() -> Any:
            self.open_contexts.close()  # LBFGS calls the closure several times in a step
            # If it raises, `on_step_end` is not called, so the depth must already be 0.
            depth, self.depth = self.depth, 0
            loss = closure()
            self.depth = depth
            self._enter_contexts()
            return loss

        return run_closure

    def _enter_contexts(self) -> None:
        for create_context in self.context_factories:
            self.open_contexts.enter_context(create_context())
