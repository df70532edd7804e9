"""Older code meets a field that newer code added, inside a list, a message or a context."""

import asyncio
from dataclasses import make_dataclass

import pytest
from pydantic import create_model

from clickpen import Call, Machine, Runtime, goto, keep, reply, state
from tests.durable.machines import Read


def release(kind, newer):
    fields = {"count": (int, ...)} | ({"note": (str, "")} if newer else {})
    if kind == "model":
        Item = create_model("Item", **fields)
    else:
        Item = make_dataclass("Item", [("count", int), ("note", str, "")][: 1 + newer], frozen=True)

    class Cart(Machine[None, tuple[Item, ...], None, Item]):
        accepts = Read | Item

        def init(self, input):
            return goto(self.open, data=())

        @state
        def open(self, event, items):
            if isinstance(event, Call):
                return keep(reply(event.message, tuple(map(vars, (self.context, *items)))))
            return keep(data=(*items, event.message))

    return Cart(), Item


@pytest.mark.parametrize("kind", ["dataclass", "model"])
@pytest.mark.parametrize("note", ["", "wrap it"])
async def test_an_item_needs_the_newer_code_only_if_it_has_a_value(tmp_path, kind, note):
    store, (new, Item) = tmp_path / "runs.db", release(kind, True)
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(new, id="r", context=Item(count=0, note="vip"))
        await ref.cast(Item(count=1, note=note))
        await asyncio.sleep(1)
    async with Runtime(store=store, machines=[release(kind, False)[0]]) as runtime:
        await runtime.store.send("r", Item(count=2), machine=new)
        await asyncio.sleep(1)
        info = await runtime.store.run("r")
    assert (info.status, info.unread) == (("unreadable", 1) if note else ("idle", 0))
    async with Runtime(store=store, machines=[new]) as runtime:
        found = await (await runtime.get("r")).call(Read())
    assert [(item["count"], item["note"]) for item in found] == [(0, "vip"), (1, note), (2, "")]
