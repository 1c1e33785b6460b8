"""The modules, hooks and generated classes that a converted model consists of.

Pickles and generated code refer to the names in this module, and pickles also to the attributes of
its modules, so those names are stable. New pickles refer to no other module of `conversion`.

Rewritten methods go into a subclass of the same name, which becomes the class of one instance.
Instance attributes would not work: torch.fx reads `type(model).forward`, and DataParallel's
replicas would call methods bound to the original.
"""

import ast
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sized
from typing import Any

from torch import Tensor, fx, nn

from adactflow.conversion import classes
from adactflow.conversion.analysis.source import (
    FunctionSource,
    add_excerpts,
    find_source,
    unwrap_function,
)
from adactflow.conversion.rewriting import CallSiteEdit, CodeLocation, MethodId, rewrite_method
from adactflow.errors import UsageError
from adactflow.migrations import state_dicts
from adactflow.modules import trace_as_leaf

# Holds (channels, channel_dim, original function) for `call_with_fallback`.
FALLBACK_ATTRIBUTE = "_fallback"


class PerCallSite(nn.ModuleList):
    """Replaces a reused activation, with one activation for each call site.

    A call site calls its activation directly, unless this module has hooks to run.
    """

    def forward(self, *args: Any, call_site_index: int | None = None, **kwargs: Any) -> Tensor:
        if call_site_index is None:
            raise UsageError(
                f"This activation was converted to {len(self)} activations, one for each call "
                "site; call one of them, as in model.relu[0](x)."
            )
        return self[call_site_index](*args, **kwargs)


class FunctionModule(nn.Module):
    """Calls `function` with the arguments of each call, followed by `args` and `kwargs`."""

    # Defaults for pickles that lack these attributes.
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}

    def __init__(self, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.function = function
        self.args = args
        self.kwargs = kwargs

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        return self.function(*args, *self.args, **kwargs, **self.kwargs)

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", "")


class ChannelsFirst(nn.Module):
    """Moves `channel_dim` to axis 1 for an activation that has no `channel_dim` argument."""

    def __init__(self, activation: nn.Module, channel_dim: int) -> None:
        super().__init__()
        self.activation = activation
        self.channel_dim = channel_dim

    def forward(self, x: Tensor) -> Tensor:
        if (node := trace_as_leaf(self, x)) is not None:
            return node
        if x.ndim == 1:
            return self.activation(x[None])[0]
        return self.activation(x.movedim(self.channel_dim, 1)).movedim(1, self.channel_dim)


class InPlace(nn.Module):
    """Writes the output of `activation` into its input, for code that reads it from there."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return x.copy_(self.activation(x.clone()))


class SyncBatchNormWithChildren(nn.SyncBatchNorm):
    """A SyncBatchNorm that then calls its children, as the layer that it replaced did."""

    def forward(self, input: Tensor) -> Tensor:
        x = super().forward(input)
        for child in self.children():
            x = child(x)
        return x


def restore_norm_children(norm_path: str, owner: nn.Module, _: Any) -> None:
    """Make a norm call its children, which `convert_sync_batchnorm` keeps but does not call.

    This is a forward pre-hook of `owner`.
    """
    norm = owner.get_submodule(norm_path)
    if type(norm) is nn.SyncBatchNorm:
        norm.__class__ = SyncBatchNormWithChildren


def upgrade_state_dict(
    paths: list[str], model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Let an older state dict omit the activations at `paths`, as a `load_state_dict` pre-hook."""
    state_dicts.add_missing_activations(state_dict, model, prefix, paths)


def call_on_copy(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return activation(x.clone())


def pass_input_by_position(
    _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Accept the original's name for the input, as in `act(input=x)`, as a forward pre-hook."""
    return (*args, *kwargs.values()), {}


def call_registered_hook(hooks: Mapping[int, Callable[..., Any]], key: int, *args: Any) -> Any:
    """Call a hook of another module, unless it has been removed from `hooks`."""
    return hooks[key](*args) if key in hooks else None


def select_activation(attribute: Any, index: int) -> Any:
    """Return a callable for `attribute[index]`, or `attribute` if the user has replaced it."""
    if not isinstance(attribute, PerCallSite):
        return attribute
    state = attribute.__dict__  # `Module.__getattr__` makes even ordinary attributes slow
    if (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    ):
        return functools.partial(attribute, call_site_index=index)
    return state["_modules"][str(index)]


def add_fallback(activation: Any) -> Callable[[Tensor], Tensor]:
    """Wrap `activation` for a call site that was not traced, and so may have another width."""
    if hasattr(activation, FALLBACK_ATTRIBUTE):
        return functools.partial(call_with_fallback, activation)
    return activation


def call_with_fallback(activation: Any, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Apply `activation` if the input has its channel count, and else the original function."""
    (x,) = *args, *kwargs.values()
    if isinstance(x, fx.Proxy):
        return x.tracer.create_proxy("call_function", call_with_fallback, (activation, x), {})
    channels, channel_dim, original = getattr(activation, FALLBACK_ATTRIBUTE)
    has_same_width = x.ndim > max(channel_dim, 0) and x.shape[channel_dim] == channels
    return activation(x) if has_same_width else original(x)


def follow_arguments(
    activation: Callable[[Tensor], Tensor],
    original: Callable[..., Tensor],
    values: tuple[Any, ...],
    initial_values: tuple[Any, ...],
) -> Callable[[Tensor], Tensor]:
    """Return `activation`, plus the change of the original function since conversion.

    `activation` replaced `original(x, *initial_values)`, as in `F.leaky_relu(x, self.slope)`, and
    the arguments now have `values`.
    """

    def add_difference(x: Tensor) -> Tensor:
        difference = original(x.clone(), *values) - original(x.clone(), *initial_values)
        y = activation(x)
        return x.add_(difference) if y is x else y + difference

    return add_difference


def enumerate_layers(
    iterable: Iterable[Any], container: Sized = (), expected_length: int = 0
) -> Iterable[tuple[int, Any]]:
    """Enumerate `iterable`, after checking the length of the `container` that it iterates over."""
    if len(container) != expected_length:
        raise UsageError(
            f"This container had {expected_length} layers when the model was converted, and now "
            f"has {len(container)}. Add or remove layers before converting."
        )
    return enumerate(iterable)


def enumerate_indices(indices: range) -> Iterable[tuple[int, int]]:
    """Enumerate a loop over layer indices, in which each index identifies its iteration."""
    return zip(indices, indices, strict=True)


def can_rewrite(module: nn.Module) -> bool:
    """Return False for a class such as fx.GraphModule, whose own pickling would lose the edits."""
    bases = [cls for cls in get_original_class(module).__mro__ if cls is not object]
    return not any("__reduce__" in vars(cls) or "__reduce_ex__" in vars(cls) for cls in bases)


def get_original_class(module: nn.Module) -> type:
    """Return the class of `module` without conversion, fusion, sharding or parametrizations."""
    cls = classes.get_unwrapped_class(module)
    return vars(cls).get(classes.ORIGINAL_CLASS_ATTRIBUTE, cls)


def get_edited_locations(module: nn.Module) -> set[CodeLocation]:
    return {edit.location for edit in get_edits(module)}


def add_edits(module: nn.Module, edits: Iterable[CallSiteEdit]) -> None:
    """Change the class of `module` to one that has `edits`, as well as any earlier edits."""
    fused_methods = vars(classes.get_unwrapped_class(module)).get("_fused_methods", ())
    _set_subclass(module, (*get_edits(module), *edits), fused_methods)


def set_fused_methods(module: nn.Module, methods: tuple[MethodId, ...]) -> None:
    """Change the class of `module` to one with the same edits, in which `methods` are fused."""
    _set_subclass(module, get_edits(module), methods)


def create_instance(
    original_class: type,
    stored_edits: Iterable[tuple[Any, ...]],
    stored_fused_methods: Iterable[tuple[type, str]],
    source_excerpts: Collection[str] = (),
) -> Any:
    """Regenerate the class of a pickled module, and return an uninitialized instance."""
    add_excerpts(source_excerpts)
    edits = tuple(map(CallSiteEdit.from_tuple, stored_edits))
    fused_methods = tuple(MethodId(*method) for method in stored_fused_methods)
    return object.__new__(_create_subclass(original_class, edits, fused_methods))


def get_edits(module: nn.Module) -> tuple[CallSiteEdit, ...]:
    return vars(classes.get_unwrapped_class(module)).get("_edits", ())


def _set_subclass(
    module: nn.Module, edits: tuple[CallSiteEdit, ...], fused_methods: tuple[MethodId, ...]
) -> None:
    subclass = _create_subclass(get_original_class(module), edits, fused_methods)
    classes.set_unwrapped_class(module, subclass)


@functools.lru_cache(maxsize=512)
def _create_subclass(
    original_class: Any, edits: tuple[CallSiteEdit, ...], fused_methods: tuple[MethodId, ...]
) -> type:
    # Fusion does not change results, so a method without source can stay unfused.
    fused_methods = tuple(filter(_can_fuse, fused_methods))
    if not (edits or fused_methods):
        return original_class
    methods_by_class: dict[type, dict[str, Any]] = {}
    methods = dict.fromkeys((*(edit.location.method for edit in edits), *fused_methods))
    for method in methods:
        defining_class, name = method
        methods_by_class.setdefault(defining_class, {})[name] = rewrite_method(
            vars(defining_class)[name],
            edits=[edit for edit in edits if edit.location.method == method],
            is_fused=method in fused_methods,
            runtime=sys.modules[__name__],
        )
    helpers = dict.fromkeys(edit.location.helper for edit in edits if edit.location.helper)
    sources = *map(_find_method_source, methods), *map(find_source, helpers)
    excerpts = [source.create_excerpt() for source in sources if source]

    @functools.wraps(original_class.__init__)
    def initialize_original(self: Any, *args: Any, **kwargs: Any) -> None:
        self.__class__ = original_class  # `type(model)(...)` builds a new, unconverted model
        original_class.__init__(self, *args, **kwargs)

    def reduce_instance(self: Any, protocol: int) -> tuple[Any, ...]:
        stored_edits = [edit.to_tuple() for edit in edits]
        stored_methods = [tuple(method) for method in fused_methods]
        arguments = original_class, stored_edits, stored_methods, excerpts
        state = object.__reduce_ex__(self, 2)[2:]  # all but the constructor and its arguments
        return create_instance, arguments, *state

    # The rewritten methods of a base class precede it in the MRO, where `super()` finds them.
    rewritten_bases = [
        classes.derive_class(base, (), methods_by_class[base])
        for base in original_class.__mro__[1:]
        if base in methods_by_class
    ]
    namespace = methods_by_class.get(original_class, {}) | {
        "__init__": initialize_original,
        "__reduce_ex__": reduce_instance,
        classes.ORIGINAL_CLASS_ATTRIBUTE: original_class,
        "_edits": edits,
        "_fused_methods": fused_methods,
    }
    return classes.derive_class(original_class, rewritten_bases, namespace)


def _find_method_source(method: MethodId) -> FunctionSource | None:
    function = unwrap_function(vars(method.defining_class).get(method.name))
    return find_source(function) if function else None


def _can_fuse(method: MethodId) -> bool:
    """Return whether `method` is a `def`, rather than a lambda, whose source is available."""
    source = _find_method_source(method)
    return source is not None and isinstance(source.tree, ast.FunctionDef)
