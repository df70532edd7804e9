"""Run-time checks of values against annotations, for what mypy cannot see.

Containers are checked item by item. The fields of other objects are not checked.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Collection, Mapping
from functools import cache, lru_cache
from typing import (
    Annotated,
    Any,
    Final,
    ForwardRef,
    Literal,
    Never,
    NoReturn,
    NotRequired,
    Required,
    TypeAlias,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from typing_extensions import is_protocol, is_typeddict

from clickpen.core.events import Poll, Request

Check: TypeAlias = Callable[[object], bool]


def type_hints(owner: Any) -> Mapping[str, Any]:
    """Return the annotations of a class or a method.

    The library's own are evaluated once, since every new machine needs them. A user's are not
    kept, because a notebook may define their names again.
    """
    owner = getattr(owner, "__func__", owner)
    is_global = isinstance(owner, type | types.FunctionType) and "<" not in owner.__qualname__
    if is_global and str(owner.__module__).startswith("clickpen."):
        return _cached_hints(owner)
    return _hints(owner)


def _hints(owner: Any) -> Mapping[str, Any]:
    names = {owner.__name__: owner} if isinstance(owner, type) else None
    return get_type_hints(owner, localns=names)


_cached_hints = lru_cache(maxsize=1024)(_hints)


def alternatives(hint: Any) -> list[Any]:
    """Return the members of a union or tuple of types, with aliases and wrappers removed."""
    if type(hint) is type:
        return [hint]
    origin = get_origin(hint)
    if isinstance(hint, tuple | list):
        return [option for member in hint for option in alternatives(member)]
    if origin in (Union, types.UnionType):
        return alternatives(get_args(hint))
    if origin in (Annotated, Required, NotRequired, Final):
        return alternatives(get_args(hint)[0])
    if type(origin or hint).__name__ == "TypeAliasType":  # `type X = ...`
        return alternatives((origin or hint).__value__)
    if hasattr(hint, "__supertype__"):  # NewType
        return alternatives(hint.__supertype__)
    if isinstance(hint, TypeVar):
        return alternatives(hint.__constraints__ or hint.__bound__ or Any)
    if hint in (Never, NoReturn):
        return []
    return [type(None) if hint is None else hint]


def checker(hint: Any, *, deep: bool = True) -> Check:
    """Return a predicate for values of this type. It checks a container's items if `deep`."""
    options = alternatives(hint)
    if all(type(option) is type and option not in (float, Any) for option in options):
        classes = tuple(options)
        return lambda value: isinstance(value, classes)
    checks = [_single_checker(option, deep) for option in options]
    return checks[0] if len(checks) == 1 else lambda value: any(fits(value) for fits in checks)


def _single_checker(hint: Any, deep: bool) -> Check:
    cls, args = get_origin(hint) or hint, get_args(hint)
    if cls is Literal:
        return lambda value: any(type(value) is type(arg) and value == arg for arg in args)
    if hint is Any or not isinstance(cls, type) or is_protocol(cls):
        return lambda value: True
    if is_typeddict(cls):
        return lambda value: isinstance(value, dict)
    if cls is float:
        return lambda value: isinstance(value, int | float)
    if not (deep and args and issubclass(cls, Collection)):
        return lambda value: isinstance(value, cls)

    @cache
    def inner() -> list[Check]:  # This is lazy, because an alias may contain itself.
        return [checker(arg) for arg in args if arg is not ...]

    def fits(value: Any) -> bool:
        if not isinstance(value, cls):
            return False
        if isinstance(value, Mapping) and len(args) == 2:
            return all(map(inner()[0], value)) and all(map(inner()[1], value.values()))
        if cls is tuple and args[-1] is not ...:
            return len(value) == len(args) and all(map(operator.call, inner(), value))
        return len(inner()) != 1 or all(map(inner()[0], value))

    return fits


@lru_cache(maxsize=1024)
def reply_type(request: type) -> tuple[Any, Check]:
    """Return the `R` of a `Request[R]`, and its predicate."""
    bases = (base for cls in request.__mro__ for base in vars(cls).get("__orig_bases__", ()))
    hint = next((get_args(base)[0] for base in bases if get_origin(base) in (Request, Poll)), Any)
    return hint, checker(hint)


def is_model(cls: type) -> bool:
    """Return True for a pydantic model, without importing pydantic."""
    return hasattr(cls, "model_construct")


def format_type(hint: Any) -> str:
    return " | ".join(map(_format_one, alternatives(hint))) or "nothing"


def _format_one(hint: Any) -> str:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Literal:
        return f"Literal{list(args)}"
    if origin:
        return f"{origin.__name__}[{', '.join(map(_format_argument, args))}]"
    if isinstance(hint, ForwardRef):
        return hint.__forward_arg__
    return "None" if hint is type(None) else getattr(hint, "__name__", repr(hint))


def _format_argument(hint: Any) -> str:
    if type(hint).__name__ == "TypeAliasType":  # An alias may contain itself.
        return str(hint.__name__)
    return "..." if hint is ... else format_type(hint)
