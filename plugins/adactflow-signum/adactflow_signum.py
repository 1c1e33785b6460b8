"""An optimizer: any callable whose first argument is the parameter groups."""

from collections.abc import Callable

import torch
from torch.optim.optimizer import ParamsT


class Signum(torch.optim.Optimizer):
    """Updates each parameter by the sign of the gradient's moving average."""

    def __init__(self, params: ParamsT, lr: float = 1e-3, momentum: float = 0.9) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                average = self.state[parameter].setdefault("average", torch.zeros_like(parameter))
                average.lerp_(parameter.grad, 1 - group["momentum"])
                parameter.detach().sub_(average.sign(), alpha=group["lr"])
        return loss
