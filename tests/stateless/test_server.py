"""Every step here passes through JSON, so each test also shows that a server can be stored."""

import asyncio
from dataclasses import dataclass
from datetime import date
from enum import Enum

import pytest
from pydantic import BaseModel

from clickpen import (
    Context,
    Done,
    Failed,
    Machine,
    NotRunning,
    OutcomeUnknown,
    Runtime,
    Stopped,
    Timeout,
    diagram,
    fail,
    goto,
    state,
    state_timeout,
)
from clickpen.core import effects
from clickpen.runtime import Emitted
from clickpen.stateless import (
    Agent,
    AgentError,
    Command,
    Deregister,
    Enqueue,
    GetAgent,
    Pause,
    Register,
    Resume,
    Server,
    Spawn,
    Stop,
    action,
    one,
)
from clickpen.store import Codec
from tests.driver import Driver
from tests.stateless.shop import Clerk, add, boom, double, giving, nap, sign

ADD = (add, {"price": 3})
NAP = (nap, {"seconds": 10})


class Audit(Machine[int, int, int]):
    def init(self, cents):
        return goto(self.checking, state_timeout(5), data=cents)

    @state
    def checking(self, event, cents):
        assert isinstance(event, Timeout)
        return self.stop(cents) if cents else fail("nothing to audit")


@dataclass
class Stranger:
    name: str = ""


async def emitted(stream):
    return [update.value async for update in stream if isinstance(update, Emitted)]


async def test_commands_are_postponed_while_it_runs_and_answered_in_order():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Clerk("a")))
        assert ref.state == "idle"
        replies = asyncio.gather(*(ref.call(Command([NAP, ADD])) for _ in range(3)))
        await asyncio.sleep(15)
        assert (ref.state, (await ref.call(GetAgent())).state["cents"]) == ("running", 3)
        assert [agent.state["cents"] for agent in await replies] == [3, 6, 9]
        assert ref.state == "idle"
        await ref.stop()
        assert (type(ref.partial), ref.partial.id, ref.partial.state["cents"]) == (Clerk, "a", 9)


async def test_line_of_many_batches_keeps_its_order_through_pauses_and_latecomers(monkeypatch):
    monkeypatch.setattr("clickpen.stateless.server.BATCH_SIZE", 3)
    async with Runtime() as runtime:
        ref, replies = await runtime.spawn(Server(Clerk())), []
        for order in (Pause(), Resume()) * 3:
            replies += [asyncio.create_task(ref.call(Command([NAP, ADD]))) for _ in range(3)]
            await asyncio.sleep(17)
            await ref.call(order)
        assert [(await each).state["cents"] for each in replies] == list(range(3, 57, 3))


@pytest.mark.in_memory
async def test_long_line_is_not_gone_through_for_each_command():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Clerk()))
        stream = ref.stream()
        await asyncio.gather(*(ref.call(Command()) for _ in range(500)))
    updates = []
    with pytest.raises(Stopped):
        async for update in stream:
            updates.append(update)
    assert 2 * 500 <= len(updates) < 4 * 500


async def test_command_gives_what_cmd_gives():
    options = {"state": {"customer": "c"}, "context": "me", "retry": True, "timeout": 5}
    alone, _ = await Clerk("b").cmd([ADD, double, sign], **options)
    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Clerk("a")), Clerk("b"), context="the server")
        assert await ref.call(Command([ADD, double, sign], **options)) == alone
        assert (await ref.call(Command(sign))).result == {"signed": "the server"}


async def test_pause_lets_the_run_finish_and_holds_the_rest():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Clerk()))
        replies = asyncio.gather(ref.call(Command([NAP, ADD], runner=one)), ref.call(Command(ADD)))
        await asyncio.sleep(1)
        await ref.call(Pause())
        assert ref.state == "running"
        await asyncio.sleep(100)
        held = await ref.call(GetAgent())
        assert (ref.state, held.result, len(held.pending)) == ("paused", {"slept": 10}, 1)
        await ref.cast(Resume())
        assert [agent.state["cents"] for agent in await replies] == [3, 6]


async def test_resume_takes_back_a_pause_that_has_not_begun():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Clerk()))
        for message in (Command(NAP), Pause(), Resume()):
            await ref.cast(message)
        assert (await ref.call(Command(ADD), timeout=11)).state["cents"] == 3


async def test_what_is_pending_or_enqueued_is_run():
    more = giving(Enqueue(add, {"price": 4}))
    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Clerk().register(more).plan(ADD)))
        agent = await ref.call(Command(more))
    assert (agent.state["cents"], agent.pending) == (7, ())
    with pytest.raises(AgentError, match="stayed with the server"):
        await agent.cmd(more)
    assert (await agent.register(more).cmd(more))[0].pending


async def test_failed_command_fails_its_caller_alone_and_leaves_nothing_queued(caplog):
    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Clerk()))
        with pytest.raises(AgentError) as caught:
            await ref.call(Command([ADD, boom], state={"customer": "c"}, max_retries=1))
        assert (caught.value.attempts, caught.value.results) == (2, (("add", {"cents": 3}),))
        assert (await ref.call(GetAgent())).state == Clerk().state
        assert not caplog.text
        await ref.cast(Command([ADD, boom, ADD], runner=one))
        assert (await ref.call(Command(ADD))).state["cents"] == 6
        assert "a command failed: AgentError: execution error in Clerk.boom" in caplog.text


async def test_spawn_starts_a_child_whose_end_is_emitted_and_stop_ends_the_server(caplog):
    audit = giving(Spawn("audit", 4), Spawn("audit", 0), name="audit")
    close = giving({"status": "paid"}, Stop("shut"), name="close")
    server = Server(Clerk().register(audit, close), children={"audit": Audit()})
    async with Runtime() as runtime:
        ref = await runtime.spawn(server)
        stream = ref.stream()
        await ref.call(Command(audit))
        last, late = await asyncio.gather(
            ref.call(Command([NAP, close])), ref.call(Command(ADD)), return_exceptions=True
        )
        assert (last.state["status"], await ref.result()) == ("paid", last)
        assert isinstance(late, NotRunning)
        *ends, stop = await emitted(stream)
    assert Done(4, "audit") in ends
    assert [str(end.error) for end in ends if isinstance(end, Failed)] == ["nothing to audit"]
    assert stop == Stop("shut")
    assert "the child 'audit' failed: nothing to audit" in caplog.text


async def test_directives_register_what_the_server_declares():
    extra = giving("extra", name="extra")
    learn = giving(Register(extra), Deregister(extra), Register("extra"))
    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Clerk().register(learn), actions=[extra]))
        with pytest.raises(AgentError, match="extra: it is not registered"):
            await ref.call(Command(extra))
        await ref.call(Command(learn))
        assert (await ref.call(Command(extra))).result == "extra"


@pytest.mark.parametrize(
    ("returned", "why"),
    [
        (Spawn("nope"), "no child 'nope'. Its `children` are: audit"),
        (Spawn("audit", "four"), "takes int as input, not str"),
        (Register(giving(1, name="new")), r"Server\(actions=\[new\]\)"),
        ({"who": [Stranger()]}, "add Stranger to the machine's `types`"),
        (Enqueue(add, {"price": Stranger()}), "the parameters of add has the type Stranger"),
    ],
)
async def test_what_the_server_lacks_is_compensated_and_does_not_crash_it(returned, why):
    give = action(giving(returned), compensate=giving(None))
    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Clerk().register(give), children={"audit": Audit()}))
        with pytest.raises(AgentError, match=why) as caught:
            await ref.call(Command(give))
        assert caught.value.compensated == ("give",)
        assert (await ref.call(Command(ADD))).state["cents"] == 3


async def test_command_that_cannot_be_stored_or_run_is_refused_without_waiting():
    async def idle(run): ...

    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Clerk()))
        await ref.call(Pause())
        with pytest.raises(AgentError, match="add Stranger to the machine's `types`"):
            await ref.call(Command(state={"who": Stranger()}))
        with pytest.raises(AgentError, match="no runner 'idle': add it to its `runners`"):
            await ref.call(Command(runner=idle))
        ref = await runtime.spawn(Server(Clerk(), runners=[idle], types=[Stranger]))
        agent = await ref.call(Command(ADD, state={"who": Stranger()}, runner=idle))
        assert (agent.state["who"], len(agent.pending)) == (Stranger(), 1)


async def test_types_of_the_schema_and_the_actions_need_no_declaring():
    class Size(Enum):
        BIG = 1

    class Box(BaseModel):
        size: Size
        due: date

    @dataclass
    class Label:
        text: str

    async def pack(box: Box, who: Context[Stranger]) -> tuple[Label, Enqueue]:
        return Label(f"{who.name} {box.size.name}"), Enqueue(nap, {"seconds": 1})

    class Packer(Agent[Box], actions=[pack, nap]): ...

    box = Box(size=1, due="2026-01-02")
    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Packer(state=box)), context=Stranger("a"))
        agent = await ref.call(Command(pack, {"box": box}))
    assert agent.state == {"size": Size.BIG, "due": box.due, "text": "a BIG", "slept": 1}


def test_command_that_is_cut_off_is_not_run_again_by_another_process():
    driver = Driver(Server(Clerk().plan(ADD)))
    driver.finish("perform", OSError("lost"))
    driver.call(Command(add, {"price": 1}, retry=True))
    driver.call(Command(add, {"price": 2}))
    stored = Codec(driver.machine).dumps(driver.snapshot)
    driver.machine, driver.effects = Server(Clerk()), []
    driver.snapshot = Codec(driver.machine).loads(stored)
    driver.restart()
    assert isinstance(driver.answers[1], OutcomeUnknown)
    (started,) = [task for task in driver.of(effects.StartTask) if task.key == "perform"]
    agent, command, _ = started.args
    assert (agent.pending, [each.params for each in command.instructions]) == ((), [{"price": 2}])


def test_steps_are_pure():
    server = Server(Clerk())
    drivers = Driver(server), Driver(server)
    for driver in drivers:
        driver.call(Command(ADD))
        driver.call(Command(ADD))
    assert len({Codec(server).dumps(driver.snapshot) for driver in drivers}) == 1


async def test_command_that_enqueues_for_ever_meets_the_limit(monkeypatch):
    monkeypatch.setattr("clickpen.stateless.server.MAX_RUNS", 5)
    again = giving(Enqueue("give"))
    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Clerk().register(again)))
        with pytest.raises(AgentError, match="up to 5 runs"):
            await ref.call(Command(again))
        assert (await ref.call(Command(ADD))).pending == ()


async def test_server_that_is_set_up_wrongly_says_so():
    with pytest.raises(TypeError, match=r"write Server\(Clerk\(\)\)"):
        Server(Clerk)
    with pytest.raises(TypeError, match="children go by name"):
        Server(Clerk(), children=[Audit()])
    async with Runtime() as runtime:
        with pytest.raises(TypeError, match="runs a Clerk, not Agent"):
            await runtime.spawn(Server(Clerk()), Agent())
        with pytest.raises(AgentError, match="does not declare give"):
            await runtime.spawn(Server(Clerk()), Clerk().register(giving(1)))


def test_server_draws_itself():
    assert "running --> paused" in diagram(Server(Clerk()))


async def test_server_spawns_another_with_an_agent_of_its_own():
    close = giving(Stop(), name="close")
    junior = Clerk("junior").register(close).plan([ADD, close])
    hire = giving(Spawn("junior", junior))
    children = {"junior": Server(Clerk(), actions=[close])}
    async with Runtime() as runtime:
        ref = await runtime.spawn(Server(Clerk().register(hire), children=children))
        stream = ref.stream()
        await ref.call(Command(hire))
        async for update in stream:
            if isinstance(update, Emitted) and isinstance(update.value, Done):
                break
    assert (update.value.value.id, update.value.value.state["cents"]) == ("junior", 3)
