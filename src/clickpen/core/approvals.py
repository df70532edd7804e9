"""Waiting for a person: work that ends when a decision comes from outside.

Both classes hold plain values only, so a process without the machine's code can list and decide.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Approval:
    """Something that waits for a person. Its `id` is stable, and no other approval has it."""

    id: str
    name: str  # of what would be done, such as a tool
    arguments: dict[str, Any]
    why: str  # why a person is asked
    key: str  # of the work; for a tool, the id of the model's call
    path: tuple[str, ...]
    since: float


@dataclass(frozen=True, slots=True)
class Decision:
    """What a person said. `arguments`, if given, take the place of those that were shown."""

    approved: bool
    _: KW_ONLY
    by: str = ""
    why: str = ""
    arguments: dict[str, Any] | None = None
    id: str = ""  # of the approval; filled in when the decision is taken

    def __post_init__(self) -> None:
        if (type(self.approved), type(self.by), type(self.why)) != (bool, str, str):
            raise TypeError("a Decision is Decision(True or False, by='who', why='the reason')")
        if self.arguments is not None:
            object.__setattr__(self, "arguments", plain_arguments(self.arguments))


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, if this is a JSON object."""
    if not isinstance(arguments, Mapping):
        raise TypeError(f"arguments are a dict by name, not {type(arguments).__name__}")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(dict(arguments), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise TypeError(f"arguments must be JSON values: {error}") from None
    return copy


def chosen(waiting: list[Approval], which: str | None) -> Approval:
    """The approval that has this id or key. With neither, the only one."""
    found = [each for each in waiting if which in (None, each.id, each.key)]
    if len(found) == 1:
        return found[0]
    if not waiting:
        raise LookupError("nothing waits for approval")
    listed = ", ".join(f"{each.id} ({each.name})" for each in waiting)
    problem = "say which you mean" if found else f"{which!r} is not waiting"
    raise LookupError(f"{problem}. These wait for approval: {listed}")
