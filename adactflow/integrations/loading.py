"""Load a converted model that its library's `save_pretrained` wrote."""

import contextlib
import copy
import functools
import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from adactflow.conversion import serialization
from adactflow.conversion.curves_file import CurvesFile, read_curves_file
from adactflow.conversion.replacement import is_converted
from adactflow.errors import UsageError
from adactflow.integrations.guard import NO_GUARD, Guard, accept_guard
from adactflow.integrations.heads import adapt_curves_to_model
from adactflow.integrations.pretrained import (
    HINT,
    HINT_KEY,
    extend_library_models,
    get_curves_filename,
    get_pretrained_classes,
)

# The options of `from_pretrained` that select a directory in a repository.
LOCATION_OPTIONS = ("revision", "subfolder")
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token", *LOCATION_OPTIONS)
ADAPTER_OPTIONS = ("adapter_name", "is_trainable", *LOCATION_OPTIONS)
# transformers omits the keys that match the patterns in these attributes from its loading report.
IGNORED_KEYS_PREFIX = "_keys_to_ignore_on_load_"


def from_pretrained(model_class: Any, name: str | Path, **options: Any) -> Any:
    """Load a converted model that `save_pretrained` or a transformers Trainer wrote.

    Args:
        model_class: A class of transformers or diffusers, or one with `PyTorchModelHubMixin`. Its
            task head may differ from that of the saved model.
        name: The directory, or a repository on the Hub. If it holds a PEFT adapter, `model_class`
            loads the adapter's base model.
        **options: Keyword arguments for `model_class.from_pretrained`, or an adapter's
            `adapter_name` and `is_trainable`.

    Returns:
        What `model_class.from_pretrained` returns, with the model converted and its curves loaded.
        For an adapter, the model is a `PeftModel`.

    Example:
        >>> model = adactflow.from_pretrained(transformers.BertModel, "tuned")  # doctest: +SKIP
    """
    curves = _find_curves(name, options)
    if curves is None:
        raise UsageError(
            f"{name} holds no converted model: {get_curves_filename()} is missing, or the weights "
            "were replaced after it was written. Use the class's own from_pretrained."
        )
    if curves.pretrained.get("is_adapter"):
        return _load_adapter(model_class, name, curves, options)
    return _load_model(model_class, name, curves, options)


def _load_model(
    model_class: Any, name: str | Path, curves: CurvesFile, options: dict[str, Any]
) -> Any:
    # The first component of a key is omitted, because it depends on the task head.
    key_patterns = {rf"(^|\.){re.escape(key.split('.', 1)[-1])}$" for key in curves.tensors}
    # The tensors of a replaced xIELU are in the file of curves instead.
    replaced_patterns = {
        rf"(^|\.){re.escape(item['path'].split('.', 1)[-1])}\.\w+$"
        for item in curves.conversion["replacements"]
        if "xielu" in item["replaces"]
    }
    with accept_guard(Guard(*curves.pretrained.get("guard", NO_GUARD))) as accept_weights:

        def prepare_model(model: nn.Module) -> None:
            accept_weights(model)
            for kind, patterns in (("unexpected", key_patterns), ("missing", replaced_patterns)):
                if hasattr(type(model), attribute := IGNORED_KEYS_PREFIX + kind):
                    vars(model)[attribute] = patterns.union(getattr(model, attribute) or ())

        with _intercept_new_models(model_class, prepare_model):
            result = model_class.from_pretrained(str(name), **_remove_hint(name, options))
    model, *loading_info = result if isinstance(result, tuple) else (result,)
    if not is_converted(model):  # a constructor that converts has let the library load the curves
        serialization.apply_curves(model, adapt_curves_to_model(curves, model))
    extend_library_models(model)
    for info in loading_info:  # diffusers reads the ignored patterns only from the class
        keys = info["unexpected_keys"]
        is_curve_key = re.compile("|".join(key_patterns)).search
        info["unexpected_keys"] = type(keys)(key for key in keys if not is_curve_key(key))
    return result


@contextlib.contextmanager
def _intercept_new_models(
    model_class: Any, callback: Callable[[nn.Module], None]
) -> Iterator[None]:
    """Call `callback` once for each instance of `model_class` that this thread constructs.

    The call occurs when the instance gets its first child. For a factory such as `AutoModel`, it
    occurs for the models of all the libraries.
    """
    is_module_class = isinstance(model_class, type) and issubclass(model_class, nn.Module)
    thread_id = threading.get_ident()
    models: set[nn.Module] = set()

    def intercept_model(module: nn.Module, *_: Any) -> None:
        is_model = isinstance(module, model_class if is_module_class else get_pretrained_classes())
        if is_model and module not in models and threading.get_ident() == thread_id:
            models.add(module)
            callback(module)

    with register_module_module_registration_hook(intercept_model):
        yield


def _load_adapter(
    model_class: Any, name: str | Path, curves: CurvesFile, options: dict[str, Any]
) -> Any:
    import peft

    hub_options = _select_options(options, HUB_OPTIONS)
    config = peft.PeftConfig.from_pretrained(str(name), **hub_options)
    base_name = config.base_model_name_or_path
    base_class = getattr(
        model_class, "_target_class", model_class
    )  # as in AutoPeftModelForSeq2SeqLM
    if not base_name or base_class is None:
        raise UsageError(
            f"The adapter in {name} does not identify its base model. Build that model, and pass "
            f"it to adactflow.load_curves and then to PeftModel.from_pretrained."
        )
    base_options = {key: value for key, value in options.items() if key not in ADAPTER_OPTIONS}
    if config.revision:
        base_options["revision"] = config.revision
    if base_curves := _find_curves(base_name, base_options):
        result = _load_model(base_class, base_name, base_curves, base_options)
    else:
        result = base_class.from_pretrained(base_name, **base_options)
    model, *loading_info = result if isinstance(result, tuple) else (result,)
    if not is_converted(model):  # the values of the curves are in the adapter's weights
        serialization.apply_conversion(model, adapt_curves_to_model(curves, model).conversion, name)
        extend_library_models(model)
    adapter_options = _select_options(options, (*HUB_OPTIONS, *ADAPTER_OPTIONS, "offload_folder"))
    model = peft.PeftModel.from_pretrained(model, str(name), **adapter_options)
    return (model, *loading_info) if loading_info else model


def _find_curves(name: str | Path, options: Mapping[str, Any]) -> CurvesFile | None:
    """Return the file of curves in `name`, or None unless it belongs to the weights there."""
    find_file = functools.partial(_find_file, name, options=options)
    path = find_file(get_curves_filename(options.get("variant"))) or find_file(
        get_curves_filename()
    )
    if path is None:
        return None
    curves = read_curves_file(path)
    if not curves.pretrained:  # only the hint shows that the same save wrote the weights
        return curves if _has_hint(name, options) else None
    for filename, size in curves.pretrained["file_sizes"].items():
        weights_path = find_file(filename)
        if weights_path is None or weights_path.stat().st_size != size:
            return None
    return curves


def _find_file(name: str | Path, filename: str, options: Mapping[str, Any]) -> Path | None:
    """Return the local path of `filename` in a directory or a repository, or None if absent."""
    from huggingface_hub import errors, hf_hub_download

    if Path(name).is_dir():
        path = Path(name, options.get("subfolder") or "", filename)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(str(name), filename, **_select_options(options, HUB_OPTIONS)))
    except errors.EntryNotFoundError:
        return None
    except (errors.HFValidationError, errors.HfHubHTTPError) as error:
        raise UsageError(
            f"name={str(name)!r} is not a directory or a readable repository."
        ) from error


def _has_hint(name: str | Path, options: Mapping[str, Any]) -> bool:
    path = _find_file(name, "config.json", options)
    return path is not None and json.loads(path.read_bytes()).get(HINT_KEY) == HINT


def _remove_hint(name: str | Path, options: dict[str, Any]) -> dict[str, Any]:
    """Return `options`, extended so that transformers does not take the hint for a file name."""
    config = options.get("config")
    if config is None:
        return options | {HINT_KEY: None} if _has_hint(name, options) else options
    if getattr(config, HINT_KEY, None) == HINT:
        config = copy.copy(config)
        delattr(config, HINT_KEY)
    return options | {"config": config}


def _select_options(options: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
