"""Find the expressions in a model's source code that use an activation."""

import ast
import dataclasses
import functools
import inspect
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from adactflow.conversion import runtime
from adactflow.conversion.analysis import recognition
from adactflow.conversion.analysis.recognition import (
    CLASS_NAMES,
    FUNCTION_NAMES,
    ActivationAttribute,
    is_torch_activation,
)
from adactflow.conversion.analysis.source import (
    find_source,
    get_nonlocal_values,
    get_referenced_names,
    unwrap_function,
)
from adactflow.conversion.analysis.syntax import UNKNOWN, StaticScope, get_call_input
from adactflow.conversion.rewriting import CallSiteEdit, CodeLocation, MethodId
from adactflow.conversion.runtime import FunctionModule


@dataclass(frozen=True, eq=False)
class CallSite:
    """An expression that reads an attribute such as `self.relu`, or a function such as `F.relu`.

    Exactly one of `attribute_path` and `function` is set.
    """

    owner_path: str  # the module whose code contains the expression
    location: CodeLocation
    attribute_path: str | None
    function: nn.Module | None  # the function with its constant arguments, as a module
    source_layer: Hashable  # the layer that computes the input, if the source code shows it
    is_direct_call: bool  # False if it is an argument, as in `checkpoint(self.act, x)`
    requires_absent_layer: bool  # no input reaches it, as the module was built without a layer
    has_keyword_input: bool  # as in `self.act(input=x)`
    argument_values: tuple[Any, ...]  # those of `AstIndex.find_variable_arguments` in `function`

    @property
    def iteration_count(self) -> int:
        """The length of the enclosing loop over layers. Each iteration is converted separately."""
        return self.location.loop.iteration_count if self.location.loop else 1

    @property
    def key(self) -> tuple[str, str]:
        """An identifier that is equal in every copy of the model."""
        return self.owner_path, str(self.location)

    def create_edit(self, activation_indices: Iterable[int], attribute_name: str) -> CallSiteEdit:
        """Return the edit that makes this call site call the module in `attribute_name`."""
        child_name = None if self.attribute_path else attribute_name
        indices = tuple(activation_indices)
        return CallSiteEdit(self.location, indices, child_name, self.argument_values)


def find_call_sites(
    model: nn.Module, attributes: Mapping[str, ActivationAttribute]
) -> list[CallSite]:
    """Return every call site in `model` that can be edited, whether or not it is ever executed."""
    attribute_paths = {(a.parent, a.name): path for path, a in attributes.items()}
    # Parsing is slow, so only functions that refer to one of these names are parsed.
    search_names = FUNCTION_NAMES | CLASS_NAMES
    for path in attributes:
        names = [name for name in path.split(".") if not name.isdigit()]
        search_names.update(names[-1:])
    activations = {a.activation for a in attributes.values() if isinstance(a.activation, nn.Module)}
    return [
        call_site
        for path, module in recognition.get_convertible_modules(model).items()
        if module not in activations and runtime.can_rewrite(module)
        for call_site in _ModuleScanner(path, module, attribute_paths, search_names).scan_methods()
        if call_site.location not in runtime.get_edited_locations(module)
    ]


@functools.lru_cache(maxsize=1024)
def get_reachable_methods(module_class: type) -> dict[MethodId, FunctionType]:
    """Return the undecorated methods of `module_class` that a forward pass can execute."""
    methods = {}
    excluded_names = set(vars(nn.Module)) - {"forward", "__call__"}
    for base in module_class.__mro__:
        if base is nn.Module:
            continue
        for name, value in vars(base).items():
            method = unwrap_function(value)
            if method and method.__code__.co_argcount and name not in excluded_names:
                methods[MethodId(base, name)] = method
            calls_super = method and {"super", name} <= get_referenced_names(method)
            if not calls_super:
                excluded_names.add(name)
    return methods


@dataclass
class _ModuleScanner:
    """Finds call sites in one module's methods, and in the helper functions that they call."""

    path: str
    module: nn.Module
    attribute_paths: Mapping[tuple[nn.Module, str], str]  # by parent module and attribute name
    search_names: set[str]

    def scan_methods(self) -> Iterator[CallSite]:
        methods = get_reachable_methods(runtime.get_original_class(self.module))
        functions = [v for v in vars(self.module).values() if isinstance(v, FunctionType)]
        for method_id, method in methods.items():
            if not any(map(self._has_search_name, [method, *functions])):
                continue
            if source := find_source(method):
                scope = StaticScope(source, {method.__code__.co_varnames[0]: self.module})
                if any(value is self.module for value in scope.constants.values()):
                    yield from self._scan_function(scope, CodeLocation(method_id))

    def _has_search_name(self, function: FunctionType) -> bool:
        return not _get_reachable_names(function).isdisjoint(self.search_names)

    def _scan_function(self, scope: StaticScope, origin: CodeLocation) -> Iterator[CallSite]:
        # A function call is converted to a new child, which a container would run as a layer.
        can_add_child = not isinstance(self.module, Sized)
        # Saved curves depend on this order, which is that of the calls, not of their callees.
        positions = {node: index for index, node in enumerate(scope.index.nodes)}
        for node in sorted(
            scope.index.labels, key=lambda n: positions[scope.index.get_call(n) or n]
        ):
            label = scope.index.labels[node]
            if scope.index.is_only_inspected(node):
                continue
            call = scope.index.get_call(node)
            path, is_wrapped = self._resolve_attribute_path(scope, node)
            function = None if path else _resolve_function(scope, node)
            if path or (function and can_add_child):
                loop = scope.find_layer_loop(node)
                location = dataclasses.replace(
                    origin, label=label, loop=loop, is_wrapped=is_wrapped
                )
                arguments = scope.index.find_variable_arguments(node) if function else []
                yield CallSite(
                    owner_path=self.path,
                    location=location,
                    attribute_path=path,
                    function=function,
                    source_layer=scope.find_source_layer(get_call_input(call)) if call else None,
                    is_direct_call=call is not None,
                    requires_absent_layer=scope.requires_absent_layer(node),
                    has_keyword_input=bool(path and call and not call.args),
                    argument_values=tuple(map(scope.evaluate_constant, arguments)),
                )
            elif call and origin.helper is None:
                yield from self._scan_helper(scope, call, origin)

    def _scan_helper(
        self, scope: StaticScope, call: ast.Call, origin: CodeLocation
    ) -> Iterator[CallSite]:
        helper = scope.resolve_object(call.func)
        if not (_is_editable_helper(helper) and self._has_search_name(helper)):
            return
        arguments = {}
        parameter_names = helper.__code__.co_varnames[: helper.__code__.co_argcount]
        for name, argument in zip(parameter_names, call.args, strict=False):
            if isinstance(argument, ast.Starred):
                break
            if (value := scope.resolve_object(argument)) is not UNKNOWN:
                arguments[name] = value
        if source := find_source(helper):
            location = CodeLocation(origin.method, scope.index.labels[call.func], helper)
            yield from self._scan_function(StaticScope(source, arguments), location)

    def _resolve_attribute_path(self, scope: StaticScope, node: ast.AST) -> tuple[str | None, bool]:
        """Return the path of the activation that `node` reads, and `CodeLocation.is_wrapped`."""
        parent, name = scope.resolve_attribute(node)
        value = scope.resolve_object(node)
        is_wrapped = type(value) is nn.Sequential and len(value) == 1
        if is_wrapped:
            parent = value
            name = next(iter(value._modules))
        path = self.attribute_paths.get((parent, name)) if isinstance(parent, nn.Module) else None
        is_descendant = path is not None and (not self.path or path.startswith(f"{self.path}."))
        return (path, is_wrapped) if is_descendant else (None, False)


def _resolve_function(scope: StaticScope, node: ast.AST) -> nn.Module | None:
    """Return the activation function at `node` as a module, if its other arguments are constant."""
    function = scope.resolve_object(node)
    call = scope.index.get_call(node)
    if call is None:
        return FunctionModule(function) if is_torch_activation(function) else None
    x = get_call_input(call)
    if x is None or isinstance(x, ast.Starred):
        return None
    arguments = scope.evaluate_arguments(call, excluded=x)
    if arguments is None:
        return None
    if isinstance(node, ast.Attribute) and x is node.value:  # x.relu()
        is_tensor_method = node.attr in FUNCTION_NAMES and scope.resolve_object(x) is UNKNOWN
        function = getattr(torch, node.attr, None) if is_tensor_method else None
    if is_torch_activation(function):
        return FunctionModule(function, *arguments.args, **arguments.kwargs)
    if arguments.args or arguments.kwargs or isinstance(function, nn.Module):
        return None
    if isinstance(node, ast.Call) and (arguments := scope.evaluate_arguments(node)):  # nn.ReLU()(x)
        module_class = scope.resolve_object(node.func)
        if any(module_class is getattr(nn, name) for name in CLASS_NAMES - {"PReLU", "RReLU"}):
            return module_class(*arguments.args, **arguments.kwargs)
    return FunctionModule(function) if recognition.is_activation(function) else None


@functools.lru_cache(maxsize=4096)
def _get_reachable_names(function: FunctionType) -> frozenset[str]:
    """Return the names that `function` uses, and those used by the helpers that it may call."""
    names = get_referenced_names(function)
    values = list(get_nonlocal_values(function).values())
    # A static method is reached through the class that defines `function`.
    defining_class = function.__globals__.get(function.__qualname__.partition(".")[0])
    for namespace in (*values, defining_class):
        if isinstance(namespace, ModuleType | type):
            values += [vars(namespace).get(name) for name in names]
    values = [v.__func__ if isinstance(v, staticmethod) else v for v in values]
    values += [value for mapping in values if type(mapping) is dict for value in mapping.values()]
    aliased_names = {value.__name__ for value in values if is_torch_activation(value)}
    if "getattr" in names and any(value is nn.functional for value in values):
        aliased_names |= FUNCTION_NAMES
    helpers = filter(_is_editable_helper, values)
    return names.union(aliased_names, *map(get_referenced_names, helpers))


def _is_editable_helper(candidate: object) -> bool:
    """Return whether `candidate` is user code whose signature can take one more parameter."""
    if not isinstance(candidate, FunctionType) or hasattr(candidate, "__wrapped__"):
        return False
    package = (candidate.__module__ or "").partition(".")[0]
    return package != "torch" and not inspect.iscoroutinefunction(candidate)
