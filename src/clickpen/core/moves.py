"""The results of a state callback: gen_statem's `next_state`, `keep_state` and the like."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from clickpen.core.actions import as_error
from clickpen.core.events import Failed
from clickpen.core.orders import Action

D = TypeVar("D")
D_co = TypeVar("D_co", covariant=True)

SAME: Any = object()  # keeps the data; None cannot do that, since it is valid data


@dataclass(slots=True)
class Move(Generic[D_co]):
    """The result of `goto`, `keep`, `repeat`, `self.stop` or `fail`."""

    kind: Literal["goto", "keep", "repeat", "end"]
    target: Any  # the state for "goto", and a Done or Failed for "end"
    actions: tuple[Action, ...]
    data: D_co


Next: TypeAlias = Move[D] | None
"""The return type of a state callback. `None` means that the event is unhandled."""


def goto(state: Hashable, *actions: Action, data: D = SAME) -> Move[D]:
    """Go to a state. If that is a state change, the postponed events are retried."""
    return Move("goto", state, actions, data)


def keep(*actions: Action, data: D = SAME) -> Move[D]:
    """Stay in this state."""
    return Move("keep", None, actions, data)


def repeat(*actions: Action, data: D = SAME) -> Move[D]:
    """Stay in this state, and repeat its state enter call."""
    return Move("repeat", None, actions, data)


def fail(error: Exception | str, *actions: Action, data: D = SAME) -> Move[D]:
    """End with an error: a message, a built-in exception, or one that `raises` lists."""
    return Move("end", Failed(as_error(error)), actions, data)
