"""A task's result as text, less the sequences that it shares with the task's arguments.

A model's task is given the chain and returns it a message longer. Written in full, each turn would
put all of it into the history again. So the shared start of a `Seq` is written as where the
arguments have it, by a path through frozen values alone, which cannot change meanwhile.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, TypeAlias

from clickpen.core.sequence import Seq
from clickpen.core.storable import JSON_TYPES
from clickpen.store.codec import REF, Codec, reading

Path: TypeAlias = tuple[str | int, ...]


class Writer(Codec):
    def __init__(self, codec: Codec, arguments: tuple[Any, ...]) -> None:
        vars(self).update(vars(codec))
        self._encoding = codec._encoding  # type: ignore[method-assign]  # whose cache outlives this
        self._given = list(_sequences(codec, arguments, ()))

    def _write(self, value: Any, where: str) -> Any:
        if type(value) is Seq:
            shared = ((_shared(value, given), path) for path, given in self._given)
            length, path = max(shared, key=lambda each: each[0], default=(0, ()))
            if length:
                return {REF: [path, length, self._write(list(value[length:]), where)]}
        return super()._write(value, where)


def read(codec: Codec, text: str, arguments: tuple[Any, ...]) -> Any:
    def extended(reference: Any) -> Any:
        path, length, more = reference
        given: Any = arguments
        for key in path:
            given = _parts(codec, given)[key]
        return given[:length].extend(codec._read(more, extended))

    with reading():
        return codec._read(json.loads(text), extended)


def _parts(codec: Codec, value: object) -> dict[Any, Any]:
    if type(value) in JSON_TYPES or type(value) in (list, frozenset):
        return {}
    form = codec._encoding(type(value), "an argument")
    parts = form.contents(value) if form.frozen and not form.leaf else {}
    return parts if isinstance(parts, dict) else dict(enumerate(parts))


def _sequences(codec: Codec, value: object, path: Path) -> Iterator[tuple[Path, Seq[Any]]]:
    if type(value) is Seq:
        yield path, value
    else:
        for key, part in _parts(codec, value).items():
            yield from _sequences(codec, part, (*path, key))


def _shared(one: Seq[Any], other: Seq[Any]) -> int:
    one, other = one[: len(other)], other[: len(one)]
    while one is not other:  # they meet at the empty sequence, if not before
        one, other = one[:-1], other[:-1]
    return len(one)
