"""Edit the syntax tree of a method so that each call site calls its own activation."""

import ast
import copy
from dataclasses import astuple, dataclass
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Self

from adactflow.conversion.analysis import syntax
from adactflow.conversion.analysis.source import find_source, rewrap_function, unwrap_function
from adactflow.conversion.analysis.syntax import LayerLoop
from adactflow.conversion.fusion import deferred, transform
from adactflow.errors import UsageError

# Variables in generated code. `transform` recognizes them by their prefix.
RUNTIME_VARIABLE = "_adactflow_runtime"
OWNER_VARIABLE = "_adactflow_owner"
ITERATION_VARIABLE_PREFIX = "_adactflow_iteration"
HELPER_VARIABLE_PREFIX = "_adactflow_helper"
VALUES_VARIABLE_PREFIX = "_adactflow_values"
PARAMETER_PREFIX = "_adactflow_parameter"
# The attribute of an edited, unfused function that holds its syntax tree.
EDITED_TREE_ATTRIBUTE = "_adactflow_tree"


class MethodId(NamedTuple):
    defining_class: type
    name: str


@dataclass(frozen=True)
class CodeLocation:
    """An expression in a method, or in a helper function that the method calls."""

    method: MethodId
    helper_label: str | None = None  # the `AstIndex` label of `helper` in the method
    helper: Any = None
    label: str = ""  # the `AstIndex` label of the expression
    loop: LayerLoop | None = None
    is_wrapped: bool = False  # the expression is an nn.Sequential that holds only the activation

    def __str__(self) -> str:
        """Return the text that identifies the location in a file of curves. Its form is fixed."""
        helper = f"{self.helper_label} from " if self.helper_label else ""
        return f"{self.label} in {helper}{self.method.defining_class.__name__}.{self.method.name}"


@dataclass(frozen=True)
class CallSiteEdit:
    """Specifies the activation that the expression at `location` calls after conversion."""

    location: CodeLocation
    # The index in a `PerCallSite` for each loop iteration; empty for a single activation.
    activation_indices: tuple[int, ...]
    child_name: str | None = None  # the child module that replaces a function
    # The values that the function's variable arguments, such as `self.slope`, had at conversion.
    argument_values: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        # Both values become source code, and may come from a file.
        if self.child_name is not None and not self.child_name.isidentifier():
            raise ValueError(f"child_name={self.child_name!r} is not an identifier.")
        if not all(isinstance(index, int) for index in self.activation_indices):
            raise ValueError(f"activation_indices={self.activation_indices!r} are not integers.")

    def to_tuple(self) -> tuple[Any, ...]:
        """Return the form in which pickles store the edit. Its layout is fixed."""
        location, *fields = astuple(self)
        method, *location_fields = location  # `astuple` keeps the class of a NamedTuple
        return (tuple(method), *location_fields), *fields

    @classmethod
    def from_tuple(cls, stored: tuple[Any, ...]) -> Self:
        (method, helper_label, helper, label, loop, is_wrapped), *fields = stored
        loop = None if loop is None else LayerLoop(*loop)
        location = CodeLocation(MethodId(*method), helper_label, helper, label, loop, is_wrapped)
        return cls(location, *fields)


def rewrite_method(
    method: FunctionType, edits: list[CallSiteEdit], is_fused: bool, runtime: ModuleType
) -> FunctionType:
    """Return a copy of `method`, and of its decorators, with `edits` applied.

    Args:
        is_fused: Whether to also rewrite the layer calls for fusion.
        runtime: The module `conversion.runtime`, whose functions the generated code calls.
    """
    function = unwrap_function(method)
    labels = [edit.location.helper_label or edit.location.label for edit in edits]
    editor = _FunctionEditor(function, labels, runtime)
    self_name = syntax.get_parameter_names(editor.tree)[0]
    for helper_label in dict.fromkeys(edit.location.helper_label for edit in edits):
        matching_edits = [edit for edit in edits if edit.location.helper_label == helper_label]
        if helper_label is None:
            editor.apply_edits(matching_edits, self_name)
        else:
            editor.replace_helper(helper_label, _rewrite_helper(matching_edits, runtime), self_name)
    if not is_fused:
        return rewrap_function(method, editor.compile_function())
    rewritten = rewrap_function(method, editor.compile_fused(is_deferred_forward=False))
    if method.__name__ == "forward" and method is function and method.__code__.co_argcount > 1:
        deferred_forward = editor.compile_fused(is_deferred_forward=True)
        setattr(rewritten, deferred.DEFERRED_FORWARD_ATTRIBUTE, deferred_forward)
    return rewritten


def _rewrite_helper(edits: list[CallSiteEdit], runtime: ModuleType) -> FunctionType:
    """Return an edited copy of a helper function, which takes the calling module as a keyword."""
    labels = [edit.location.label for edit in edits]
    editor = _FunctionEditor(edits[0].location.helper, labels, runtime)
    editor.tree.args.kwonlyargs.append(ast.arg(OWNER_VARIABLE))
    editor.tree.args.kw_defaults.append(None)
    editor.apply_edits(edits, OWNER_VARIABLE)
    return editor.compile_function()


class _FunctionEditor(ast.NodeTransformer):
    """Collects changes to a copy of one function's syntax tree, which must contain `labels`."""

    def __init__(
        self, function: FunctionType | None, labels: list[str], runtime: ModuleType
    ) -> None:
        source = find_source(function) if function else None
        if source is None or not set(labels) <= syntax.get_ast_index(source).nodes_by_label.keys():
            raise _create_source_error(function)
        self.source = source
        self.tree = copy.deepcopy(source.tree)
        self.index = syntax.AstIndex(self.tree)
        self.variables: dict[str, Any] = {RUNTIME_VARIABLE: runtime}
        self.replacements: dict[ast.AST, ast.expr] = {}
        self.iteration_variables: dict[ast.AST, str] = {}  # by loop

    def apply_edits(self, edits: list[CallSiteEdit], owner_variable: str) -> None:
        for edit in edits:
            node = self.index.nodes_by_label[edit.location.label]
            if edit.child_name is not None:
                code = f"{owner_variable}.{edit.child_name}"
            elif edit.location.is_wrapped:
                code = f"{ast.unparse(node)}[0]"
            else:
                code = ast.unparse(node)
            if edit.activation_indices:
                loop = edit.location.loop
                iteration = self._add_iteration_variable(node, loop) if loop else "0"
                index = f"{edit.activation_indices}[{iteration}]"
                code = f"{RUNTIME_VARIABLE}.select_activation({code}, {index})"
            elif edit.child_name is None:
                code = f"{RUNTIME_VARIABLE}.add_fallback({code})"
            if edit.argument_values:
                code = self._format_argument_check(code, node, edit.argument_values)
            if edit.child_name is not None and (call := self.index.get_call(node)):
                x = syntax.get_call_input(call)  # the child holds the other arguments
                call.args = [x] if x else []
                call.keywords = []
            self.replacements[node] = _parse_expression(code, node)

    def replace_helper(self, label: str, helper: FunctionType, owner_variable: str) -> None:
        node = self.index.nodes_by_label[label]
        variable = f"{HELPER_VARIABLE_PREFIX}{len(self.variables)}"
        self.variables[variable] = helper
        self.replacements[node] = _parse_expression(variable, node)
        call: Any = self.index.parents[node]
        call.keywords.append(ast.keyword(OWNER_VARIABLE, _parse_expression(owner_variable, node)))

    def compile_function(self) -> FunctionType:
        tree = self.visit(self.tree)
        function = self.source.compile_function(tree, self.variables)
        setattr(function, EDITED_TREE_ATTRIBUTE, tree)
        return function

    def compile_fused(self, is_deferred_forward: bool) -> FunctionType:
        tree = copy.deepcopy(self.visit(self.tree))
        transform.defer_layer_calls(tree, self.source.function, is_deferred_forward)
        variables = self.variables | {transform.DEFERRED_MODULE_VARIABLE: deferred}
        return self.source.compile_function(tree, variables)

    def visit(self, node: ast.AST) -> Any:
        return self.replacements.get(node) or self.generic_visit(node)

    def _format_argument_check(self, code: str, node: ast.expr, values: tuple[Any, ...]) -> str:
        """Wrap the activation `code` so that it follows the arguments of the function `node`."""
        arguments = self.index.find_variable_arguments(node)
        if len(arguments) != len(values):
            raise _create_source_error(self.source.function)
        x, *parameters = (ast.Name(f"{PARAMETER_PREFIX}{i}") for i in range(len(values) + 1))
        # Copy the original call, with a parameter in place of its input and of each argument.
        memo: dict[int, Any] = dict(zip(map(id, arguments), parameters, strict=True))
        if call := self.index.get_call(node):
            body = copy.deepcopy(call, memo | {id(syntax.get_call_input(call)): x})
        else:
            body = ast.Call(copy.deepcopy(node, memo), [x], [])
        original = f"lambda {', '.join(p.id for p in (x, *parameters))}: {ast.unparse(body)}"
        current_values = ast.unparse(ast.Tuple(arguments))
        variable = f"{VALUES_VARIABLE_PREFIX}{len(self.variables)}"
        self.variables[variable] = values
        arguments_code = f"{code}, {original}, {current_values}, {variable}"
        corrected = f"{RUNTIME_VARIABLE}.follow_arguments({arguments_code})"
        return f"{code} if {current_values} == {variable} else {corrected}"

    def _add_iteration_variable(self, node: ast.AST, layer_loop: LayerLoop) -> str:
        """Make the loop around `node` bind its iteration index, and return that variable's name."""
        loop = self.index.get_enclosing_loops(node)[layer_loop.depth]
        if loop not in self.iteration_variables:
            variable = f"{ITERATION_VARIABLE_PREFIX}{len(self.iteration_variables)}"
            self.iteration_variables[loop] = variable
            if layer_loop.container_label is not None:
                container = ast.unparse(self.index.nodes_by_label[layer_loop.container_label])
                code = f"enumerate_layers({container}, {layer_loop.iteration_count})"
            else:
                code = "enumerate_indices()" if layer_loop.is_over_indices else "enumerate_layers()"
            call: Any = _parse_expression(f"{RUNTIME_VARIABLE}.{code}", loop.iter)
            call.args.insert(0, loop.iter)
            loop.iter = call
            loop.target = ast.Tuple([ast.Name(variable, ast.Store()), loop.target], ast.Store())
        return self.iteration_variables[loop]


def _create_source_error(function: FunctionType | None) -> UsageError:
    return UsageError(
        f"The source of {getattr(function, '__qualname__', 'a method')} is missing, or has changed "
        "since the model was converted. Install the version that was converted."
    )


def _parse_expression(code: str, replaced: ast.AST) -> ast.expr:
    """Parse `code`, and give it the position of the `replaced` node for tracebacks."""
    expression = ast.parse(code, mode="eval").body
    for node in ast.walk(expression):
        ast.copy_location(node, replaced)
    return expression
