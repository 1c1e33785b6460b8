"""Get the syntax tree of a Python function, and compile an edited tree into a new function."""

import __future__

import ast
import copy
import dis
import functools
import inspect
import linecache
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

FunctionNode = ast.FunctionDef | ast.Lambda

# These opcodes depend on the code around a function, and do not affect its behavior.
IGNORED_OPCODES = {"EXTENDED_ARG", "NOP", "PUSH_NULL"}

# The excerpts that unpickled models carried. cloudpickle sends a function without its filename.
_received_excerpts: set[str] = set()


@dataclass(frozen=True)
class FunctionSource:
    """A function and the syntax tree it was compiled from. `tree` is cached, so edit a copy."""

    function: FunctionType
    tree: FunctionNode
    class_name: str  # the enclosing class, which Python needs to mangle names such as `self.__x`
    imported_names: tuple[str, ...]  # `a.b(...)` compiles differently if the file imports `a`
    file_text: str

    def create_excerpt(self) -> str:
        """Return a source file that has only this function, at its line, for `add_excerpts`."""
        tree = self.tree
        header = f"class ___{self.class_name}:"
        if isinstance(tree, ast.Lambda):
            lines = [f"{header} ({ast.get_source_segment(self.file_text, tree)})"]
            blank_count = tree.lineno - 1
        else:
            first_line = min([tree.lineno, *(node.lineno for node in tree.decorator_list)])
            lines = self.file_text.split("\n")[first_line - 1 : tree.end_lineno]
            blank_count = first_line - 1
            if tree.col_offset:
                lines.insert(0, header)
                blank_count -= 1
        return "\n" * blank_count + "\n".join([*lines, self._format_imports()])

    def compile_function(self, tree: FunctionNode, variables: Mapping[str, Any]) -> FunctionType:
        """Compile `tree` with this function's globals and defaults, closing over `variables`."""
        cells = _get_cells(self.function)
        cells |= {name: CellType(value) for name, value in variables.items()}
        return _copy_function(self.function, self._compile_code(tree, list(cells)), cells)

    def matches_bytecode(self) -> bool:
        """Return whether `tree` compiles to the loaded code. A file can change after import."""
        loaded_code = self.function.__code__
        try:
            code = self._compile_code(self.tree, list(loaded_code.co_freevars))
        except (SyntaxError, StopIteration):
            return False
        # pytest rewrites assert statements, so their lines are not compared.
        assert_lines = {
            line - code.co_firstlineno
            for node in ast.walk(self.tree)
            if isinstance(node, ast.Assert)
            for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
        }
        return _normalize_code(code, assert_lines) == _normalize_code(loaded_code, assert_lines)

    def _compile_code(self, tree: FunctionNode, free_names: list[str]) -> CodeType:
        original = self.function.__code__
        # The enclosing function keeps `free_names` free variables. It is never executed.
        template = f"def _({', '.join(free_names)}):\n  class ___{self.class_name}: pass"
        module: Any = ast.parse(f"{template}\n{self._format_imports()}")
        module.body[0].body[0].body = [ast.Expr(tree) if isinstance(tree, ast.Lambda) else tree]
        ast.fix_missing_locations(module)
        flags = original.co_flags & __future__.annotations.compiler_flag
        module_code = compile(module, original.co_filename, "exec", flags, dont_inherit=True)
        code = next(code for code in _walk_code(module_code) if code.co_name == original.co_name)
        return code.replace(co_qualname=original.co_qualname)

    def _format_imports(self) -> str:
        return "".join(f"import {name}\n" for name in self.imported_names)


@functools.lru_cache(maxsize=1024)
def find_source(function: FunctionType) -> FunctionSource | None:
    """Return the source of `function`, or None if no available text compiles to its bytecode."""
    texts = _read_source_file(function), *_received_excerpts
    candidates = (source for text in texts for source in _list_candidates(function, text))
    return next((source for source in candidates if source.matches_bytecode()), None)


def add_excerpts(excerpts: Collection[str]) -> None:
    """Let `find_source` also search these results of `FunctionSource.create_excerpt`."""
    if not _received_excerpts.issuperset(excerpts):
        _received_excerpts.update(excerpts)
        find_source.cache_clear()


@functools.lru_cache(maxsize=4096)
def get_referenced_names(function: FunctionType) -> frozenset[str]:
    """Return the global, attribute and closure names that `function` uses."""
    code = function.__code__
    return frozenset(code.co_freevars).union(*(nested.co_names for nested in _walk_code(code)))


def get_nonlocal_values(function: FunctionType) -> dict[str, Any]:
    """Return the globals and the bound closure variables that `function` uses, by name."""
    namespace = function.__globals__
    values = {name: namespace[name] for name in get_referenced_names(function) if name in namespace}
    cells = _get_cells(function).items()
    return values | {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def unwrap_function(candidate: object) -> FunctionType | None:
    """Return the undecorated function, or None unless it and each wrapper are plain functions."""
    while isinstance(candidate, FunctionType):
        if not hasattr(candidate, "__wrapped__"):
            return candidate
        candidate = candidate.__wrapped__
    return None


def rewrap_function(decorated: Any, replacement: FunctionType) -> FunctionType:
    """Copy the chain of `functools.wraps` wrappers of `decorated` around `replacement`."""
    if not hasattr(decorated, "__wrapped__"):
        return replacement
    old_inner = decorated.__wrapped__
    new_inner = rewrap_function(old_inner, replacement)
    cells = _get_cells(decorated)
    for name, value in get_nonlocal_values(decorated).items():
        if value is old_inner:
            cells[name] = CellType(new_inner)
    wrapper = _copy_function(decorated, decorated.__code__, cells)
    vars(wrapper).update({key: new_inner for key, v in vars(wrapper).items() if v is old_inner})
    return wrapper


def _get_cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _copy_function(
    function: FunctionType, code: CodeType, cells: Mapping[str, CellType]
) -> FunctionType:
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = copy.copy(function.__kwdefaults__)
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(result, name, getattr(function, name))
    vars(result).update(vars(function))
    return result


def _read_source_file(function: FunctionType) -> str:
    """Return the text of the file, notebook cell or interactive input that defines `function`."""
    try:
        lines, _ = inspect.findsource(function)
    except OSError:  # a function from cloudpickle has only the `__file__` of its module
        lines = linecache.getlines(function.__globals__.get("__file__") or "")
    return "".join(lines)


def _list_candidates(function: FunctionType, text: str) -> Iterator[FunctionSource]:
    """Yield the functions in `text` that have the name of `function`, the nearest first."""
    code = function.__code__
    try:
        functions, file_imports = _parse_file(text)
    except SyntaxError:
        return
    imported_names = tuple(sorted(file_imports & get_referenced_names(function)))
    for tree, class_name in sorted(functions, key=lambda f: abs(f[0].lineno - code.co_firstlineno)):
        if getattr(tree, "name", "<lambda>") == code.co_name:
            yield FunctionSource(function, tree, class_name, imported_names, text)
            # A notebook compiles each statement of a cell separately, and so without the imports.
            yield FunctionSource(function, tree, class_name, (), text)


@functools.lru_cache(maxsize=8)
def _parse_file(text: str) -> tuple[list[tuple[FunctionNode, str]], set[str]]:
    """Return each function with the name of its enclosing class, and the imported globals."""
    functions = []
    imported_names = set()
    stack: list[tuple[ast.AST, str, bool]] = [(ast.parse(text), "", True)]
    while stack:
        node, class_name, is_global = stack.pop()
        if isinstance(node, FunctionNode):
            functions.append((node, class_name))
        elif isinstance(node, ast.ClassDef):
            class_name = node.name
        elif isinstance(node, ast.alias) and is_global:
            imported_names.add(node.asname or node.name.partition(".")[0])
        is_global &= not isinstance(node, FunctionNode | ast.AsyncFunctionDef | ast.ClassDef)
        stack += [(child, class_name, is_global) for child in ast.iter_child_nodes(node)]
    return functions, imported_names


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code nested in it, a function before any lambda in its defaults."""
    yield code
    for constant in reversed(code.co_consts):
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _normalize_code(code: CodeType, skipped_lines: set[int]) -> list[object]:
    """Return the parameters and instructions of `code`, independent of its position in a file."""
    normalized: list[object] = [code.co_varnames[: code.co_argcount]]
    for nested in _walk_code(code):
        instructions = list(dis.get_instructions(nested))
        line_by_offset = {}
        for instruction in instructions:
            line = getattr(instruction.positions, "lineno", None) or code.co_firstlineno
            line_by_offset[instruction.offset] = line - code.co_firstlineno
        for instruction in instructions:
            is_skipped = line_by_offset[instruction.offset] in skipped_lines
            if is_skipped or instruction.opname in IGNORED_OPCODES:
                continue
            operand = instruction.argval
            if instruction.opcode in dis.hasconst:
                constant = nested.co_consts[instruction.arg or 0]
                operand = constant.co_name if isinstance(constant, CodeType) else constant
            elif instruction.opcode in dis.hasjrel:
                operand = line_by_offset[operand]
            normalized.append((instruction.opname, operand))
    return normalized
