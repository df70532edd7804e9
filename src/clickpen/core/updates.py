"""The updates that a run's subscribers get. `path` has the flows' keys, down to the sender."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from clickpen.core.approvals import Approval, Decision
from clickpen.core.events import Done, Event, describe, state_name
from clickpen.core.fast_init import fast_init
from clickpen.core.questions import Question, UserAnswer


@dataclass(slots=True)
class Transition:
    """A state callback returned. `source` is None for `init`, and is `target` if unchanged."""

    source: Any
    target: Any
    machine: str
    path: tuple[str, ...]
    _event: Event | str | None = field(repr=False, compare=False)  # only a name, if loaded

    @property
    def event(self) -> str:
        """The event's name without its content, which a guardrail may not have passed yet."""
        return self._event if isinstance(self._event, str) else describe(self._event)

    def __str__(self) -> str:
        source = "" if self._event is None else f".{state_name(self.source)}"
        stayed = self._event is not None and self.source == self.target
        target = "" if stayed else f" -> {state_name(self.target)}"
        return f"{self.machine}{source}: {self.event}{target}"


@fast_init
@dataclass(frozen=True, slots=True)
class Emitted:
    """A transition had the action `emit(value)`."""

    value: Any
    path: tuple[str, ...] = ()


@fast_init
@dataclass(frozen=True, slots=True)
class Progress:
    """A task called `self.progress(value)`. A new `attempt` starts its output over."""

    value: Any
    key: str
    attempt: int
    path: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class _TaskUpdate:
    value: Any
    key: str
    attempt: int
    path: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Reasoning(_TaskUpdate):
    """`value` is the next piece of a model's reasoning, which is no part of its answer."""


@dataclass(frozen=True, slots=True)
class PartialOutput(_TaskUpdate):
    """`value` is a typed answer so far, as unvalidated JSON data. It replaces the one before."""


@dataclass(frozen=True, slots=True)
class ToolProgress(_TaskUpdate):
    """A tool called `report_progress(value)`."""

    @property
    def call_id(self) -> str:
        """The id of the model's call that the tool is running."""
        return self.key


TaskUpdate: TypeAlias = Progress | Reasoning | PartialOutput | ToolProgress


@dataclass(slots=True)
class Tagged:
    """A task's progress that is published as an update of the class `kind`."""

    kind: type[TaskUpdate]
    value: Any


def task_update(value: Any, key: str, attempt: int, path: tuple[str, ...]) -> TaskUpdate:
    """Return the update for a value that a task gave to `self.progress`."""
    if type(value) is Tagged:
        return value.kind(value.value, key, attempt, path)
    return Progress(value, key, attempt, path)


@dataclass(frozen=True, slots=True)
class Retrying:
    """An attempt failed, so its progress is void. The next one starts after `wait` seconds."""

    error: Exception
    key: str
    attempt: int
    wait: float
    path: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Gap:
    """This subscriber fell behind, and this many updates were dropped here."""

    missed: int


Update: TypeAlias = (
    Transition
    | Emitted
    | TaskUpdate
    | Retrying
    | Approval
    | Decision
    | Question
    | UserAnswer
    | Gap
    | Done
)
