"""The names and payloads that Temporal records. Open histories hold them, so none may change.

Each `body` is text, or else a reference to the shelf, which a workflow passes on unread.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

RUN, CHILD, NAME = "clickpen.run", "clickpen.child", "clickpen.name"  # workflows
STEP, TASK, ERRANDS = "clickpen.step", "clickpen.task", "clickpen.errands"  # activities
ASIDE = "~errands"  # ends the task queue of errands, so that they never wait behind tasks
POST, ORDERS = "post", "orders"  # signals

MESSAGES = ("call", "receipted", "signal")  # the kinds of `Post` that `store.inbox` has too
COLD = "cold"  # the problem of a process that does not have the run loaded

Window: TypeAlias = list[Any]  # a task's latest progress: the number of the first, then each


@dataclass
class Post:
    """Something for a run to take.

    Beside a message, its kind is: `finished` or `lost`, of the task `key`; `watch` or `unwatch`,
    by the work `key`; `answer`, by another run to the call `key`; `clash`, of names; `restart`;
    or `cancel`. A message's `key` finds its reply, and with `keep` makes a resend harmless.
    """

    kind: str
    target: str = ""
    body: str = ""
    key: str = ""
    time: float = 0
    keep: bool = False
    sender: str | None = None
    progress: Window | None = None


def posts_in(arguments: Sequence[Any]) -> list[Post]:
    """Those of a signal. One that was typed into Temporal's tools has none."""
    try:
        return [Post(**each) for each in arguments[0]]
    except (TypeError, IndexError):
        return []


@dataclass
class Order:
    """Start or `stop` the task `key`, which is "RUN~ID.ATTEMPT". To stop "RUN~" ends a child."""

    key: str
    stop: bool = False
    name: str = ""
    step: int = 0  # the record that has the task: its last step, and its mark
    mark: str = ""


@dataclass
class Batch:
    """What the step activity is given. Temporal does not record it."""

    run: str
    posts: list[Post]
    mark: str  # of the last record
    records: list[str]  # all since the workflow began, if the process may not have them
    rung: float  # the time that an alarm was set for, if it has rung
    whole: bool  # whether to write a record that needs no earlier one


@dataclass
class Turned:
    """What came of a batch. With a `problem`, nothing did."""

    body: str = ""  # a `Record`
    mark: str = ""  # random, since a record that was never committed may have been loaded too
    took: int = 0
    orders: list[Order] = field(default_factory=list)
    errands: str = ""
    wake: float | None = None
    memo: dict[str, Any] | None = None  # if it has changed
    over: bool = False
    busy: bool = False
    problem: str = ""


@dataclass
class Start:
    """A run's input, and what it carries when it continues as new."""

    turned: Turned
    lease: float
    mail: list[Post] = field(default_factory=list)
    owed: list[str] = field(default_factory=list)  # tasks that children's workflows have


@dataclass
class Shift:
    """The input of a child's workflow."""

    lease: float
    orders: list[Order]
