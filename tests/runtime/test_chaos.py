"""Whatever happens in a supervision tree, no task strays and no caller is left waiting."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from unittest.mock import patch

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from clickpen import Failure, Runtime, Stopped
from clickpen.supervision import (
    AddChild,
    Child,
    ListChildren,
    RemoveChild,
    RetryChild,
    Supervisor,
    TooManyRestarts,
)
from clickpen.testing import run_virtual
from tests.runtime.workers import Tidy, Worker

pytestmark = pytest.mark.in_memory

one_of = st.sampled_from
keeping = st.fixed_dictionaries(
    {
        "restart": one_of(["permanent", "permanent", "transient", "temporary"]),
        "shutdown": one_of([None, 0, 0.5]),
        "resume": st.booleans(),
    }
)
policies = st.fixed_dictionaries(
    {
        "strategy": one_of(["one_for_one", "one_for_all", "rest_for_one"]),
        "max_restarts": one_of([1, 0, 3, 20]),
        "backoff": one_of([0, 0.3]),
    }
)
workers = st.tuples(one_of([Worker, Tidy]), one_of([0, 0.2, 2]))


def supervisors(children):
    return st.tuples(policies, st.lists(st.tuples(children, keeping), min_size=1, max_size=3))


trees = supervisors(workers | supervisors(workers | supervisors(workers)))
acts = one_of(
    [
        *(("cast", message) for message in ("crash", "crash", "fail", "finish", "later")),
        *(("call", message) for message in ("crash", "hold", "later", 1)),
        *(("order", what) for what in ("add", "add badly", "remove", "retry", "skip", "list")),
    ]
)
scripts = st.lists(
    st.tuples(one_of([None, 0, 0.1, 1]), acts, st.integers(0, 30)), min_size=10, max_size=40
)


class Forest:
    def __init__(self, tree):
        self.lives, self.numbers = Counter(), itertools.count()
        self.workers, self.parents = [], {}
        self.root = self.grow("root", tree)

    def note(self, what):
        self.lives[what[1:].split()[0]] += 1 if what[0] == "+" else -1

    def grow(self, name, tree):
        if isinstance(tree[0], type):
            self.workers.append(name)
            return tree[0](name, self.note, cleanup=tree[1])
        children = {}
        for subtree, how in tree[1]:
            self.parents[child := f"c{next(self.numbers)}"] = name
            resume = how["resume"] and how["restart"] != "temporary"
            children[child] = Child(self.grow(child, subtree), **how | {"resume": resume})
        return Supervisor(children, kinds={"extra": Worker("extra", self.note)}, **tree[0])

    def act(self, how, what, number):
        """To whom, and what."""
        if how != "order":
            return self.workers[number % len(self.workers)], what
        child, parent = list(self.parents.items())[number % len(self.parents)]
        if what.startswith("add"):
            self.workers.append(child := f"extra{number}")
            self.parents.setdefault(child, parent)
        return parent, {
            "add": AddChild(child, "extra"),
            "add badly": AddChild(child, "extra", -1),
            "remove": RemoveChild(child),
            "retry": RetryChild(child),
            "skip": RetryChild(child, skip=True),
            "list": ListChildren(),
        }[what]


async def attempt(sending):
    with contextlib.suppress(Failure):
        await sending


async def play(tree, script, ending):
    forest, calls = Forest(tree), []
    async with Runtime() as runtime:
        root = await runtime.spawn(forest.root, name="root")
        for pause, (how, what), number in script:
            if pause is not None:
                await asyncio.sleep(pause)
            name, message = forest.act(how, what, number)
            if ref := await runtime.whereis(name):
                sending = ref.cast(message) if how == "cast" else ref.call(message)
                calls.append((name, message, asyncio.create_task(attempt(sending))))
        if ending == "at rest":
            await asyncio.sleep(1000)
            await check_at_rest(runtime, forest, calls)
        elif ending == "in a hurry":
            await root.stop(0.3)
        memory = runtime._backend
    with pytest.raises((Stopped, TooManyRestarts)):
        await root.result()
    await asyncio.wait_for(asyncio.gather(*(call for _, _, call in calls)), 0.001)
    assert len(asyncio.all_tasks()) == 1
    assert not any(forest.lives.values())  # `terminate` ran once for each `init`
    assert (memory.names.holders, memory.host.processes) == ({}, {})
    assert all(timer.cancelled() for timer in asyncio.get_running_loop()._scheduled)


async def check_at_rest(runtime, forest, calls):
    """Each worker that lives has one task, and only one that is up may keep a caller."""
    living = [name for name in set(forest.workers) if await runtime.whereis(name)]
    waiting = [(name, message, call) for name, message, call in calls if not call.done()]
    assert sum(forest.lives.values()) == len(living)
    assert len(asyncio.all_tasks()) == 1 + len(living) + len(waiting)
    for name, message, _ in waiting:
        assert name in living and message in ("hold", "later")
        await asyncio.wait_for((await runtime.whereis(name)).call(0), 0.001)
    for name in {"root", *forest.parents.values()}:
        if boss := await runtime.whereis(name):
            assert set((await boss.call(ListChildren())).values()) <= {"running", "parked"}


class Complaints(logging.Handler):
    """A worker may crash. A supervisor, the runtime and the loop may not."""

    def __init__(self):
        super().__init__()
        self.heard = []

    def emit(self, record):
        text = record.getMessage()
        crashed = "Supervisor." in text and "blocked the event loop" not in text  # on a busy host
        if record.name == "asyncio" or crashed or "ignores cancellation" in text:
            self.heard.append(text)


@settings(max_examples=150, phases=[Phase.generate])  # to shrink takes minutes
@given(trees, scripts, one_of(["at rest", "at once", "in a hurry"]), one_of([500, 1, 3]))
def test_random_crashes_leave_no_stray_task_and_no_waiting_caller(tree, script, ending, max_steps):
    root, complaints = logging.getLogger(), Complaints()
    handlers, root.handlers = root.handlers, [complaints]
    try:
        with patch("clickpen.core.run_tree.MAX_STEPS", max_steps):  # a low limit mimics a busy tree
            run_virtual(play(tree, script, ending))
    finally:
        root.handlers = handlers
    assert complaints.heard == []
