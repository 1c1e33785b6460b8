"""Create a class for one module, and substitute it for the module's class.

`fully_shard` and `torch.nn.utils.parametrize` also give a module a subclass of its class. They rely
on their *wrapper class* being the outermost one, so a generated class goes beneath it.
"""

import abc
import sys
from collections.abc import Iterable, Mapping
from types import MethodType
from typing import Any

from torch import nn

# The attribute of a generated class that holds the class from which it is derived.
ORIGINAL_CLASS_ATTRIBUTE = "_original_class"


class _SubclassHookBlocker:
    """As the first base of a new class, this hides the `__init_subclass__` of the other bases."""

    def __init_subclass__(cls) -> None:
        pass


def derive_class(base: type, other_bases: Iterable[type], namespace: Mapping[str, Any]) -> type:
    """Return a subclass with the name, module and docstring of `base`."""
    metadata = {name: getattr(base, name) for name in ("__module__", "__doc__")}
    return _create_class(base, (base, *other_bases), {**metadata, **namespace})


def get_unwrapped_class(module: nn.Module) -> type:
    """Return the generated class of `module` if it has one, or else its original class."""
    classes = type(module).__mro__
    generated_class = next((cls for cls in classes if ORIGINAL_CLASS_ATTRIBUTE in vars(cls)), None)
    unwrapped_class = generated_class or classes[0]
    while not generated_class and _is_created_by_torch(unwrapped_class):
        unwrapped_class = unwrapped_class.__bases__[-1]
    return unwrapped_class


def set_unwrapped_class(module: nn.Module, new_class: type) -> None:
    """Substitute `new_class` for `get_unwrapped_class(module)`, and keep any wrapper classes."""
    old_class = get_unwrapped_class(module)

    def rebuild_class(cls: type) -> type:
        if cls is old_class:
            return new_class
        if old_class not in cls.__mro__:
            return cls
        # Other modules may have the same wrapper class, so it cannot be modified.
        return _create_class(cls, tuple(map(rebuild_class, cls.__bases__)), vars(cls))

    if new_class is not old_class:
        set_class(module, rebuild_class(type(module)))


def set_class(module: nn.Module, new_class: type) -> None:
    """Set the class of `module`, and rebind methods that it stores, as for Accelerate's hooks."""
    old_class = type(module)
    module.__class__ = new_class
    for name, value in vars(module).items():
        is_bound_to_module = isinstance(value, MethodType) and value.__self__ is module
        if is_bound_to_module and getattr(old_class, value.__name__, None) is value.__func__:
            vars(module)[name] = MethodType(getattr(new_class, value.__name__), module)


def _create_class(template: type, bases: tuple[type, ...], namespace: Mapping[str, Any]) -> type:
    """Return a class with the name and metaclass of `template`, without running user code.

    A metaclass or an `__init_subclass__` may add each class to a registry, or require arguments.
    """
    metaclass = type(template)
    create = abc.ABCMeta.__new__ if issubclass(metaclass, abc.ABCMeta) else type.__new__
    namespace = {**namespace, "__qualname__": template.__qualname__}
    new_class = create(metaclass, template.__name__, (_SubclassHookBlocker, *bases), namespace)
    type.__setattr__(new_class, "__bases__", bases)
    return new_class


def _is_created_by_torch(cls: type) -> bool:
    """Return whether PyTorch created `cls` at run time, so that its module does not contain it."""
    is_from_torch = cls.__module__.startswith("torch.")
    return is_from_torch and cls.__qualname__.partition(".")[0] not in vars(
        sys.modules[cls.__module__]
    )
