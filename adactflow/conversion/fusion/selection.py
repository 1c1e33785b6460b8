"""Select the methods to fuse: those that may call an activation next to a norm or a gate."""

import ast
from collections.abc import Iterator
from types import FunctionType

from torch import nn

from adactflow.conversion import runtime
from adactflow.conversion.analysis.call_sites import get_reachable_methods
from adactflow.conversion.analysis.recognition import get_convertible_modules
from adactflow.conversion.analysis.source import find_source, get_referenced_names
from adactflow.conversion.analysis.syntax import get_ast_index
from adactflow.conversion.fusion.deferred import BATCH_NORM_FORWARD, PIECEWISE_FORWARD
from adactflow.conversion.rewriting import MethodId
from adactflow.integrations import vision
from adactflow.modules import iterate_named_tensors

# These have no `forward`; their parent calls their children.
CONTAINERS = nn.ModuleList | nn.ModuleDict


def fuse[Model: nn.Module](model: Model, enabled: bool = True) -> Model:
    """Run each piecewise activation in one kernel with the adjacent BatchNorm, residual or gate.

    `convert` and `load_curves` call this function. Call it yourself on a model that you built with
    piecewise activations, or to disable fusion. The results and the state dict do not change.

    Args:
        model: Any module. It is modified in place.
        enabled: If False, undo fusion, so that the layers run one by one.

    Returns:
        The same model.

    Example:
        >>> layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), adactflow.AdAct(8)
        >>> model = adactflow.fuse(torch.nn.Sequential(*layers))
    """
    modules = filter(runtime.can_rewrite, get_convertible_modules(model).values())
    methods_by_module: dict[nn.Module, list[MethodId]] = {module: [] for module in modules}
    for module in methods_by_module:
        if not (enabled and _get_activation_names(module)):
            continue
        has_norm = any(map(_is_supported_norm, module.modules()))
        methods_by_module[module] += _find_calling_methods(module, requires_gate=not has_norm)
        if not has_norm:
            continue
        for child in _iterate_callable_children(module):
            for submodule in _find_modules_returning_norm(child) or ():
                if submodule in methods_by_module:
                    methods = get_reachable_methods(runtime.get_original_class(submodule))
                    methods_by_module[submodule] += [m for m in methods if m.name == "forward"]
    for module, selected_methods in methods_by_module.items():
        runtime.set_fused_methods(module, tuple(dict.fromkeys(selected_methods)))
    return model


def _is_supported_norm(module: nn.Module) -> bool:
    forward = type(module).forward
    return forward is BATCH_NORM_FORWARD or vision.is_norm_forward(forward)


def _get_activation_names(module: nn.Module) -> set[str]:
    """Return the names of the children that are piecewise activations, or containers with one."""
    if isinstance(module, CONTAINERS):
        return set()
    return {name for name, child in module.named_children() if _has_piecewise(child)}


def _has_piecewise(module: nn.Module) -> bool:
    if isinstance(module, CONTAINERS):
        return any(map(_has_piecewise, module.children()))
    return type(module).forward is PIECEWISE_FORWARD


def _iterate_callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, CONTAINERS):
            yield from _iterate_callable_children(child)
        else:
            yield child


def _find_modules_returning_norm(module: nn.Module) -> list[nn.Module] | None:
    """Return the nested modules that pass a norm's output up, or None if `module` ends otherwise.

    This is a heuristic. An error costs only speed, because each call checks its operands.
    """
    if type(module).forward is BATCH_NORM_FORWARD:
        return []
    if _get_activation_names(module) and not isinstance(module, nn.Sequential):
        return None
    if _is_supported_norm(module):
        return [module]
    stateful_children = [
        child for child in module.children() if next(iterate_named_tensors(child), None)
    ]
    nested = _find_modules_returning_norm(stateful_children[-1]) if stateful_children else None
    return None if nested is None else [module, *nested]


def _find_calling_methods(module: nn.Module, requires_gate: bool) -> Iterator[MethodId]:
    """Yield the methods of `module` that may call one of its piecewise activations."""
    names = _get_activation_names(module)
    locations = runtime.get_edited_locations(module)
    for method, function in get_reachable_methods(runtime.get_original_class(module)).items():
        labels = {loc.label for loc in locations if loc.method == method and loc.helper is None}
        may_call = method.name == "forward" or labels or names & get_referenced_names(function)
        if may_call and (not requires_gate or _has_gate(function, names, labels)):
            yield method


def _has_gate(function: FunctionType, activation_names: set[str], edited_labels: set[str]) -> bool:
    """Return whether `function` multiplies the output of an activation or an edited call site."""
    source = find_source(function)
    if source is None:
        return False
    index = get_ast_index(source)
    products = [n for n in index.nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Mult)]
    for factor in (operand for product in products for operand in (product.left, product.right)):
        value = index.find_assigned_value(factor) if isinstance(factor, ast.Name) else factor
        if isinstance(value, ast.Call):
            is_activation = getattr(value.func, "attr", None) in activation_names
            if is_activation or index.labels.get(value.func) in edited_labels:
                return True
    return False
