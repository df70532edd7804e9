"""A faster `__init__` for the frozen dataclasses that every step creates.

A frozen dataclass sets each field through `object.__setattr__`, and calling the slot's own setter
is faster. The code is generated, as in `dataclasses`, so that the fields are real parameters.
Without this, the `react` benchmark runs 6.7% more instructions and `steps` 2.0% more (CPython 3.11,
counted by cachegrind). The classes must stay frozen: most are public, and the store compares a
frozen value by identity when it looks for changes.
"""

import dataclasses
from typing import Any, TypeVar

T = TypeVar("T")


def fast_init(cls: type[T]) -> type[T]:
    """Replace the `__init__` of a frozen, slotted dataclass with one that sets its slots."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    assert all(f.init and not f.kw_only for f in fields)
    assert all(f.default_factory is dataclasses.MISSING for f in fields)
    namespace: dict[str, Any] = {f"set_{f.name}": getattr(cls, f.name).__set__ for f in fields}
    body = [f"set_{f.name}(self, {f.name})" for f in fields]
    if hasattr(cls, "__post_init__"):
        body.append("self.__post_init__()")
    exec(f"def init(self, {', '.join(f.name for f in fields)}): {'; '.join(body)}", namespace)
    for attribute in ("__name__", "__qualname__", "__defaults__", "__annotations__"):
        setattr(namespace["init"], attribute, getattr(cls.__init__, attribute))
    cls.__init__ = namespace["init"]  # type: ignore[method-assign]
    cls.__setstate__ = _set_state  # type: ignore[attr-defined]
    return cls


def _set_state(value: Any, state: list[Any]) -> None:
    """Unpickle a value. A field that is newer than the pickle gets its default."""
    for index, field in enumerate(dataclasses.fields(value)):
        object.__setattr__(value, field.name, state[index] if index < len(state) else field.default)
