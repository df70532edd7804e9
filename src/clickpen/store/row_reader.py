"""Reading a family's rows, one after another, into the JSON of the whole. `tape` wrote them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from clickpen.core.sequence import Seq
from clickpen.core.updates import Transition
from clickpen.store.codec import REF, Codec, reading
from clickpen.store.errors import Unreadable
from clickpen.store.records import FrameRecord, SnapshotRecord
from clickpen.store.tags import SEQ


class Row(NamedTuple):
    """One stored step. A `whole` one can be read without those before it."""

    number: int
    time: float
    whole: int
    body: str


class RowReader:
    """`tree` has `runs`, by what their ids add to the root's, `mail` and `versions`."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.step = self.size = 0  # `size`: the characters from the last whole row on
        self.document: dict[str, Any] = {}
        self.trace = ""  # the W3C traceparent of the run's first span, if it was traced
        self.defined: dict[int, Any] = {}
        self.values: dict[int, Any] = {}  # those definitions that have been read
        for row in rows:
            self.apply(row)

    @property
    def root(self) -> SnapshotRecord:
        return SnapshotRecord(self.document["runs"][""])

    def frames(self, suffix: str) -> list[FrameRecord]:
        """Return the frames of the run with this id suffix, or none if there is no such run."""
        node = self.document.get("runs", {}).get(suffix)
        return SnapshotRecord(node).frames if node else []

    def apply(self, row: Row) -> dict[str, Any]:
        """Move on by one row, and give that row's JSON."""
        if not row.body:
            raise Unreadable(f"the store is damaged: step {row.number} is missing")
        with reading():
            body: dict[str, Any] = json.loads(row.body)
            if row.whole:
                self.document, self.defined, self.values, self.size = body["all"], {}, {}, 0
                self.trace = body.get("trace", "")
            elif row.number != self.step + 1 or not self.document:
                raise Unreadable(f"the store is damaged: step {row.number - 1} is missing")
            elif "patch" in body:
                self.document = _patched(self.document, body["patch"])
            for number, node in body.get("define", {}).items():
                if int(number) in self.defined:  # an item has changed in place
                    self.values = {}
                self.defined[int(number)] = node
        self.step, self.size = row.number, self.size + len(row.body)
        return body

    def read(self, codec: Codec, node: Any, *, lenient: bool = False) -> Any:
        """The value that a part of the tree, or of the latest row, stands for."""
        values = {} if lenient else self.values

        def refer(number: int) -> Any:
            if number not in values and not isinstance(self.defined[number], list):
                values[number] = codec._read(self.defined[number])
            missing = self._line(number, values.__contains__)
            for each in missing:
                before, item = self.defined[each]
                values[each] = values.get(before, Seq()).append(codec._read(item, refer, lenient))
            return values[number]

        with reading():
            return codec._read(node, refer, lenient)

    def update(self, codec: Codec, parts: Iterable[Any]) -> Any:
        """An update of the latest row. A transition is stored as its fields, any other whole."""
        first, *more = self.read(codec, list(parts), lenient=True)
        if not more:
            return first
        target, machine, path, event = more
        return Transition(first, target, machine, tuple(path), event)

    def expand(self, node: Any, edit: Callable[[str, Any], Any] | None = None) -> Any:
        """A part as the codec would write it. `edit` may change the contents under each tag."""
        if isinstance(node, list):
            return [self.expand(item, edit) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, contents),) = node.items()
        if tag == REF and not isinstance(self.defined[contents], list):
            return self.defined[contents]
        if tag == REF:
            tag, contents = SEQ, [self.defined[each][1] for each in self._line(contents)]
        if isinstance(contents, dict):
            contents = {key: self.expand(item, edit) for key, item in contents.items()}
        else:
            contents = self.expand(contents, edit)
        return {tag: edit(tag, contents) if edit else contents}

    def _line(self, number: int, known: Callable[[int], bool] = lambda _: False) -> list[int]:
        """The nodes of a sequence up to this one, oldest first, less those that are known."""
        line = []
        while number and not known(number):
            line.append(number)
            if (before := self.defined[number][0]) >= number:
                raise Unreadable("the store is damaged: a sequence contains itself")
            number = before
        return line[::-1]


def _patched(node: Any, patch: Any) -> Any:
    if isinstance(patch, list):
        return patch[0]
    if isinstance(node, dict):
        for key, change in patch.items():
            if change == []:
                del node[key]
            else:
                node[key] = _patched(node.get(key), change)
        return node
    pieces, items = patch[REF], []
    if pieces and pieces[0] == [0, len(node)]:  # it grows, so there is no need to copy it
        pieces, items = pieces[1:], node
    for piece in pieces:
        if len(piece) == 1:
            items.append(piece[0])
        elif isinstance(piece[1], int):
            items += node[piece[0] : piece[1]]
        else:
            items.append(_patched(node[piece[0]], piece[1]))
    return items
