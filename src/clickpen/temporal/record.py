"""The text that activities write into a history: a batch's record, and a task's result.

Open histories contain the field names of `BatchRecord` and the tables and keys of `RunMetadata`,
so a change to them needs a new FORMAT.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from clickpen.core.sequence import Seq
from clickpen.core.snapshot import SEPARATOR, Frame, Snapshot, Task
from clickpen.core.storable import JSON_TYPES
from clickpen.store import last_errors
from clickpen.store.codec import REF, Codec, as_unreadable, compact_json
from clickpen.store.commits import Summary
from clickpen.store.errors import Unreadable
from clickpen.store.row_reader import Row

Tables: TypeAlias = dict[str, dict[str, Any]]
Path: TypeAlias = tuple[str | int, ...]

FORMAT = 1
MAX_SEEN = 10_000  # message keys that a run remembers
MAX_REPLIES = 200_000  # characters of their replies that a checkpoint keeps
UNANSWERED, ACCEPTED, FORGOTTEN = "", "+", "-"  # These stand in `seen` where there is no reply.


@dataclass
class BatchRecord:
    rows: list[Row] = field(default_factory=list)
    book: Tables = field(default_factory=dict)  # changes to `RunMetadata`. None deletes a key.
    whole: bool = False  # This is a checkpoint, so `book` has all the metadata.
    read: int = 0  # the number of messages consumed
    answers: dict[str, str] = field(default_factory=dict)  # replies that `seen` does not keep
    # Each entry is [step, run, gate id, change] or [step, run, withheld update, via].
    gated: list[list[Any]] = field(default_factory=list)

    def dumps(self) -> str:
        """Return a line of JSON, followed by a line for each row."""
        head = {key: value for key, value in vars(self).items() if value}
        head |= {"format": FORMAT, "rows": [row[:3] for row in self.rows]}
        return "\n".join([compact_json(head), *(row.body for row in self.rows)])

    @classmethod
    def loads(cls, text: str) -> BatchRecord:
        first, *bodies = text.split("\n")
        with as_unreadable():
            head = json.loads(first)
            if (found := head.pop("format")) > FORMAT:
                why = f"it has format {found}, and this reads {FORMAT}: upgrade clickpen"
                raise Unreadable(why)
            rows = [Row._make([*row, body]) for row, body in zip(head["rows"], bodies, strict=True)]
            return cls(**head | {"rows": rows})


class RunMetadata:
    """The tables that the runtime keeps beside a run's snapshots.

    `about`: the run's `machine`, when it `started`, the `count` of its calls, and its `summary`.
        In the first history after a retry, `retried` is the id of the history that failed.
        `last_error` is a `LastError`, while the run's status is to show it.
    `calls`: [key, keep] of each unanswered call, by its number.
    `seen`: the reply to each remembered message, by its key.
    `timers`: when each timer is due.
    `tasks`: for each unreported task, the id of the record that started it.
    `watches`: the run that each monitor waits for.
    `winding`: the runs that wait for their cancelled tasks to end.
    """

    def __init__(self) -> None:
        self._tables: Tables = defaultdict(dict)
        self._changes: Tables = {}

    def __getitem__(self, table: str) -> dict[str, Any]:
        return self._tables[table]

    def put(self, table: str, key: str, value: Any) -> None:
        self._tables[table][key] = self._changes.setdefault(table, {})[key] = value

    def pop(self, table: str, key: str) -> Any:
        if (value := self._tables[table].pop(key, None)) is not None:
            self._changes.setdefault(table, {})[key] = None
        return value

    def remember(self, key: str, reply: str) -> None:
        self.put("seen", key, reply)
        if len(self["seen"]) > MAX_SEEN:
            self.pop("seen", next(iter(self["seen"])))

    def take_changes(self, checkpoint: bool) -> Tables:
        changes, self._changes = self._changes, {}
        if not checkpoint:
            return changes
        seen, size = self["seen"], 0
        for key, reply in reversed(seen.items()):
            if len(reply) > 1 and (size := size + len(reply)) > MAX_REPLIES:
                seen[key] = FORGOTTEN
        return self._tables

    def apply(self, record: BatchRecord) -> None:
        if record.whole:
            self._tables.clear()
        for name, changes in record.book.items():
            for key, value in changes.items():
                if value is None:
                    self._tables[name].pop(key, None)
                else:
                    self._tables[name][key] = value


def memo_of(about: dict[str, Any], name: str | None, step: int, now: float) -> dict[str, Any]:
    """Return the workflow's memo, which Temporal's tools and the list of runs show."""
    summary = Summary(*about["summary"])
    memo = {
        "status": summary.status,
        "state": summary.state,
        "error": summary.error and json.loads(summary.error)[:500],
        "clickpen": [about["machine"], name, about["started"]],
        "step": [step, now, summary.approvals != "[]"],
    }
    if error := about.get(last_errors.KEY):
        memo[last_errors.KEY] = [step, error]
    return memo


def last_error_in(memo: Mapping[str, Any]) -> list[Any] | None:
    """The key stays in a memo, but it holds for one step."""
    step, error = memo.get(last_errors.KEY, (0, None))
    return error if step == memo["step"][0] else None


def find_task(run: Snapshot | None, key: str) -> tuple[Task, Frame] | None:
    """Return the task with this key in `tasks`, if its run still waits for that attempt."""
    id, attempt = map(int, key.rpartition(SEPARATOR)[2].split("."))
    for frame in run.frames if run else ():
        task = frame.work.get(id)
        if isinstance(task, Task) and task.running and task.attempt == attempt:
            return task, frame
    return None


class ResultWriter(Codec):
    """Writes a task's result without the sequences that it shares with the task's arguments.

    A model's task returns its chain with one more message, and the history must not get the whole
    chain on every turn. So the shared prefix of a `Seq` is written as a path into the arguments.
    The path goes only through frozen values, which cannot change before the result is read.
    """

    def __init__(self, codec: Codec, arguments: tuple[Any, ...]) -> None:
        vars(self).update(vars(codec))
        self._encoding = codec._encoding  # type: ignore[method-assign]  # Share the codec's cache.
        self._sequences = list(_find_sequences(codec, arguments, ()))

    def _write(self, value: Any, where: str) -> Any:
        if type(value) is Seq:
            prefixes = ((_shared_length(value, seq), path) for path, seq in self._sequences)
            length, path = max(prefixes, key=lambda prefix: prefix[0], default=(0, ()))
            if length:
                return {REF: [path, length, self._write(list(value[length:]), where)]}
        return super()._write(value, where)


def read_result(codec: Codec, text: str, arguments: tuple[Any, ...]) -> Any:
    def resolve(reference: Any) -> Any:
        path, length, suffix = reference
        value: Any = arguments
        for key in path:
            value = _frozen_parts(codec, value)[key]
        return value[:length].extend(codec._read(suffix, resolve))

    with as_unreadable():
        return codec._read(json.loads(text), resolve)


def _frozen_parts(codec: Codec, value: object) -> dict[Any, Any]:
    if type(value) in JSON_TYPES or type(value) in (list, frozenset):
        return {}
    encoding = codec._encoding(type(value), "an argument")
    parts = encoding.contents(value) if encoding.frozen and not encoding.leaf else {}
    return parts if isinstance(parts, dict) else dict(enumerate(parts))


def _find_sequences(codec: Codec, value: object, path: Path) -> Iterator[tuple[Path, Seq[Any]]]:
    if type(value) is Seq:
        yield path, value
    else:
        for key, part in _frozen_parts(codec, value).items():
            yield from _find_sequences(codec, part, (*path, key))


def _shared_length(left: Seq[Any], right: Seq[Any]) -> int:
    left, right = left[: len(right)], right[: len(left)]
    while left is not right:  # They meet at the empty sequence at the latest.
        left, right = left[:-1], right[:-1]
    return len(left)
