"""A persistent sequence: appending is O(1) and shares every earlier item.

Each value is a node that points at the sequence one item shorter, so every stage of a growing
history can be kept at no extra cost. Access is cheap from the end and linear from the start.
Nothing here recurses, so length is bounded by memory alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar, overload

T = TypeVar("T")


class Seq(Sequence[T]):
    """An immutable sequence whose `append` returns a longer one."""

    __slots__ = ("_before", "_last", "_length", "_memo", "validated")
    _before: Seq[T]
    _last: T
    _length: int
    _memo: list[object] | None  # a list, so that taking the memo is an atomic pop
    validated: bool  # True once a caller has validated these items, so that it can skip them

    def __new__(cls, items: Iterable[T] = ()) -> Seq[T]:
        return _EMPTY.extend(items)

    def append(self, item: T) -> Seq[T]:
        longer: Seq[T] = object.__new__(Seq)
        longer._before, longer._last, longer._length = self, item, self._length + 1
        longer.validated, longer._memo = False, None
        return longer

    def extend(self, items: Iterable[T]) -> Seq[T]:
        for item in items:
            self = self.append(item)
        return self

    def set_memo(self, memo: object) -> None:
        """Cache a value computed from these items, for a longer sequence to continue from."""
        self._memo = [memo]

    def take_memo(self) -> tuple[object, list[T]]:
        """Remove the latest memo. Return it and the items after it, or `(None, [])`."""
        later = []
        while self._length and not self._memo:
            later.append(self._last)
            self = self._before
        with suppress(IndexError):  # There is no memo, or another thread took it first.
            return (self._memo or []).pop(), later[::-1]
        return None, []

    def __len__(self) -> int:
        return self._length

    def __reversed__(self) -> Iterator[T]:
        while self._length:
            yield self._last
            self = self._before

    def __iter__(self) -> Iterator[T]:
        return reversed(list(reversed(self)))

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Seq[T]: ...
    def __getitem__(self, index: int | slice) -> T | Seq[T]:
        if index == -1 and self._length:
            return self._last
        if not isinstance(index, slice):
            if not -self._length <= index < self._length:
                raise IndexError(f"index {index} is outside a sequence of {self._length}")
            return self._prefix(index % self._length + 1)._last
        start, stop, stride = index.indices(self._length)
        if stride != 1:
            return Seq(list(self)[index])
        prefix = self._prefix(stop)
        if start == 0:
            return prefix
        return Seq(reversed(list(islice(reversed(prefix), max(0, stop - start)))))

    def _prefix(self, length: int) -> Seq[T]:
        while self._length > length:
            self = self._before
        return self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Seq):
            return NotImplemented
        if self._length != other._length:
            return False
        while self is not other:  # They meet at a shared prefix, at worst the empty one.
            if self._last != other._last:
                return False
            self, other = self._before, other._before
        return True

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"Seq({list(self)!r})"

    def __reduce__(self) -> tuple[type[Seq[T]], tuple[list[T]]]:
        return Seq, (list(self),)


_EMPTY: Seq[Any] = object.__new__(Seq)
_EMPTY._length, _EMPTY.validated, _EMPTY._memo = 0, True, None
