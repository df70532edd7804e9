"""Frozen dataclasses that are quick to make and to copy, since a step does little else."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

T = TypeVar("T")


def quick(cls: type[T]) -> type[T]:
    """Have a frozen, slotted dataclass fill its slots directly, which takes half the time."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    assert all(each.init and not each.kw_only for each in fields)
    assert all(each.default_factory is dataclasses.MISSING for each in fields)
    names: dict[str, Any] = {f"set_{f.name}": getattr(cls, f.name).__set__ for f in fields}
    lines = [f"set_{each.name}(self, {each.name})" for each in fields]
    lines += ["self.__post_init__()"] * hasattr(cls, "__post_init__")
    exec(f"def init(self, {', '.join(f.name for f in fields)}): {'; '.join(lines)}", names)
    for kept in ("__name__", "__qualname__", "__defaults__", "__annotations__"):
        setattr(names["init"], kept, getattr(cls.__init__, kept))
    cls.__init__ = names["init"]  # type: ignore[method-assign]
    return cls
