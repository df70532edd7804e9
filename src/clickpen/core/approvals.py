"""Approvals: work that ends when a person decides.

Both classes hold only plain values, so a process without the machine's code can list and decide.
"""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Approval:
    """A request that waits for a person's decision. Its `id` is stable and unique."""

    id: str
    name: str  # the operation to approve, such as a tool's name
    arguments: dict[str, Any]
    why: str  # the reason for asking
    key: str  # the work's key; for a tool, the id of the model's call
    path: tuple[str, ...]
    since: float


@dataclass(frozen=True, slots=True)
class Decision:
    """A person's answer to an approval. `arguments`, if given, replace those that were shown."""

    approved: bool
    _: KW_ONLY
    by: str = ""
    why: str = ""
    arguments: dict[str, Any] | None = None
    id: str = ""  # the approval's id, which the engine fills in

    def __post_init__(self) -> None:
        if (type(self.approved), type(self.by), type(self.why)) != (bool, str, str):
            raise TypeError("a Decision is Decision(True or False, by='who', why='the reason')")
        if self.arguments is not None:
            object.__setattr__(self, "arguments", json_arguments(self.arguments))


def json_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the arguments. Raises `TypeError` unless they are a JSON object."""
    if not isinstance(arguments, Mapping):
        raise TypeError(f"arguments are a dict by name, not {type(arguments).__name__}")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(dict(arguments), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise TypeError(f"arguments must be JSON values: {error}") from None
    return copy
