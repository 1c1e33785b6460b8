"""Save a converted transformers model with the code to load it where adactflow is absent.

The modeling file is `remote_code_template`, followed by the edited methods as source code, and by a
subclass of the model's class that installs those methods and the curves.
"""

import ast
import copy
import inspect
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adactflow import distributed, files
from adactflow.activations.fixed_functions import describe_function, find_function_name
from adactflow.activations.parameters import find_activation_modules
from adactflow.activations.piecewise import Piecewise
from adactflow.conversion import rewriting, runtime
from adactflow.conversion.analysis.recognition import join_path
from adactflow.conversion.analysis.source import get_nonlocal_values, unwrap_function
from adactflow.conversion.replacement import get_replacements, is_converted
from adactflow.errors import UsageError
from adactflow.integrations import peft, remote_code_template

MODULE_NAME = "modeling_adactflow"
# The files of an ordinary `save_pretrained`, which a loader could take for this model's weights.
OTHER_WEIGHTS_PATTERNS = ("model.safetensors", "*.index.json", "*model.bin", "adapter_config.json")
# The names of fixed functions that are not those of `torch.nn.functional`.
CODE_BY_FUNCTION_NAME = {
    "identity": "nn.Identity()",
    "gelu_tanh": 'nn.GELU(approximate="tanh")',
}
CLASS_TEMPLATE = """\
class {name}(WeightsVariantMixin, pkgutil.resolve_name({original!r})):
    def __init__(self, config, *args, **kwargs):
        super().__init__(config, *args, **kwargs)
        {statements}"""


def save_standalone(model: Any, directory: str | os.PathLike[str]) -> None:
    """Save a converted transformers model so that it loads without adactflow.

    Load it with its Auto class and `trust_remote_code=True`. The curves are then fixed, and run in
    plain PyTorch.

    Args:
        model: A converted model whose class is part of transformers. Merge any PEFT adapter first.
        directory: The directory to write. It must not hold the weights of another kind of save.

    Example:
        >>> adactflow.save_standalone(model, "standalone")  # doctest: +SKIP
    """
    model_class = runtime.get_original_class(model) if isinstance(model, nn.Module) else type(model)
    auto_class_names = _find_auto_class_names(model, model_class)
    if peft.has_adapters(model):
        raise UsageError("model has PEFT adapters; merge them first, as with merge_and_unload.")
    if not is_converted(model):
        raise UsageError("model is not converted; save it with its own save_pretrained.")
    directory = Path(directory).expanduser()
    if directory.is_file():
        raise UsageError(f"directory={str(directory)!r} is a file; choose another path.")
    if others := [path for pattern in OTHER_WEIGHTS_PATTERNS for path in directory.glob(pattern)]:
        raise UsageError(f"{directory} holds another save ({others[0].name}); use a new directory.")

    code = _format_modeling_file(model, model_class)
    type(model).save_pretrained(
        model,
        directory,
        state_dict=_create_state_dict(model),
        variant=remote_code_template.WEIGHTS_VARIANT,
        save_original_format=False,  # transformers does not rename the keys of custom code
    )
    if distributed.get_rank() != 0:
        return
    files.write_file(directory / f"{MODULE_NAME}.py", code)
    config = json.loads((directory / "config.json").read_bytes())
    config["auto_map"] = dict.fromkeys(auto_class_names, f"{MODULE_NAME}.{model_class.__name__}")
    files.write_file(directory / "config.json", json.dumps(config, indent=2) + "\n")


def _find_auto_class_names(model: Any, model_class: type) -> list[str]:
    """Return the Auto classes, such as AutoModelForCausalLM, that build `model_class`."""
    names = []
    if model_class.__module__.startswith("transformers.") and hasattr(model, "config"):
        from transformers.models.auto import modeling_auto

        for name, auto_class in vars(modeling_auto).items():
            mapping = getattr(auto_class, "_model_mapping", None)
            if mapping is not None and type(model.config) in mapping:
                classes = mapping[type(model.config)]
                if model_class in (classes if isinstance(classes, tuple) else [classes]):
                    names.append(name)
    if not names:
        raise UsageError(
            f"model is a {model_class.__name__}, which no Auto class of transformers builds. If it "
            "wraps such a model, pass that one; merge a PEFT adapter with merge_and_unload."
        )
    return names


@torch.no_grad()
def _create_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `model`, with the buffers of a `Curve` for each activation."""
    modules = model.named_modules(remove_duplicate=False)
    curves = {path: module for path, module in modules if isinstance(module, Piecewise)}
    state_dict = {k: v for k, v in model.state_dict().items() if k.rpartition(".")[0] not in curves}
    for path, curve in curves.items():
        knots, coefficients = curve.compute_polynomials()
        for name, table in (("knots", knots[:, :-1]), ("coefficients", coefficients)):
            table = table.to("cpu", torch.float32, copy=True).contiguous()
            state_dict[f"{path}.{name}"] = table.view(torch.int32)
    return state_dict


def _format_modeling_file(model: nn.Module, model_class: type) -> str:
    formatter = _MethodFormatter()
    statements = list(_format_replacements(model))
    for path, module in model.named_modules():
        if edits := runtime.get_edits(module):
            methods = formatter.format_methods(edits)
            statements.append(f"override_methods(self.get_submodule({path!r}), {methods})")
    class_definition = CLASS_TEMPLATE.format(
        name=model_class.__name__,
        original=_qualify(model_class),
        statements="\n        ".join(statements),
    )
    template = inspect.getsource(remote_code_template).rstrip()
    return "\n\n\n".join([template, *formatter.definitions.values(), class_definition]) + "\n"


def _format_replacements(model: nn.Module) -> Iterable[str]:
    """Yield a statement that installs each replaced activation."""
    installed: set[nn.Module] = set()
    for parent_path, parent in model.named_modules():
        # These replace calls of functions, so the original model has no such attributes.
        new_names = {edit.child_name for edit in runtime.get_edits(parent)}
        for name, module in parent.named_children() if parent not in installed else ():
            path = join_path(parent_path, name)
            if replacements := get_replacements(module):
                original = None if name in new_names else replacements[0].original_descriptions[0]
                code = _format_activation(module, path, original)
                layout = getattr(module, runtime.FALLBACK_ATTRIBUTE, ())[:2] or None
                installed.update(module.modules())
                yield f"replace_activation(self, {path!r}, lambda original: {code}, {layout})"
    missing = set(find_activation_modules(model)) - installed
    for path, module in model.named_modules():
        if module in missing:
            raise UsageError(f"{path} was not added by convert, so it cannot be saved standalone.")


def _format_activation(module: nn.Module, path: str, original: str | None) -> str:
    """Return an expression for `module`. `original` describes the attribute that it replaced."""
    if isinstance(module, runtime.PerCallSite):
        items = (_format_activation(child, path, original) for child in module)
        return f"nn.ModuleList([{', '.join(items)}])"
    if isinstance(module, runtime.InPlace):
        return f"InPlace({_format_activation(module.activation, path, original)})"
    if isinstance(module, Piecewise) and type(module).forward is Piecewise.forward:
        shape = tuple(module.compute_polynomials()[1].shape)
        base = None if module.base is None else _format_function(module.base, path, original)
        return f"Curve({shape}, {module.channel_dim}, {base})"
    if learnable := find_activation_modules(module):
        raise UsageError(
            f"{path} is a {type(learnable[0]).__name__}; only piecewise activations, such as "
            "AdAct, can be saved standalone."
        )
    return _format_function(module, path, original)


def _format_function(function: Any, path: str, original: str | None) -> str:
    """Return an expression for a module that computes the fixed activation `function`."""
    if isinstance(function, runtime.FunctionModule):
        name = getattr(function.function, "__name__", "")
        for prefix, namespace in (("nn.functional", F), ("torch", torch)):
            if getattr(namespace, name, None) is function.function:
                arguments = f"*{function.args!r}, **{dict(function.kwargs)!r}"
                return f"Function({prefix}.{name}, {arguments})"
    if describe_function(function) == original:
        return "(original if isinstance(original, nn.Module) else Function(original))"
    if name := find_function_name(function):
        return CODE_BY_FUNCTION_NAME.get(name, f"Function(nn.functional.{name})")
    raise UsageError(f"{path} uses the function {function!r}, which cannot be saved standalone.")


class _MethodFormatter:
    """Collects the source code of edited functions, without repeating any."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}  # by the code before the function is renamed

    def format_methods(self, edits: Iterable[rewriting.CallSiteEdit]) -> str:
        """Return an expression for the `methods_by_class` argument of `override_methods`."""
        edits_by_method: dict[rewriting.MethodId, list[rewriting.CallSiteEdit]] = {}
        for edit in edits:
            edits_by_method.setdefault(edit.location.method, []).append(edit)
        entries_by_class: dict[str, list[str]] = {}
        for (defining_class, name), method_edits in edits_by_method.items():
            method = vars(defining_class)[name]
            edited = unwrap_function(rewriting.rewrite_method(method, method_edits, False, runtime))
            code = self._format_binding(edited, f"{_qualify(defining_class)}.{name}")
            entries_by_class.setdefault(_qualify(defining_class), []).append(f"{name!r}: {code}")
        classes = (f"{cls!r}: {{{', '.join(items)}}}" for cls, items in entries_by_class.items())
        return f"{{{', '.join(classes)}}}"

    def _format_binding(self, function: Any, original_name: str) -> str:
        """Add the definition of an edited function, and return an expression that binds it."""
        tree = _strip_definition(getattr(function, rewriting.EDITED_TREE_ATTRIBUTE))
        key = ast.unparse(tree)
        self.definitions.setdefault(key, "")
        tree.name = f"edited_{list(self.definitions).index(key)}"
        self.definitions[key] = f"# Replaces {original_name}.\n{ast.unparse(tree)}"
        values = get_nonlocal_values(function)
        variables = ", ".join(
            f"{name!r}: {self._format_variable(values[name])}"
            for name in function.__code__.co_freevars
        )
        return f"bind_function({tree.name}, {original_name!r}, {{{variables}}})"

    def _format_variable(self, value: Any) -> str:
        if value is runtime:
            return "Runtime"
        if isinstance(value, type):  # the `__class__` of a method that calls `super()`
            return f"pkgutil.resolve_name({_qualify(value)!r})"
        if hasattr(value, rewriting.EDITED_TREE_ATTRIBUTE):  # a helper function
            return self._format_binding(value, _qualify(value))
        return repr(value)


def _strip_definition(tree: ast.FunctionDef) -> ast.FunctionDef:
    """Return a copy that can be defined outside its class and module."""
    tree = copy.deepcopy(tree)
    tree.decorator_list, tree.returns = [], None
    tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.Call) and ast.unparse(node) == "super()":
            node.args = [ast.Name("__class__"), ast.Name(tree.args.args[0].arg)]
    return tree


def _qualify(definition: Any) -> str:
    """Return the name by which `pkgutil.resolve_name` imports a class or a function."""
    return f"{definition.__module__}:{definition.__qualname__}"
