"""What one batch of steps adds to a workflow's history: its rows, and changes to the run's book."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from clickpen.store.codec import compact_json, reading
from clickpen.store.commits import Summary
from clickpen.store.errors import Unreadable
from clickpen.store.row_reader import Row

Tables: TypeAlias = dict[str, dict[str, Any]]

FORMAT = 1
REMEMBERED = 10_000  # ids of messages
KEPT = 200_000  # characters of their replies, when a run continues as new
WAITS, TAKEN, FORGOTTEN = "", "+", "-"  # in place of a reply


class Book:
    """What a runtime keeps about a run, beside its snapshots.

    `about` has its `machine`, when it `started`, the `count` of its messages, and its `summary`.
    `calls` has the key of each unanswered call, by number. `seen` has replies, by the keys that
    are kept. `timers` has when each is due, `tasks` the mark of each that has not been reported,
    `watches` the run that each monitor waits for, and `winding` the runs that wait for their tasks.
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
        if len(self["seen"]) > REMEMBERED:
            self.pop("seen", next(iter(self["seen"])))

    def changes(self, whole: bool) -> Tables:
        changes, self._changes = self._changes, {}
        if not whole:
            return changes
        seen, size = self["seen"], 0
        for key, reply in reversed(seen.items()):
            if len(reply) > 1 and (size := size + len(reply)) > KEPT:
                seen[key] = FORGOTTEN
        return self._tables

    def apply(self, record: Record) -> None:
        if record.whole:
            self._tables.clear()
        for name, changes in record.book.items():
            table = self._tables[name]
            for key, value in changes.items():
                if value is None:
                    table.pop(key, None)
                else:
                    table[key] = value


def memo_of(about: dict[str, Any], name: str | None, step: int, now: float) -> dict[str, Any]:
    """What Temporal's tools and the list of runs show of a run, from its book's `about`."""
    summary = Summary(*about["summary"])
    return {
        "status": summary.status,
        "state": summary.state,
        "error": summary.error and json.loads(summary.error)[:500],
        "clickpen": [about["machine"], name, about["started"]],
        "step": [step, now, summary.approvals != "[]"],
    }


@dataclass
class Record:
    rows: list[Row] = field(default_factory=list)
    book: Tables = field(default_factory=dict)
    whole: bool = False
    read: int = 0  # messages
    answers: dict[str, str] = field(default_factory=dict)  # those that the book does not keep
    gated: list[list[Any]] = field(default_factory=list)  # step, run, and a gate or a held update

    def text(self) -> str:
        """A line of JSON, and then a line for each row."""
        head = {key: value for key, value in vars(self).items() if value}
        head |= {"format": FORMAT, "rows": [row[:3] for row in self.rows]}
        return "\n".join([compact_json(head), *(row.body for row in self.rows)])

    @classmethod
    def of(cls, text: str) -> Record:
        first, *bodies = text.split("\n")
        with reading():
            head = json.loads(first)
            if (found := head.pop("format")) > FORMAT:
                raise Unreadable(
                    f"it has format {found}, and this reads {FORMAT}: upgrade clickpen"
                )
            rows = [Row._make([*row, body]) for row, body in zip(head["rows"], bodies, strict=True)]
            return cls(**head | {"rows": rows})
