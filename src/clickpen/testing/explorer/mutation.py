"""Finds arguments on which the user's pure functions disagree in a way that no sample shows.

This is coverage-guided fuzzing, with no randomness. One value of a call changes at a time, and a
change that takes the code down a new path is changed further. So a conjunction is met one part at
a time. Only a call with new verdicts is returned, so that the search grows by a few calls at most.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from decimal import Decimal
from itertools import combinations, islice, pairwise, product
from types import FrameType, FunctionType
from typing import Any, TypeAlias

from clickpen.testing.explorer.samples import MAX_TEXT, distinct, texts_in

MAX_MUTANTS = 3_000  # for one tool
MAX_ITEMS = 1_000  # No list is made longer than this.

Path: TypeAlias = tuple[str | None, ...]  # the keys that lead to a value, with None for any index


def new_verdicts(
    samples: Sequence[str], named: Sequence[Any], judge: Callable[[str], Hashable | None]
) -> list[str]:
    """Return a call's arguments, as JSON, for each result of `judge` that no sample has.

    `named` is all that the judging code names. `judge` returns None for invalid arguments.
    """
    files = {f.__code__.co_filename for f in named if isinstance(f, FunctionType)}
    mutator = _Mutator([json.loads(text) for text in samples], named)
    parents, tried, paths = list[str](), set[str](), set[Hashable]()
    by_verdicts: dict[Hashable, str] = {}

    def candidates() -> Iterator[str]:
        yield from samples
        done = [0, 0]  # how many parents have had one value changed, and how many two
        while done[1] < len(parents):  # The parents grow in the meantime.
            twice = done[0] == len(parents)
            parent = json.loads(parents[done[twice]])
            done[twice] += 1
            for mutant in mutator.pairs(parent) if twice else mutator.mutants(parent, ()):
                if (text := json.dumps(mutant, separators=(",", ":"))) not in tried:
                    yield text

    for text in islice(candidates(), len(samples) + MAX_MUTANTS):
        tried.add(text)
        verdicts, path = _traced(judge, text, files)
        if verdicts is not None and (verdicts, path) not in paths:
            paths.add((verdicts, path))
            parents.append(text)
            by_verdicts.setdefault(verdicts, text)
    return [text for text in by_verdicts.values() if text not in samples]


def _traced(
    judge: Callable[[str], Hashable], text: str, files: Container[str]
) -> tuple[Hashable, Hashable]:
    """Return a function's result, and the instructions that it ran in these files."""
    ran = set()

    def on_instruction(frame: FrameType, event: str, arg: object) -> Any:
        ran.add((id(frame.f_code), frame.f_lasti))
        return on_instruction

    def on_call(frame: FrameType, event: str, arg: object) -> Any:
        if frame.f_code.co_filename not in files:
            return None
        frame.f_trace, frame.f_trace_opcodes = on_instruction, True
        return on_instruction

    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs this before `settrace`.
    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        return judge(text), frozenset(ran)
    finally:
        sys.settrace(previous)


class _Mutator:
    def __init__(self, samples: list[Any], constants: Sequence[Any]) -> None:
        self._seen: dict[Path, list[Any]] = {}  # the values that the samples have at each place
        for sample in samples:
            self._note(sample, ())
        self._seen = {path: distinct(values) for path, values in self._seen.items()}
        numbers = {
            float(c) for c in constants if type(c) in (int, float, Decimal) and abs(c) < 1e18
        }
        numbers |= {0.0}
        between = [(low + high) / 2 for low, high in pairwise(sorted(numbers))]
        near = [sign * (n + d) for sign in (1, -1) for n in sorted(numbers) for d in (0, 1, -1)]
        self._numbers = distinct(n if n % 1 else math.floor(n) for n in (*near, *between))
        self._sizes = [n for n in self._numbers if type(n) is int and 1 < n < MAX_TEXT]
        words = distinct([*(c for c in constants if type(c) is str), *texts_in(constants)])
        beside = [t for w in words for t in (w.upper(), f"x {w}", f"{w}x", f" {w} ")]
        self._texts = distinct([*words, "", *beside, *("x" * n for n in self._sizes)])

    def _note(self, value: Any, path: Path) -> None:
        self._seen.setdefault(path, []).append(value)
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._note(item, (*path, key if isinstance(key, str) else None))

    def pairs(self, call: dict[str, Any]) -> Iterator[Any]:
        """Change two arguments at once, since a comparison of tuples has no path for one."""
        for keys in combinations(call, 2):
            for values in product(*(self._seen.get((key,), ()) for key in keys)):
                yield call | dict(zip(keys, values, strict=True))

    def mutants(self, value: Any, path: Path) -> Iterator[Any]:
        """Yield each value that differs from this one in one place."""
        yield from self._seen.get(path, ()) if path else ()
        if isinstance(value, dict):
            for key, item in value.items():
                yield {other: kept for other, kept in value.items() if other != key}
                yield from (value | {key: new} for new in self.mutants(item, (*path, key)))
        elif isinstance(value, list) and value:
            yield from (value[-1:] * n for n in self._sizes if n <= MAX_ITEMS)
            for last in self.mutants(value[-1], (*path, None)):
                yield [*value[:-1], last]
        elif isinstance(value, bool):
            yield not value
        elif isinstance(value, int | float):
            yield from self._numbers
        elif isinstance(value, str):
            yield from self._texts
