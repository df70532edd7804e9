"""Where two values differ, and how that is shown: by the path to each part, and only that part."""

from __future__ import annotations

import dataclasses
import difflib
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import compress, count, islice, zip_longest
from operator import ne
from typing import Any, NamedTuple

from clickpen.core.errors import Crashed, error_to_parts, format_error
from clickpen.core.sequence import Seq
from clickpen.core.storable import is_model
from clickpen.llm.text import escape_controls

WIDTH = 200  # characters of a value
MAX_LINES = 40  # of a difference between texts
MAX_SHOWN = 8  # differences


class _Absent:
    def __repr__(self) -> str:
        return "(nothing)"


ABSENT = _Absent()


class Difference(NamedTuple):
    where: str
    old: Any
    new: Any


class Comparer:
    """It remembers sequences that were equal, so one that grows costs only what is new."""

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
            for key in before | after:
                one, other = before.get(key, ABSENT), after.get(key, ABSENT)
                yield from self.differences(where + key, one, other)
        elif old != new and (old == old or new == new):  # two NaNs are the same
            yield Difference(where, old, new)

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


def _parts(value: Any) -> dict[str, Any] | None:
    """What a value is made of, by how each part is reached from it."""
    if isinstance(value, BaseException):
        args, fields = error_to_parts(value)
        if isinstance(value, Crashed):  # a runtime adds `recent`, and the arguments repeat the rest
            args, fields = (), fields | {"recent": ()}
        fields = {"args": args, **fields}
    elif dataclasses.is_dataclass(type(value)):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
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


def report(differences: Iterable[Difference], before: str, after: str) -> list[str]:
    """Lines that show the first few, with these words for the two sides."""
    lines: list[str] = []
    width, shown = max(len(before), len(after)) + 1, list(islice(differences, MAX_SHOWN + 1))
    for where, old, new in shown[:MAX_SHOWN]:
        texts = isinstance(old, str) and isinstance(new, str)
        alike = texts and _look(old) == _look(new)
        if texts and not alike and "\n" in old and "\n" in new:
            lines.append(f"{where} (- {before}, + {after})")
            lines += [f"  {line}" for line in changed_lines(old.split("\n"), new.split("\n"))]
        else:
            old, new = _excerpts(*map(ascii if alike else _sketch, (old, new)))
            lines += [where, f"  {before + ':':{width}} {old}", f"  {after + ':':{width}} {new}"]
    lines += ["and more"] * (len(shown) > MAX_SHOWN)
    return [escape_controls(line).replace("\n", "\\n") for line in lines]


def changed_lines(old: list[str], new: list[str]) -> list[str]:
    diff = islice(difflib.unified_diff(old, new, lineterm="", n=1), 3, MAX_LINES + 4)
    lines = ["..." if line.startswith("@@") else f"{line[0]} {line[1:]}" for line in diff]
    return lines if len(lines) <= MAX_LINES else [*lines[:MAX_LINES], "..."]


def _look(text: str) -> list[str]:
    """What is left for a reader, who sees no difference in spacing or in how an accent is made."""
    return unicodedata.normalize("NFKC", text).split()


def _sketch(value: object) -> str:
    return (
        format_error(value).partition("\n")[0] if isinstance(value, BaseException) else repr(value)
    )


def _excerpts(old: str, new: str) -> list[str]:
    """Each of two texts around the place where they part."""
    long = max(len(old), len(new)) > WIDTH
    same = next(compress(count(), map(ne, old, new)), min(len(old), len(new)))
    start = max(0, same - WIDTH // 4) * long
    return [
        "..." * bool(start) + text[start : start + WIDTH] + "..." * (len(text) > start + WIDTH)
        for text in (old, new)
    ]
