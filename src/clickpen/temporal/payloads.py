"""The names and payloads that Temporal records.

Open histories contain these strings and field names, so none of them may change. Each `body` is
text or a reference to the blob store, and a workflow passes it on unread.
"""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from clickpen.core.approvals import Decision
from clickpen.core.questions import UserAnswer
from clickpen.core.signals import Decide, Signal
from clickpen.core.snapshot import parent_of
from clickpen.core.step_state import work_id_of
from clickpen.store.inbox import InboxMessage, builtin_codec

RUN_WORKFLOW, CHILD_WORKFLOW, NAME_WORKFLOW = "clickpen.run", "clickpen.child", "clickpen.name"
STEP_ACTIVITY, TASK_ACTIVITY, OUTBOX_ACTIVITY = "clickpen.step", "clickpen.task", "clickpen.errands"
INBOX_SIGNAL, COMMANDS_SIGNAL = "post", "orders"
OUTBOX_QUEUE_SUFFIX = "~errands"  # The outbox has its own queue, so it never waits behind tasks.

STATUS_ATTRIBUTE, STATE_ATTRIBUTE = "ClickpenStatus", "ClickpenState"  # search attributes
MAX_KEYWORD = 200  # characters of a search attribute. Temporal's SQL stores take 255.

MESSAGE_KINDS = ("call", "receipted", "signal")  # `InboxItem` shares these with `InboxMessage`.
NOT_LOADED = "cold"  # A `BatchResult.problem`: the worker needs `Batch.records` to load the run.
DECISION = "\t"  # A decision's key is this, the approval's id, this again, and a random part.

ProgressWindow: TypeAlias = list[Any]  # the index of the first value, then a task's latest values


@dataclass
class InboxItem:
    """One input to a run: a message, or an item of one of these kinds.

    `finished`, `lost`: the report of the task `key`.
    `watch`, `unwatch`: a request to add or remove the monitor `key`.
    `answer`: another run's reply to the call numbered `key`.
    `clash`: a stop for a child whose name is taken.
    `restart`: a fork's first item. `cancel`: the workflow was cancelled.
    """

    kind: str
    target: str = ""
    body: str = ""
    key: str = ""  # A message's reply is found by this key.
    time: float = 0
    keep: bool = False  # The run remembers the key, so a resend is harmless.
    sender: str | None = None
    progress: ProgressWindow | None = None


@dataclass
class TaskCommand:
    """A command to start or stop a task."""

    key: str  # "RUN~ID.ATTEMPT". Stopping "RUN~" ends that child's workflow.
    stop: bool = False
    name: str = ""
    step: int = 0  # the last step of the record that started the task
    mark: str = ""  # that record's id


@dataclass
class Batch:
    """The input of the step activity. Temporal does not record it."""

    run: str
    posts: list[InboxItem]
    mark: str  # the latest record's id
    records: list[str]  # all records of this history, or none if the run should be loaded already
    rung: float  # the time that the workflow's timer was set for if it has fired, else 0
    whole: bool  # True asks for a checkpoint: a record that needs no earlier record.


@dataclass
class BatchResult:
    """The output of the step activity."""

    body: str = ""  # a `BatchRecord` as text
    mark: str = ""  # The record's id is random, so that a cached, uncommitted record never matches.
    took: int = 0  # the number of inbox items consumed
    orders: list[TaskCommand] = field(default_factory=list)
    errands: str = ""  # the outbox, as JSON
    wake: float | None = None  # when the earliest timer is due
    memo: dict[str, Any] | None = None  # the workflow's memo, if it has changed
    over: bool = False  # The run has ended.
    busy: bool = False  # Some task has not been reported yet.
    problem: str = ""  # why the batch was not processed. The other fields are then unset.


@dataclass
class RunInput:
    """The input of a run's workflow, at its start and when it continues as new."""

    turned: BatchResult  # the latest result, whose record is a checkpoint
    lease: float
    mail: list[InboxItem] = field(default_factory=list)  # the unread inbox
    owed: list[str] = field(default_factory=list)  # the tasks that children have yet to report


@dataclass
class ChildInput:
    lease: float
    orders: list[TaskCommand]


def search_attributes(memo: dict[str, Any]) -> dict[str, str]:
    return {STATUS_ATTRIBUTE: memo["status"], STATE_ATTRIBUTE: memo["state"][:MAX_KEYWORD]}


def parse_items(arguments: Sequence[Any]) -> list[InboxItem]:
    """Parse a signal's arguments. Ignore malformed ones, which Temporal's own tools can send."""
    try:
        return [InboxItem(**fields) for fields in arguments[0]]
    except (TypeError, IndexError):
        return []


def message_key(target: str, id: str | None) -> str:
    if id is None:
        return os.urandom(10).hex()
    return hashlib.sha256(f"{target}\n{id}".encode()).hexdigest()[:20]


def message_item(message: InboxMessage) -> InboxItem:
    time, target, kind, id, sender, body = message
    key = message_key(target, id)
    return InboxItem(kind, target, body or "", key, time, id is not None, sender)


def signal_item(target: str, signal: Signal) -> InboxItem:
    return InboxItem("signal", target, builtin_codec().dumps(signal))


def decision_item(approval: str, decision: Decision | UserAnswer, now: float) -> InboxItem:
    body = builtin_codec().dumps(Decide(work_id_of(approval), decision))
    key = DECISION.join(["", approval, message_key(approval, None)])
    return InboxItem("receipted", parent_of(approval), body, key, now)
