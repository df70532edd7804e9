"""A filter selects the same runs in SQL as it does in Python, where Temporal applies it."""

import asyncio
from itertools import product

from clickpen import Runtime
from clickpen.store.listing import RunQuery, overview_of
from tests.durable.machines import Add, Book, Work


async def test_both_forms_of_a_filter_agree(store):
    runs = {
        "a/1": ["close"],
        "a/2": ["ask"],
        "a/3%": [Work("read", safe=True), "ask"],
        "b/1": ["end"],
        "b/2": [Add("poison")],
        "b_3": [],
    }
    machine = Book(lambda self, name: asyncio.sleep(1000, name))
    async with Runtime(store=store, grace=0) as runtime:
        for id, messages in runs.items():
            ref = await runtime.spawn(machine, id=id, name="Ann" if id == "b_3" else None)
            for message in messages:
                await ref.cast(message)
            await asyncio.sleep(1)
        listed = await runtime.store.runs()
        assert await runtime.store.runs(prefix=None) == listed
        for prefix, search, state, shown in product(
            ["", "a/"], ["", "%", "_", "aNN"], ["", "open"], ["", "waiting", "running", "failed"]
        ):
            query = RunQuery(prefix=prefix, search=search, state=state, shown_status=shown)
            assert await runtime.store._overview(query, 3, 0) == overview_of(listed, query, 3, 0)
        page = await runtime.store._overview(RunQuery(), 3, 1)
        assert page == overview_of(listed, RunQuery(), 3, 1)
        assert [run.id for run in page.runs] == ["a/2", "b_3", "b/2"]
        waiting = await runtime.store._list(RunQuery(shown_status="waiting"), 10, 0)
        assert [(run.id, run.status) for run in waiting] == [
            ("a/3%", "running"),
            ("a/2", "waiting"),
        ]
