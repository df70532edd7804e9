"""What a step changed in a flow's data, down to the field."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult, Usage, User
from clickpen.store.records import CHAIN, LISTS, is_a, spoken

_WHOLE = (Usage, Reply, ToolCall, ToolResult, User, Assistant)  # read best so


class Change(NamedTuple):
    """With no `before` something was added, and with no `after` it was removed."""

    path: str
    before: str | None
    after: str | None


def changes(old: Any, new: Any, path: str = "") -> Iterator[Change]:
    if _same(old, new):
        return
    (tag, before), (new_tag, after) = _opened(old), _opened(new)
    if tag != new_tag or tag is None or is_a(new, *_WHOLE):
        yield Change(path, spoken(old), spoken(new))
    elif tag == CHAIN:  # its usage only repeats that of the replies
        yield from changes(before["messages"], after["messages"], path)
        for name in ("system", "opening"):
            yield from changes(before[name], after[name], f"{path}.{name}")
    elif isinstance(before, dict):
        for name in before | after:
            place = f"{path}[{name}]" if tag == "dict" else f"{path}.{name}".lstrip(".")
            if name in before and name in after:
                yield from changes(before[name], after[name], place)
            elif name in before:
                yield Change(place, spoken(before[name]), None)
            else:
                yield Change(place, None, spoken(after[name]))
    else:
        yield from _items(before, after, path)


def _opened(node: Any) -> tuple[str | None, Any]:
    """A value's class and its parts. The class is None if it has no parts."""
    if isinstance(node, list):
        return "list", node
    if not isinstance(node, dict):
        return None, None
    ((tag, contents),) = node.items()
    if tag == "dict":
        pairs = contents.items() if isinstance(contents, dict) else contents
        return tag, {spoken(key): item for key, item in pairs}
    return (tag, contents) if tag in LISTS or isinstance(contents, dict) else (None, None)


def _items(old: list[Any], new: list[Any], path: str) -> Iterator[Change]:
    """Leaves out what the two begin and end with."""
    start, end, most = 0, 0, min(len(old), len(new))
    while start < most and _same(old[start], new[start]):
        start += 1
    while start + end < most and _same(old[-1 - end], new[-1 - end]):
        end += 1
    gone, come = old[start : len(old) - end], new[start : len(new) - end]
    if len(gone) == len(come):
        for index, pair in enumerate(zip(gone, come, strict=True), start):
            yield from changes(*pair, f"{path}[{index}]")
        return
    for index, item in enumerate(gone, start):
        yield Change(f"{path}[{index}]", spoken(item), None)
    for index, item in enumerate(come, start):
        yield Change(f"{path}[{index}]", None, spoken(item))


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and one == other)
