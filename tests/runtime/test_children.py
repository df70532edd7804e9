import asyncio

import pytest

from clickpen import (
    Call,
    Cast,
    Crashed,
    Done,
    Failed,
    Internal,
    Timeout,
    Unhandled,
    consult,
    delegate,
    fail,
    goto,
    internal,
    keep,
    postpone,
    reply,
    run,
    send,
    spawn,
    state_timeout,
    task,
)
from tests.machines import Deaf, Listener, Permit, Probe
from tests.runtime.test_runtime import finish


def sleeper():
    async def body(self, seconds):
        await asyncio.sleep(seconds)
        return [self.run_id.partition("~")[2], self.context]

    def on(self, state, event, seconds):
        return keep(task(self.work, seconds)) if event == Internal() else self.stop(event.value)

    return Probe(on, lambda self: [internal()], body=body)


async def test_children_run_side_by_side_with_derived_ids_and_the_context():
    def on(self, state, event, ended):
        ended = [*ended, (event.key, event.value, self.now)]
        return self.stop(ended) if len(ended) == 2 else keep(data=ended)

    def first(self):
        return [spawn(self.inner, 7, key="slow"), spawn(self.inner, 3, key="quick")]

    assert await run(Probe(on, first, sleeper()), [], context="acme") == [
        ("quick", ["2", "acme"], 3),
        ("slow", ["1", "acme"], 7),
    ]


async def test_leaving_the_state_ends_children_and_their_children():
    def on(self, state, event, data):
        assert isinstance(event, Timeout)
        if state == "a":
            return goto(self.b, state_timeout(1))
        return self.stop(len(asyncio.all_tasks()))

    middle = Probe(first=lambda self: [spawn(self.inner, 3600)], inner=sleeper())
    assert await run(Probe(on, lambda self: [spawn(self.inner, 0), state_timeout(1)], middle)) == 1


async def test_childs_crash_is_its_parents_failed():
    child = Probe(first=lambda self: [state_timeout(1)])
    with pytest.raises(Crashed, match=r"crashed on Timeout\(state\)"):
        await run(Probe(finish, lambda self: [spawn(self.inner, None)], child))


async def test_parent_sends_to_a_child():
    child = Probe(lambda self, state, event, data: self.stop(event == Cast("hello")))
    assert await run(Probe(finish, lambda s: [spawn(s.inner, None), send("inner", "hello")], child))


def nest(*ways, asker):
    for way in ways:
        asker = Deaf(finish, lambda self, way=way: [way(self.inner, None)], asker)
    return asker


@pytest.mark.parametrize("outer", [delegate, spawn])
@pytest.mark.parametrize("ways", [(), (spawn,), (delegate,), (spawn, delegate, spawn)])
async def test_consult_reaches_a_listener_across_delegate_and_spawn(outer, ways):
    def listen(ruling):
        def on(self, state, event, data):
            match event:
                case Call(Permit() as permit):
                    return ruling(permit)
                case Done(value):
                    return self.stop(value)
                case Failed(error):
                    return fail(error)

        return Listener(on, lambda self: [outer(self.inner, None)], inner)

    inner = nest(*ways, asker=Deaf(finish, lambda self: [consult(Permit(5))]))
    assert await run(inner) is None
    assert await run(listen(lambda permit: keep(reply(permit, permit.amount * 2)))) == 10
    with pytest.raises(Unhandled):
        await run(listen(lambda permit: None))


async def test_consultation_that_a_child_gave_up_is_not_brought_back():
    def child(self, state, event, data):
        return goto(self.b)

    def parent(self, state, event, data):
        if state == "b":
            return self.stop(type(event).__name__)
        return keep(postpone()) if isinstance(event, Call) else goto(self.b, state_timeout(1))

    def first(self):
        return [spawn(self.inner, None, scope="machine"), state_timeout(5)]

    inner = nest(spawn, asker=Deaf(child, lambda self: [consult(Permit()), state_timeout(1)]))
    assert await run(Listener(parent, first, inner)) == "Timeout"
