"""Finds where two values differ, and formats each difference with the path that leads to it."""

from __future__ import annotations

import dataclasses
import difflib
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from clickpen.core.errors import Crashed, error_to_parts, format_error
from clickpen.core.sequence import Seq
from clickpen.core.typecheck import is_model
from clickpen.llm.messages import DERIVED
from clickpen.llm.text import escape_controls

MAX_WIDTH = 200  # characters shown of one value
MAX_LINES = 40  # lines shown of one text diff
MAX_SHOWN = 8  # differences shown in all


class _Absent:
    def __repr__(self) -> str:
        return "(nothing)"


ABSENT = _Absent()
Parts = dict[str, Any]


class Difference(NamedTuple):
    where: str
    old: Any
    new: Any


class Comparer:
    """Remembers the sequences that were equal, so that only their new items are compared again."""

    def __init__(self) -> None:
        self._equal: dict[tuple[int, int], tuple[Seq[Any], Seq[Any]]] = {}

    def differences(self, where: str, old: Any, new: Any) -> Iterator[Difference]:
        if old is new:
            return
        if type(old) is not type(new):
            yield Difference(where, old, new)
        elif isinstance(old, Seq):
            yield from self._sequences(where, old, new)
        elif (before := _parts(old)) is not None and (after := _parts(new)) is not None:
            yield from self.differences_by_key(before, after, where)
        elif old != new and (old == old or new == new):  # Two NaNs count as equal.
            yield Difference(where, old, new)

    def differences_by_key(self, old: Parts, new: Parts, where: str = "") -> Iterator[Difference]:
        for key in old | new:
            yield from self.differences(where + key, old.get(key, ABSENT), new.get(key, ABSENT))

    def _sequences(self, where: str, old: Seq[Any], new: Seq[Any]) -> Iterator[Difference]:
        start, other = old[: len(new)], new[: len(old)]
        while start and (id(start), id(other)) not in self._equal:
            start, other = start._before, other._before
        same, rest = True, zip_longest(old[len(start) :], new[len(start) :], fillvalue=ABSENT)
        for index, items in enumerate(rest, len(start)):
            for difference in self.differences(f"{where}[{index}]", *items):
                same = False
                yield difference
        while same and len(old) > len(start):
            self._equal[id(old), id(new)] = old, new
            old, new = old._before, new._before


def _parts(value: Any) -> Parts | None:
    """Return a value's parts by their path suffix, such as `.name` or `[0]`, or None for a leaf."""
    if isinstance(value, BaseException):
        args, fields = error_to_parts(value)
        if isinstance(value, Crashed):  # A runtime adds `recent`, and `args` repeats the fields.
            args, fields = (), fields | {"recent": ()}
        fields = {"args": args, **fields}
    elif dataclasses.is_dataclass(type(value)):
        compared = (field for field in dataclasses.fields(value) if field.metadata != DERIVED)
        fields = {field.name: getattr(value, field.name) for field in compared}
    elif is_model(type(value)):
        fields = dict(value) | (value.__pydantic_private__ or {})
    elif isinstance(value, dict):
        return {_key(key): item for key, item in value.items()}
    elif isinstance(value, list | tuple):
        return {f"[{index}]": item for index, item in enumerate(value)}
    else:
        return None
    return {f".{name}": part for name, part in fields.items()}


def _key(key: object) -> str:
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


def format_differences(differences: Iterable[Difference], before: str, after: str) -> list[str]:
    """Return lines for the first few differences. `before` and `after` label the two sides."""
    lines: list[str] = []
    width, shown = max(len(before), len(after)) + 1, list(islice(differences, MAX_SHOWN + 1))
    for where, old, new in shown[:MAX_SHOWN]:
        texts = isinstance(old, str) and isinstance(new, str)
        look_alike = texts and _words(old) == _words(new)
        if texts and not look_alike and "\n" in old and "\n" in new:
            lines.append(f"{where} (- {before}, + {after})")
            lines += [f"  {line}" for line in changed_lines(old.split("\n"), new.split("\n"))]
        else:
            old, new = _excerpts(*map(ascii if look_alike else _format_value, (old, new)))
            lines += [where, f"  {before + ':':{width}} {old}", f"  {after + ':':{width}} {new}"]
    if len(shown) > MAX_SHOWN:
        lines.append("and more")
    return [escape_controls(line).replace("\n", "\\n") for line in lines]


def changed_lines(old: list[str], new: list[str]) -> list[str]:
    diff = islice(difflib.unified_diff(old, new, lineterm="", n=1), 3, MAX_LINES + 4)
    lines = ["..." if line.startswith("@@") else f"{line[0]} {line[1:]}" for line in diff]
    return lines if len(lines) <= MAX_LINES else [*lines[:MAX_LINES], "..."]


def _words(text: str) -> list[str]:
    """Normalize away what a reader cannot see: spacing, and how an accent is composed."""
    return unicodedata.normalize("NFKC", text).split()


def _format_value(value: object) -> str:
    if isinstance(value, BaseException):
        return format_error(value).partition("\n")[0]
    return repr(value)


def _excerpts(old: str, new: str) -> list[str]:
    """Cut two long texts down to the part around their first difference."""
    if max(len(old), len(new)) <= MAX_WIDTH:
        return [old, new]
    common = next((n for n, (a, b) in enumerate(zip_longest(old, new)) if a != b), len(old))
    start = max(0, common - MAX_WIDTH // 4)
    end, lead = start + MAX_WIDTH, "..." if start else ""
    return [lead + text[start:end] + ("..." if len(text) > end else "") for text in (old, new)]
