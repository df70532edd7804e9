"""Applies a run tree's rows in order, to rebuild its JSON. `row_writer` wrote the rows."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from clickpen.core.sequence import Seq
from clickpen.core.updates import Transition
from clickpen.store.codec import REF, Codec, as_unreadable
from clickpen.store.errors import Unreadable
from clickpen.store.records import FrameRecord, SnapshotRecord
from clickpen.store.tags import SEQ


class Row(NamedTuple):
    """One stored step. A checkpoint (`whole`) can be read without the rows before it."""

    number: int
    time: float
    whole: int
    body: str


class RowReader:
    """`document` has `runs` by id suffix, the pending signals as `mail`, and `versions`.

    Loading sets `carried`: the document's other keys, as the next checkpoint must have them.
    """

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.step = self.size = 0  # `size` counts the characters from the last checkpoint on
        self.document: dict[str, Any] = {}
        self.trace = ""  # the W3C traceparent of the run's first span, if it was traced
        self.defined: dict[int, Any] = {}  # the JSON of each shared value, by number
        self.values: dict[int, Any] = {}  # a cache of the shared values, decoded
        self.carried: dict[str, Any] = {}
        for row in rows:
            self.apply(row)

    @property
    def layout(self) -> dict[str, Any]:
        """The layout of the code that last wrote the run. It is empty for a run from 0.1."""
        return self.document.get("layout") or {}

    @property
    def root(self) -> SnapshotRecord:
        return SnapshotRecord(self.document["runs"][""])

    def frames(self, suffix: str) -> list[FrameRecord]:
        """Return the frames of the run with this id suffix, or none if there is no such run."""
        node = self.document.get("runs", {}).get(suffix)
        return SnapshotRecord(node).frames if node else []

    def apply(self, row: Row) -> dict[str, Any]:
        """Advance by one row, and return that row's body."""
        if not row.body:
            raise Unreadable(f"the store is damaged: step {row.number} is missing")
        with as_unreadable():
            body: dict[str, Any] = json.loads(row.body)
            if row.whole:
                self.document, self.defined, self.values, self.size = body["all"], {}, {}, 0
                self.trace = body.get("trace", "")
            elif row.number != self.step + 1 or not self.document:
                raise Unreadable(f"the store is damaged: step {row.number - 1} is missing")
            elif "patch" in body:
                self.document = _apply_patch(self.document, body["patch"])
            for number, node in body.get("define", {}).items():
                if int(number) in self.defined:  # an item has changed in place
                    self.values = {}
                self.defined[int(number)] = node
        self.step, self.size = row.number, self.size + len(row.body)
        return body

    def read(self, codec: Codec, node: Any, *, lenient: bool = False) -> Any:
        """Decode a node of the document or of the latest row."""
        values = {} if lenient else self.values

        def resolve(number: int) -> Any:
            if number not in values and not isinstance(self.defined[number], list):
                values[number] = codec._read(self.defined[number])
            for new in self._node_numbers(number, values.__contains__):
                before, item = self.defined[new]
                values[new] = values.get(before, Seq()).append(codec._read(item, resolve, lenient))
            return values[number]

        with as_unreadable():
            return codec._read(node, resolve, lenient)

    def read_update(self, codec: Codec, parts: Iterable[Any]) -> Any:
        """Decode an update of the latest row. A transition is stored as a list of its fields."""
        first, *rest = self.read(codec, list(parts), lenient=True)
        if not rest:
            return first
        target, machine, path, event = rest
        return Transition(first, target, machine, tuple(path), event)

    def expand(self, node: Any, edit: Callable[[str, Any], Any] | None = None) -> Any:
        """Return a node with its shared values inlined. `edit` may change any tag's contents."""
        if isinstance(node, list):
            return [self.expand(item, edit) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, contents),) = node.items()
        if tag == REF and not isinstance(self.defined[contents], list):
            return self.defined[contents]
        if tag == REF:
            tag, contents = (
                SEQ,
                [self.defined[number][1] for number in self._node_numbers(contents)],
            )
        if isinstance(contents, dict):
            contents = {key: self.expand(item, edit) for key, item in contents.items()}
        else:
            contents = self.expand(contents, edit)
        return {tag: edit(tag, contents) if edit else contents}

    def _node_numbers(
        self, number: int, known: Callable[[int], bool] = lambda _: False
    ) -> list[int]:
        """Return the numbers of a sequence's nodes up to this one, after the last `known` node."""
        numbers = []
        while number and not known(number):
            numbers.append(number)
            if (before := self.defined[number][0]) >= number:
                raise Unreadable("the store is damaged: a sequence contains itself")
            number = before
        return numbers[::-1]


def _apply_patch(node: Any, patch: Any) -> Any:
    if isinstance(patch, list):
        return patch[0]
    if isinstance(node, dict):
        for key, change in patch.items():
            if change == []:
                del node[key]
            else:
                node[key] = _apply_patch(node.get(key), change)
        return node
    pieces, items = patch[REF], []
    if pieces and pieces[0] == [0, len(node)]:  # the list only grows, so it needs no copy
        pieces, items = pieces[1:], node
    for piece in pieces:
        if len(piece) == 1:
            items.append(piece[0])
        elif isinstance(piece[1], int):
            items += node[piece[0] : piece[1]]
        else:
            items.append(_apply_patch(node[piece[0]], piece[1]))
    return items
