"""Static analysis of one function's syntax tree."""

import ast
import collections
import functools
import inspect
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType, UnionType
from typing import Any, NamedTuple

from torch import nn

from adactflow.conversion.analysis.source import FunctionNode, FunctionSource, get_nonlocal_values

# The value of an expression that cannot be determined without running the function.
UNKNOWN: Any = object()
LAYER_CONTAINERS = nn.Sequential | nn.ModuleList | nn.ModuleDict | nn.ParameterList


class CallArguments(NamedTuple):
    args: list[Any]
    kwargs: dict[Any, Any]


@dataclass(frozen=True)
class LayerLoop:
    """A loop that uses a different layer in each iteration."""

    depth: int  # the number of loops between this loop and the node that it encloses
    iteration_count: int
    container_label: str | None  # the container it iterates over; None for a literal or a range
    is_over_indices: bool = False  # as in `for i in range(3): self.layers[i](x)`


class AstIndex:
    """The nodes of a function, their parents, and labels that do not depend on line numbers.

    A label, such as "self.relu (2 of 3)", is stored in files and pickles, so its form is fixed.
    """

    def __init__(self, tree: FunctionNode) -> None:
        self.parents = {c: node for node in ast.walk(tree) for c in ast.iter_child_nodes(node)}
        body = tree.body if isinstance(tree.body, list) else [tree.body]
        self.nodes = [node for statement in body for node in _walk_postorder(statement)]
        nodes_by_text = collections.defaultdict(list)
        for node in self.nodes:
            is_called_result = isinstance(node, ast.Call) and self.get_call(node)  # nn.ReLU()(x)
            if is_called_result or isinstance(getattr(node, "ctx", None), ast.Load):
                nodes_by_text[_format_path(node)].append(node)
        self.labels: dict[ast.AST, str] = {
            node: text if len(nodes) == 1 else f"{text} ({number} of {len(nodes)})"
            for text, nodes in nodes_by_text.items()
            for number, node in enumerate(nodes, 1)
        }
        self.nodes_by_label: dict[str, Any] = {label: node for node, label in self.labels.items()}

    def get_call(self, node: ast.AST) -> ast.Call | None:
        """Return the call whose callee is `node`, if there is one."""
        parent = self.parents[node]
        return parent if isinstance(parent, ast.Call) and parent.func is node else None

    def find_variable_arguments(self, function: ast.AST) -> list[ast.expr]:
        """Return the non-literal expressions that select or parameterize an activation function.

        Examples are `a` and `b` in `F.elu(x, a)`, `nn.ELU(a)(x)` and `FUNCTIONS[a](x, alpha=b)`.
        """
        call = self.get_call(function)
        arguments = (
            [a for a in _list_arguments(call) if a is not get_call_input(call)] if call else []
        )
        match function:
            case ast.Call(ast.Name("getattr"), [_, name]) | ast.Subscript(_, name):
                arguments.append(name)
            case ast.Call():
                arguments += _list_arguments(function)
        return [a for a in arguments if any(isinstance(node, ast.Name) for node in ast.walk(a))]

    def is_only_inspected(self, node: ast.AST) -> bool:
        """Return whether `node` is used as in `if self.act is not None` or `self.act.inplace`."""
        match self.parents[node]:
            case ast.If(test) | ast.IfExp(test):
                return test is node
            case ast.Attribute(base) | ast.Subscript(base):
                return base is node
            case ast.Call(ast.Name("isinstance")) | ast.Compare() | ast.UnaryOp():
                return True
        return False

    def find_ancestor(self, node: ast.AST, node_type: type | UnionType) -> ast.AST | None:
        """Return the innermost `node_type` that encloses `node`, excluding the function itself."""
        ancestor = self.parents[node]
        while ancestor in self.parents:
            if isinstance(ancestor, node_type):
                return ancestor
            ancestor = self.parents[ancestor]
        return None

    def find_assigned_value(self, variable: ast.Name) -> ast.expr | None:
        """Return the expression last assigned to `variable` in its block, ignoring any `+=`."""
        statement: ast.AST = variable
        while not isinstance(statement, ast.stmt | ast.Lambda):
            statement = self.parents[statement]
        block = self.get_block(statement)
        for earlier in reversed(block[: block.index(statement)]):
            match earlier:
                case ast.AugAssign():
                    continue
                case ast.Assign([ast.Name(target)], value) if target == variable.id:
                    return value
            if any(variable.id in _get_bound_names(node) for node in ast.walk(earlier)):
                break
        return None

    def get_block(self, statement: ast.AST) -> list[Any]:
        """Return the list of statements that contains `statement`."""
        fields = vars(self.parents.get(statement, statement)).values()
        return next((f for f in fields if isinstance(f, list) and statement in f), [statement])

    def get_enclosing_loops(self, node: ast.AST) -> list[ast.For | ast.comprehension]:
        """Return the loops around `node`, innermost first.

        The search stops at a nested function or generator, which may run in a later iteration.
        """
        loops: list[ast.For | ast.comprehension] = []
        while not isinstance(parent := self.parents[node], FunctionNode | ast.GeneratorExp):
            if isinstance(parent, ast.For) and node in parent.body:
                loops.append(parent)
            elif isinstance(parent, ast.ListComp | ast.DictComp) and node not in parent.generators:
                loops += reversed(parent.generators)
            node = parent
        return loops


@functools.lru_cache(maxsize=1024)
def get_ast_index(source: FunctionSource) -> AstIndex:
    return AstIndex(source.tree)


class StaticScope:
    """Evaluates a function's expressions that depend only on globals and on fixed `arguments`."""

    def __init__(self, source: FunctionSource, arguments: Mapping[str, Any]) -> None:
        self.index = get_ast_index(source)
        self.constants = get_nonlocal_values(source.function)
        for name in inspect.signature(source.function).parameters:
            self.constants.pop(name, None)
        self.constants.update(arguments)
        for node in self.index.nodes:
            for name in _get_bound_names(node):
                self.constants.pop(name, None)

    def resolve_object(self, node: ast.AST) -> Any:
        """Return the object at a path such as `self.block.act`, or `UNKNOWN`. No property runs."""
        if isinstance(node, ast.Name):
            return self.constants.get(node.id, UNKNOWN)
        if isinstance(node, ast.Subscript):
            mapping = self.resolve_object(node.value)
            if type(mapping) is dict:
                return mapping.get(self.evaluate_constant(node.slice), UNKNOWN)
        parent, name = self.resolve_attribute(node)
        if isinstance(parent, nn.Module) and name in parent._modules:
            return parent._modules[name]
        if not isinstance(parent, nn.Module | ModuleType | type):
            return UNKNOWN
        value = inspect.getattr_static(parent, name, UNKNOWN)
        if isinstance(value, staticmethod):
            return value.__func__
        is_method = isinstance(parent, nn.Module) and name not in vars(parent)
        return UNKNOWN if is_method else value

    def resolve_attribute(self, node: ast.AST) -> tuple[Any, str]:
        """Return the object and the name that `a.b`, `a["b"]` or `getattr(F, name)` looks up."""
        match node:
            case ast.Attribute(base, name):
                return self.resolve_object(base), name
            case ast.Subscript(base, ast.Constant(key)):
                if isinstance(parent := self.resolve_object(base), LAYER_CONTAINERS):
                    names_by_index: dict[Any, str] = dict(enumerate(parent._modules))
                    return parent, names_by_index.get(key, str(key))
            case ast.Call(ast.Name("getattr"), [base, name]):
                if isinstance(parent := self.resolve_object(base), ModuleType):
                    return parent, str(self.evaluate_constant(name))
        return UNKNOWN, ""

    def evaluate_arguments(
        self, call: ast.Call, excluded: ast.expr | None = None
    ) -> CallArguments | None:
        """Return the arguments of `call` other than `excluded`, or None if one is not constant."""
        args = [self.evaluate_constant(arg) for arg in call.args if arg is not excluded]
        keywords = [keyword for keyword in call.keywords if keyword.value is not excluded]
        kwargs = {keyword.arg: self.evaluate_constant(keyword.value) for keyword in keywords}
        if None in kwargs or any(value is UNKNOWN for value in (*args, *kwargs.values())):
            return None
        return CallArguments(args, kwargs)

    def find_source_layer(self, node: ast.expr | None) -> Hashable:
        """Return the layer that computes `node`, such as `conv` in `self.pool(self.conv(x))`.

        A layer that varies in a loop is identified by the text of the loop and of the callee.
        The result is None if the layer cannot be determined.
        """
        match node:
            case ast.Name():
                return self.find_source_layer(self.index.find_assigned_value(node))
            case ast.Call(callee, [argument, *_]):
                if isinstance(layer := self.resolve_object(callee), nn.Module):
                    return layer if list(layer.parameters()) else self.find_source_layer(argument)
                if layer_loop := self.find_layer_loop(node):
                    loop = self.index.get_enclosing_loops(node)[layer_loop.depth]
                    return ast.unparse(loop.target), ast.unparse(loop.iter), ast.unparse(callee)
        return None

    def requires_absent_layer(self, node: ast.AST) -> bool:
        """Return whether `node` is under `if self.layer is not None`, and that layer is None."""
        while (parent := self.index.parents.get(node)) is not None:
            match parent:
                case ast.If(ast.Compare(layer, [ast.IsNot()], [ast.Constant(None)]), body):
                    if node in body and self.resolve_object(layer) is None:
                        return True
            node = parent
        return False

    def find_layer_loop(self, node: ast.AST) -> LayerLoop | None:
        """Return the innermost loop around `node` that iterates over layers of the model."""
        for depth, loop in enumerate(self.index.get_enclosing_loops(node)):
            container = self._find_layer_container(loop.iter)
            if isinstance(container, ast.Tuple | ast.List):
                return LayerLoop(depth, len(container.elts), None)
            if container is not None:
                layer_count = len(self.resolve_object(container))
                return LayerLoop(depth, layer_count, self.index.labels[container])
            indices = self._evaluate_range(loop.iter)
            if indices and min(indices) >= 0 and self._is_indexing_layers(loop):
                return LayerLoop(depth, max(indices) + 1, None, is_over_indices=True)
        return None

    def evaluate_constant(self, node: ast.expr) -> Any:
        """Return the value of a scalar expression such as `2 * self.slope`, or `UNKNOWN`."""
        for child in ast.walk(node):
            is_impure_call = isinstance(child, ast.Call) and _format_path(child.func) != "len"
            if is_impure_call or getattr(child, "attr", "") == "training":
                return UNKNOWN
        try:
            code = compile(ast.Expression(node), "<constant>", "eval")
            value = eval(code, {"__builtins__": {"len": len}}, self.constants)
        except Exception:  # the expression is user code; a local variable raises NameError
            return UNKNOWN
        return value if isinstance(value, bool | int | float | str | None) else UNKNOWN

    def _find_layer_container(self, iterable: ast.expr) -> ast.expr | None:
        """Return the container or literal whose layers `iterable` yields in a fixed order."""
        match iterable:
            case ast.Call(ast.Name("enumerate" | "zip"), arguments):
                return next(filter(None, map(self._find_layer_container, arguments)), None)
            case ast.Call(ast.Name("reversed"), [ast.Attribute() as base]):
                return self._find_layer_container(base)
            case ast.Call(ast.Attribute(base, "children" | "items" | "values"), []):
                return self._find_layer_container(base)
            case ast.Tuple(items) | ast.List(items):
                leaves = [leaf for item in items for leaf in getattr(item, "elts", [item])]
                has_layer = any(isinstance(self.resolve_object(leaf), nn.Module) for leaf in leaves)
                has_fixed_length = not any(isinstance(item, ast.Starred) for item in items)
                return iterable if has_layer and has_fixed_length else None
            case ast.Subscript(base, ast.Slice(start, _, step)):
                # The stop may vary, because it does not shift the iterations before it.
                bounds = [ast.unparse(bound) for bound in (start, step) if bound]
                is_literal = all(bound.lstrip("-").isdigit() for bound in bounds)
                return self._find_layer_container(base) if is_literal else None
        container = self.resolve_object(iterable)
        return iterable if isinstance(container, LAYER_CONTAINERS) and container else None

    def _evaluate_range(self, iterable: ast.expr) -> range | None:
        match iterable:
            case ast.Call(ast.Name("range"), arguments):
                bounds = [self.evaluate_constant(argument) for argument in arguments]
                if all(isinstance(bound, int) for bound in bounds):
                    return range(*bounds)
        return None

    def _is_indexing_layers(self, loop: ast.For | ast.comprehension) -> bool:
        """Return whether the variable of `loop` selects a layer, as in `self.layers[i]`."""
        for node in ast.walk(loop if isinstance(loop, ast.For) else self.index.parents[loop]):
            match node:
                case ast.Subscript(base, key):
                    is_layer = isinstance(self.resolve_object(base), LAYER_CONTAINERS)
                case ast.Call(ast.Name("getattr"), [base, key]):
                    is_layer = isinstance(self.resolve_object(base), nn.Module)
                case _:
                    continue
            key_nodes = list(ast.walk(key))
            uses_variable = _format_path(loop.target) in map(_format_path, key_nodes)
            if is_layer and uses_variable and not any(isinstance(n, ast.Mod) for n in key_nodes):
                return True
        return False


def get_call_input(call: ast.Call) -> ast.expr | None:
    """Return the `x` in `F.relu(x, inplace=True)`, `F.relu(input=x)` or `x.relu()`."""
    inputs = call.args or [keyword.value for keyword in call.keywords if keyword.arg == "input"]
    return inputs[0] if inputs else getattr(call.func, "value", None)


def get_parameter_names(tree: FunctionNode) -> list[str]:
    """Return the names of the positional parameters."""
    return [parameter.arg for parameter in tree.args.posonlyargs + tree.args.args]


def _list_arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _walk_postorder(node: ast.AST) -> Iterator[ast.AST]:
    """Yield children before their parent, which approximates Python's evaluation order."""
    for child in ast.iter_child_nodes(node):
        yield from _walk_postorder(child)
    yield node


def _format_path(node: ast.AST) -> str:
    """Return the text of a path such as `self.layers[0]`, with "(...)" for other expressions."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(base, name):
            return f"{_format_path(base)}.{name}"
        case ast.Subscript(base, ast.Constant(key)):
            return f"{_format_path(base)}[{key!r}]"
    return "(...)"


def _get_bound_names(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name) | ast.FunctionDef(name):
            return [name]
        case ast.alias(name, alias):
            return [alias or name.partition(".")[0]]
        case ast.Global(names) | ast.Nonlocal(names):
            return names
    return []
