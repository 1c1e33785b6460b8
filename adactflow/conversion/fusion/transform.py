"""Rewrite the syntax tree of a method so that its layers can return a `Deferred`.

    out = self.bn(x)             out = materialize_if_shared(call_layer(self.bn, x))
    skip = self.downsample(x)    skip = call_layer(self.downsample, x)
    out += skip                  out = add_in_place(out, skip)
    return self.relu(out)        return materialize(call_layer(self.relu, out))

Any other read of such a variable becomes `(out := materialize(out))`. A `Deferred` therefore
reaches only the functions in `deferred`, and the method computes the same values as before.
"""

import ast
from types import FunctionType
from typing import Any

from adactflow.conversion.analysis.syntax import AstIndex, get_parameter_names
from adactflow.integrations import vision

GENERATED_PREFIX = "_adactflow"
# The variable that holds the module `deferred` in generated code.
DEFERRED_MODULE_VARIABLE = f"{GENERATED_PREFIX}_deferred"

COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
NESTED_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef | COMPREHENSIONS
# These builtins can read any variable without naming it in the syntax tree.
REFLECTION_BUILTINS = {"eval", "exec", "locals", "vars"}


def defer_layer_calls(
    tree: ast.FunctionDef, function: FunctionType, is_deferred_forward: bool
) -> None:
    """Rewrite `tree`, the syntax tree of `function`, in place.

    If `is_deferred_forward`, the method's first argument and its result may be a `Deferred`.
    """
    if not vision.is_norm_forward(function):
        _DeferringTransformer(tree, is_deferred_forward).rewrite_body()
        return
    # The norm keeps its own code, for the inputs that the kernels do not support.
    layer, x = get_parameter_names(tree)[:2]
    deferred = DEFERRED_MODULE_VARIABLE
    result = f"{GENERATED_PREFIX}_result"
    return_value = result if is_deferred_forward else f"{deferred}.materialize({result})"
    is_frozen = vision.is_frozen_norm_forward(function)
    prologue = ast.parse(
        f"{result} = {deferred}.defer_norm({layer}, {x}, {is_frozen})\n"
        f"if {result} is not None: return {return_value}\n"
        f"{x} = {deferred}.materialize({x})"
    )
    for node in ast.walk(prologue):
        ast.copy_location(node, tree.body[0])
    tree.body = prologue.body + tree.body


class _LivenessAnalysis(AstIndex):
    """Facts about a function's variables that hold on every path through it."""

    def __init__(self, tree: ast.FunctionDef) -> None:
        super().__init__(tree)
        self.node_indices = {node: index for index, node in enumerate(self.nodes)}
        self.occurrences: dict[str, list[ast.Name]] = {}
        for node in self.nodes:
            if isinstance(node, ast.Name):
                self.occurrences.setdefault(node.id, []).append(node)

    def is_supported(self) -> bool:
        """Return whether the function never suspends, and accesses only its variables, by name."""
        unsupported_types = ast.Yield | ast.YieldFrom | ast.Global | ast.Nonlocal
        has_unsupported_node = any(isinstance(node, unsupported_types) for node in self.nodes)
        return not has_unsupported_node and REFLECTION_BUILTINS.isdisjoint(self.occurrences)

    def get_with_blocks(self, name: str) -> set[ast.AST | None]:
        """Return the innermost `with` around each occurrence of `name`, or None outside any."""
        return {self.find_ancestor(node, ast.With) for node in self.occurrences.get(name, [])}

    def can_hold_deferred(self, name: str) -> bool:
        # A `with` can change autocast or gradient mode, and a nested scope can run at any time.
        nodes = self.occurrences.get(name, [])
        is_captured = any(self.find_ancestor(node, NESTED_SCOPES) for node in nodes)
        return len(self.get_with_blocks(name)) <= 1 and not is_captured

    def is_dead_after(self, variable: ast.Name) -> bool:
        """Return whether no later statement can read the value that `variable` has here."""
        statement = self.find_ancestor(variable, ast.stmt)
        if isinstance(statement, ast.Return) or _get_assigned_name(statement) == variable.id:
            return True
        if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr):
            return False
        if self.node_indices[self.occurrences[variable.id][-1]] > self.node_indices[statement]:
            return False
        loop = self.find_ancestor(variable, ast.For | ast.While)
        return loop is None or self._is_reassigned_each_iteration(variable.id, loop)

    def is_last_use(self, variable: ast.Name) -> bool:
        """Return whether a kernel may consume `variable`. A reused value must be in the graph."""
        statement = self.find_ancestor(variable, ast.stmt)
        is_only_read = all(node is variable for node in self._get_reads(variable.id, statement))
        return is_only_read and self.is_dead_after(variable)

    def find_next_statement(self, statement: ast.stmt) -> ast.stmt | None:
        """Return the statement that runs after `statement`, or None if that is not certain."""
        block = self.get_block(statement)
        if statement is not block[-1]:
            return block[block.index(statement) + 1]
        parent = self.parents[statement]
        return self.find_next_statement(parent) if isinstance(parent, ast.If) else None

    def _get_reads(self, name: str, statement: ast.AST | None) -> list[ast.Name]:
        return [
            node
            for node in self.occurrences[name]
            if isinstance(node.ctx, ast.Load) or isinstance(self.parents[node], ast.AugAssign)
            if self.find_ancestor(node, ast.stmt) is statement
        ]

    def _is_reassigned_each_iteration(self, name: str, loop: ast.AST) -> bool:
        """Return whether the first occurrence of `name` is an assignment directly in `loop`."""
        statement = self.parents[self.occurrences[name][0]]
        is_assignment = isinstance(statement, ast.Assign) and self.parents[statement] is loop
        return is_assignment and not self._get_reads(name, statement)


class _DeferringTransformer(ast.NodeTransformer):
    """`visit` returns code with a materialized value; that of `_visit_deferred` may be deferred."""

    def __init__(self, tree: ast.FunctionDef, is_deferred_forward: bool) -> None:
        self.tree = tree
        self.is_deferred_forward = is_deferred_forward
        self.liveness = _LivenessAnalysis(tree)
        self.parameter_names = get_parameter_names(tree)
        self.local_names = set(self.parameter_names)
        for name, nodes in self.liveness.occurrences.items():
            if any(isinstance(node.ctx, ast.Store) for node in nodes):
                self.local_names.add(name)
        assignments = filter(self._may_assign_deferred, self.liveness.nodes)
        names = {_get_assigned_name(assignment) for assignment in assignments}
        if is_deferred_forward:
            names.add(self.parameter_names[1])
        self.deferred_names = {n for n in names if n and self.liveness.can_hold_deferred(n)}

    def rewrite_body(self) -> None:
        is_supported = self.liveness.is_supported()
        prologue = []
        if self.is_deferred_forward:
            input_name = self.parameter_names[1]
            is_inside_with = any(self.liveness.get_with_blocks(input_name))
            if not is_supported or is_inside_with or input_name not in self.deferred_names:
                prologue.append(_create_reassignment(input_name, "materialize", self.tree.body[0]))
        body = ast.Module(self.tree.body, [])
        if is_supported:
            self.generic_visit(body)
        self.tree.body = prologue + body.body

    def visit(self, node: Any) -> Any:
        if isinstance(node, NESTED_SCOPES):
            return node
        if self._is_deferrable(node):
            return _create_call("materialize", self._visit_deferred(node))
        return super().visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self.deferred_names or not isinstance(node.ctx, ast.Load):
            return node
        target = ast.Name(node.id, ast.Store())
        return ast.copy_location(ast.NamedExpr(target, _create_call("materialize", node)), node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        if _get_assigned_name(node) in self.deferred_names and self._may_assign_deferred(node):
            is_consumed_next = self._is_consumed_next(node)
            value = self._visit_deferred(node.value)
            node.value = value if is_consumed_next else _create_call("materialize_if_shared", value)
            return node
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        target = node.target
        if not isinstance(target, ast.Name) or target.id not in self.deferred_names:
            return self.generic_visit(node)
        is_residual_sum = isinstance(node.op, ast.Add) and self._can_save_for_backward(node.value)
        if not (is_residual_sum and self.liveness.is_last_use(target)):
            return [_create_reassignment(target.id, "materialize", node), self.generic_visit(node)]
        is_consumed_next = self._is_consumed_next(node)
        left = ast.copy_location(ast.Name(target.id, ast.Load()), target)
        value = _create_call("add_in_place", left, self._visit_deferred(node.value))
        if not is_consumed_next:
            value = _create_call("materialize_if_shared", value)
        return ast.copy_location(ast.Assign([target], value), node)

    def visit_For(self, node: ast.For) -> Any:
        name = self._get_sequential_loop_variable(node)
        self.generic_visit(node)
        if name is None:
            return node
        return [node, _create_reassignment(name, "materialize_if_shared", node)]

    def visit_Return(self, node: ast.Return) -> Any:
        is_guarded = self.liveness.find_ancestor(node, ast.With | ast.Try)
        if self.is_deferred_forward and node.value and not is_guarded:
            node.value = self._visit_deferred(node.value)
            return node
        return self.generic_visit(node)

    def _visit_deferred(self, node: Any) -> ast.expr:
        if isinstance(node, ast.Name) and node.id in self.deferred_names:
            return node if self.liveness.is_last_use(node) else self.visit_Name(node)
        if self._is_layer_call(node):
            layer = self.visit(node.func)
            return _create_call("call_layer", layer, self._visit_deferred(node.args[0]), at=node)
        if not self._is_fusable_operation(node):
            return self.visit(node)
        left = self._visit_deferred(node.left)
        if not isinstance(node.right, ast.Name):  # the right operand runs code while `left` waits
            left = _create_call("materialize_if_shared", left)
        function_name = "add" if isinstance(node.op, ast.Add) else "multiply"
        return _create_call(function_name, left, self._visit_deferred(node.right), at=node)

    def _is_deferrable(self, node: ast.AST) -> bool:
        return self._is_layer_call(node) or self._is_fusable_operation(node)

    def _is_layer_call(self, node: ast.AST) -> bool:
        """Return whether `node` may be a module call with one argument: `self.layers[0](x)`."""
        match node:
            case ast.Call(callee, [argument], []) if not isinstance(argument, ast.Starred):
                root_name = _get_root_name(callee)
                if root_name == self.parameter_names[0] or root_name.startswith(GENERATED_PREFIX):
                    return True
                return self._is_local_variable(callee)
        return False

    def _is_fusable_operation(self, node: ast.AST) -> bool:
        """Return whether `node` is a sum or a product with an operand that may be deferred."""
        match node:
            case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
                operands = left, right
                if not any(self._is_layer_call(o) or self._is_local_variable(o) for o in operands):
                    return False
                is_product = isinstance(operator, ast.Mult)
                return is_product or all(map(self._can_save_for_backward, operands))
        return False

    def _is_local_variable(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self.local_names

    def _can_save_for_backward(self, node: ast.expr) -> bool:
        """Return whether no later code can modify `node` in place, as a fused residual requires."""
        if isinstance(node, ast.Name):
            return node in self.liveness.parents and self.liveness.is_dead_after(node)
        return isinstance(node, ast.Call | ast.BinOp)

    def _may_assign_deferred(self, node: ast.AST) -> bool:
        match node:
            case ast.Assign([ast.Name()], value):
                return self._is_deferrable(value)
        return False

    def _is_consumed_next(self, assignment: ast.stmt) -> bool:
        """Return whether the variable that `assignment` sets is read before other code runs."""
        name = _get_assigned_name(assignment)
        if self._get_sequential_loop_variable(self.liveness.parents[assignment]):
            return True
        match self.liveness.find_next_statement(assignment):
            case ast.AugAssign(ast.Name(target), _, ast.Name(operand)):
                return name in (target, operand)
            case ast.Assign(_, value) | ast.Return(value) if value is not None:
                return name in self._get_first_reads(value)
        return False

    def _get_first_reads(self, node: Any) -> list[str]:
        """Return the variables that the expression `node` consumes before it calls anything."""
        if isinstance(node, ast.Name):
            return [node.id]
        if self._is_layer_call(node):
            return self._get_first_reads(node.args[0])
        if not self._is_fusable_operation(node):
            return []
        if isinstance(node.left, ast.Name) and isinstance(node.right, ast.Name):
            return [node.left.id, node.right.id]
        return self._get_first_reads(node.left)

    def _get_sequential_loop_variable(self, node: ast.AST) -> str | None:
        """Return "x" if `node` has exactly the form `for layer in self.layers: x = layer(x)`."""
        match node:
            case ast.For(
                ast.Name(layer),
                ast.Name() | ast.Attribute(),
                [ast.Assign([ast.Name(x)], ast.Call(ast.Name(callee), [ast.Name(argument)], []))],
                [],
            ) if callee == layer and argument == x and x in self.deferred_names:
                return x
        return None


def _get_assigned_name(statement: ast.AST | None) -> str | None:
    """Return "x" for `x = ...` and for `x += ...`."""
    match statement:
        case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
            return name
    return None


def _get_root_name(node: ast.AST) -> str:
    """Return the first name of a path such as `self.layers[i]`, or of an edited call site."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(base) | ast.Subscript(base, ast.Constant() | ast.Name()):
            return _get_root_name(base)
        case ast.Call(ast.Attribute(ast.Name(name))) if name.startswith(GENERATED_PREFIX):
            return name
        case ast.IfExp(_, _, other) if (name := _get_root_name(other)).startswith(GENERATED_PREFIX):
            return name
    return ""


def _create_call(function_name: str, *arguments: ast.expr, at: ast.AST | None = None) -> ast.expr:
    """Return a call of a function in `deferred`, positioned for tracebacks at the replaced code."""
    module = ast.Name(DEFERRED_MODULE_VARIABLE, ast.Load())
    callee = ast.Attribute(module, function_name, ast.Load())
    return ast.copy_location(ast.Call(callee, list(arguments), []), at or arguments[0])


def _create_reassignment(name: str, function_name: str, at: ast.AST) -> ast.stmt:
    """Return the statement `name = deferred.function_name(name)`."""
    value = _create_call(function_name, ast.Name(name, ast.Load()), at=at)
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), at)
