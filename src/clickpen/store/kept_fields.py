"""Keeps the values of fields that newer code added, while older code carries a run on.

A field that still has its default needs no keeping: the codec drops it. Any other value is moved
into the checkpoint's `kept`, under its place in a flow's data, and is put back by code that has the
field. An item of a list has no lasting place, so there the run waits for the newer code.
"""

from typing import Any

from clickpen.store.codec import Codec, compact_json
from clickpen.store.records import Json
from clickpen.store.row_reader import RowReader


def exchange_fields(
    codec: Codec, reader: RowReader, node: Json, place: tuple[str, ...], kept: dict[str, Any]
) -> Json:
    """Return a copy of a stored value with the fields that this code has, and update `kept`."""
    if not isinstance(node, dict):
        return node
    ((tag, contents),) = node.items()
    if not isinstance(contents, dict):
        return node
    key = compact_json([*place, tag])
    added = codec.optional.foreign_in(tag, contents)
    fields = {name: item for name, item in contents.items() if name not in added}
    aside = kept.pop(key, {}) | {
        name: reader.expand(contents[name]) for name in added if added[name] != [contents[name]]
    }
    for name in aside.keys() & codec.optional.field_names(tag):
        fields.setdefault(name, aside.pop(name))
    if aside:
        kept[key] = aside
    items = fields.items()
    return {tag: {n: exchange_fields(codec, reader, item, (*place, n), kept) for n, item in items}}
