"""Whatever happens to a run tree's data, its rows read back as that data."""

from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from clickpen import Cast, keep
from clickpen.core.engine import initial_snapshot
from clickpen.core.run_tree import RunTree
from clickpen.core.sequence import Seq
from clickpen.core.signals import Begin
from clickpen.store import Codec
from clickpen.store.load import load_tree
from clickpen.store.row_reader import RowReader
from clickpen.store.row_writer import RowWriter
from tests.machines import Probe

pytestmark = pytest.mark.in_memory


@dataclass(frozen=True)
class Sealed:
    inside: Any = None


@dataclass
class Box:
    inside: Any = None
    more: list[Any] = field(default_factory=list)


class Form(BaseModel):
    inside: Any = None


class Holder(Probe):
    events = Sealed | Box | Form


leaves = st.sampled_from([None, 0, 0.0, -0.0, 1, True, 1.0, "", "a", "b" * 200, b"c" * 200, 1e999])
keys = st.sampled_from(["a", "b", "$", "dict", 1])
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.lists(inner, max_size=4).map(Seq),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(keys, inner, max_size=3).map(OrderedDict),
        st.dictionaries(keys, inner, max_size=3).map(lambda items: defaultdict(list, items)),
        st.lists(keys, max_size=4).map(Counter),
        st.lists(inner, max_size=4).map(deque),
        st.sets(st.integers(0, 3)),
        *(st.builds(cls, inside=inner) for cls in (Sealed, Box, Form)),
    ),
    max_leaves=8,
)


def changed(value, draw):
    """Change one part at any depth, either in place or in a copy."""
    way = draw(st.integers(0, 6))
    at = draw(st.integers(0, len(value) - 1)) if hasattr(value, "__len__") and value else None
    match value:
        case list() | tuple() | Seq() if way < 6:
            items = value if type(value) is list and draw(st.booleans()) else list(value)
            if at is None or way == 0:
                return value.append(draw(values)) if type(value) is Seq else grown(value, draw)
            if way == 1:
                del items[at]
            elif way == 2:
                items.reverse()
            elif way == 3:
                items.insert(0, items[at])
            elif (item := changed(items[at], draw)) is items[at]:
                return value
            else:
                items[at] = item
            return items if type(value) is list else type(value)(items)
        case dict() if way < 6:
            entries = value if draw(st.booleans()) else dict(value)
            key = draw(keys) if at is None or way == 0 else list(entries)[at]
            old = entries.pop(key, None) if way < 3 else entries.get(key)
            if way != 1:
                entries[key] = changed(old, draw)
            return entries
        case deque() if way < 6:
            value.appendleft(draw(values))
            value.rotate(way)
            return value
        case set() if way < 6:
            value ^= {way}
            return value
        case Box() | Form() if way < 6:
            value.inside = changed(value.inside, draw)
            return value
        case Sealed(inside) if way < 6:
            return value if (new := changed(inside, draw)) is inside else replace(value, inside=new)
    return draw(values)


def grown(value, draw):
    value += type(value)([draw(values)])
    return value


def begin(machine, data):
    tree = RunTree(machine, initial_snapshot(machine, "run", None))
    tree.advance(envelope := ("run", Begin(data)), 0)
    writer = RowWriter(tree)
    return tree, writer, [writer.row(envelope, 0)]


def step(tree, writer):
    tree.advance(envelope := ("run", Cast("go")), 0)
    return writer.row(envelope, 0)


@settings(max_examples=300)
@given(values, st.data())
def test_rows_read_back_as_the_data_after_any_changes_and_reloads(first, data):
    machine = Holder(lambda m, s, e, box: keep(data=[changed(box[0], data.draw)]))
    codec = Codec(machine)
    tree, writer, rows = begin(machine, [first])
    for _ in range(8):
        rows += filter(None, [step(tree, writer)])
        assert tree.root.outcome is None
        loaded = load_tree(machine, "run", reader := RowReader(rows))
        assert codec.dumps(loaded.root) == codec.dumps(tree.root)
        if data.draw(st.integers(0, 3)) == 0:
            tree, writer = loaded, RowWriter(loaded, reader)


@pytest.mark.parametrize(
    ("empty", "add"),
    [
        (Seq(), Seq.append),
        ((), lambda items, text: (*items, text)),
        ([], lambda items, text: [*items, text]),
        ({}, lambda items, text: items | {text[-9:]: Sealed(text)}),
    ],
)
def test_a_step_writes_what_it_added_however_much_is_there(empty, add):
    machine = Holder(lambda m, s, e, items: keep(data=add(items, f"{len(items):01000}")))
    tree, writer, rows = begin(machine, empty)
    rows += [step(tree, writer) for _ in range(200)]
    reader = RowReader(rows)
    tree = load_tree(machine, "run", reader)
    rows.append(step(tree, RowWriter(tree, reader)))
    assert max(len(row.body) for row in rows) < 1400


def test_loading_reads_no_more_than_a_few_times_the_size_of_the_data():
    machine = Holder(lambda m, s, e, page: keep(data=f"{int(page) + 1:01000}"))
    tree, writer, rows = begin(machine, "0")
    rows += [step(tree, writer) for _ in range(2000)]
    since = max(at for at, row in enumerate(rows) if row.whole)
    assert len(rows[since:]) < 100
    assert int(load_tree(machine, "run", RowReader(rows[since:])).root.data) == 2000
