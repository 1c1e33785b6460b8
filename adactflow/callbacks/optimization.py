"""Apply learning rates and penalties through the step hooks of optimizers that a user built.

The parameter groups change only for the duration of an update. Schedulers, checkpoints and the
user's code therefore see the groups that `configure_optimizers` returned.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from adactflow.activations.parameters import curve_parameters
from adactflow.errors import UsageError
from adactflow.optim.config import find_penalty_terms
from adactflow.optim.update_hooks import add_update_context

ParameterGroup = dict[str, Any]


def add_missing_curves(
    optimizers: Sequence[Optimizer], model: nn.Module, curves: Collection[nn.Parameter]
) -> None:
    """Add each of `curves` that no optimizer has to the group of its nearest trained weight."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    group_by_parameter = {parameter: group for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        if parameter not in curves or parameter in group_by_parameter:
            continue
        path, group = name, None
        while path and group is None:
            path = path.rpartition(".")[0]
            weights = model.get_submodule(path).parameters()
            group = next((group_by_parameter[w] for w in weights if w in group_by_parameter), None)
        if group is not None:
            group["params"].append(parameter)
            group.get("param_names", []).append(name)


def get_peak_rate(group: ParameterGroup) -> float:
    """Return the rate that the user chose for `group`, which a scheduler may have changed."""
    rate = group.get("max_lr") or group.get("initial_lr") or group.get("lr")
    if not rate:
        raise UsageError("lr and curve_lr scale an optimizer's learning rate, but one has none.")
    return float(rate)


def scale_rates(optimizer: Optimizer, factor: float) -> None:
    """Multiply the rate of every group by `factor` in each update."""

    @contextlib.contextmanager
    def use_scaled_rates() -> Iterator[None]:
        scheduled_rates = [(group, group["lr"]) for group in optimizer.param_groups]
        for group, rate in scheduled_rates:
            group["lr"] = rate * factor
        yield
        for group, rate in scheduled_rates:
            group["lr"] = rate

    add_update_context(optimizer, use_scaled_rates)


def separate_parameters(
    optimizer: Optimizer,
    parameters: Collection[nn.Parameter],
    get_rate: Callable[[ParameterGroup], Any] = lambda group: group.get("lr"),
) -> None:
    """Update `parameters` in groups of their own, which copy the settings of their groups."""

    @contextlib.contextmanager
    def use_separate_groups() -> Iterator[None]:
        original_lists = [(group, group["params"]) for group in optimizer.param_groups]
        for group, members in original_lists:
            if selected := [p for p in members if p in parameters]:
                new_group = group | {"params": selected}
                optimizer.param_groups.append(new_group | {"lr": get_rate(new_group)})
                group["params"] = [p for p in members if p not in parameters]
        yield
        del optimizer.param_groups[len(original_lists) :]
        for group, members in original_lists:
            group["params"] = members

    add_update_context(optimizer, use_separate_groups)


def set_curve_rate(optimizer: Optimizer, model: nn.Module, curve_lr: float) -> None:
    """Give the curves of `model` the peak rate `curve_lr`, on the schedule of their groups."""
    curves = set(curve_parameters(model))
    peak_rates = {  # read now, before a scheduler or a checkpoint changes the rates
        parameter: get_peak_rate(group)
        for group in optimizer.param_groups
        for parameter in curves.intersection(group["params"])
    }

    def get_rate(group: ParameterGroup) -> Any:
        first_curve = group["params"][0]
        if first_curve not in peak_rates:  # a fine-tuning callback has added the group
            peak_rates[first_curve] = get_peak_rate(group)
        return curve_lr * (group["lr"] / peak_rates[first_curve])

    separate_parameters(optimizer, curves, get_rate)


def add_penalty_gradients(
    optimizer: Optimizer, model: nn.Module, penalties: dict[str, float]
) -> None:
    """Add the gradients of the weighted `penalties` before each update, equally on all ranks."""
    terms = find_penalty_terms(penalties, model)
    curves = set(curve_parameters(model))

    @contextlib.contextmanager
    def add_gradients() -> Iterator[None]:
        groups = optimizer.param_groups
        updated = [p for g in groups for p in g["params"] if p in curves and p.grad is not None]
        if updated := [p for p in updated if p.requires_grad]:
            with torch.enable_grad():
                total: Any = sum(weight * compute_penalty() for weight, compute_penalty in terms)
                # With a GradScaler, a fused optimizer divides the gradients by this itself.
                if (grad_scale := getattr(optimizer, "grad_scale", None)) is not None:
                    total = total * grad_scale
            gradients = torch.autograd.grad(total, updated, materialize_grads=True)
            for parameter, gradient in zip(updated, gradients, strict=True):
                parameter.grad += gradient
        yield

    add_update_context(optimizer, add_gradients)
