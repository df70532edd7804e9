"""Clients that the process provides for `Live[...]` parameters."""

import asyncio
import gc
import logging
import weakref
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NewType, Protocol
from unittest.mock import MagicMock

import pytest

from clickpen import (
    Budget,
    Context,
    Conversation,
    Decision,
    Done,
    FromContext,
    Live,
    Machine,
    ReAct,
    Runtime,
    fail,
    get_client,
    goto,
    run,
    run_sync,
    state,
    task,
    tool,
)
from clickpen.core.errors import Failure
from clickpen.flows import FlowTool
from clickpen.llm import ModelError
from clickpen.store import Store
from clickpen.testing import ScriptedModel, calls, crash_test, explore
from tests.pools import Pool, agent, echo, query, until_waiting

MISSING = r"the tool query of ReAct needs Live\[Pool\], which is not provided: pass provide=\{Pool"


async def test_a_tool_gets_the_client_and_the_model_does_not_see_it():
    (only,) = (desk := agent()).tools
    assert list(only.parameters["properties"]) == ["sql"]
    assert await run(desk, "Go", provide={Pool: Pool("main")}) == "main: SELECT 1"


def test_run_sync_takes_clients():
    assert run_sync(agent(), "Go", provide={Pool: Pool("main")}) == "main: SELECT 1"


async def test_a_missing_client_is_an_error_before_the_first_request():
    with pytest.raises(TypeError, match=MISSING):
        await run(desk := agent(), "Go")
    assert desk.model.chains == []


async def test_the_error_names_an_inner_flow_and_what_is_provided_instead():
    class Replica(Pool):
        pass

    outer = Budget(ReAct(ScriptedModel(), tools=[FlowTool(agent(), "ask", "Asks.")]), requests=3)
    with pytest.raises(TypeError, match=r"ReAct \(at flow.flows\[ask\]\) .*the keys are: Replica"):
        await run(outer, "Go", provide={Replica: Replica()})
    with pytest.raises(TypeError, match="The Pool that is provided is another class of that name"):
        await run(outer, "Go", provide={type("Pool", (), {}): 1})


class Mailer(Protocol):
    def send(self) -> str: ...


Token = NewType("Token", str)


async def test_keys_are_any_types_and_values_may_be_doubles_or_functions():
    def mail(mailer: Live[Mailer], token: Live[Token], seen: Live[list[int]], f: Live[Pool]) -> str:
        return f"{mailer.send()} {token} {seen} {f()}"

    desk = ReAct(ScriptedModel(calls(("mail", {})), echo), tools=[mail])
    provide = {Mailer: MagicMock(send=lambda: "sent"), list[int]: [1], Pool: lambda: "called"}
    with pytest.raises(TypeError, match=r"needs Live\[Token\].*Mailer, list\[int\], Pool"):
        await run(desk, "Go", provide=provide)
    assert await run(desk, "Go", provide=provide | {Token: "t"}) == "sent t [1] called"


@asynccontextmanager
async def nothing():
    yield {}


@pytest.mark.parametrize(
    ("provide", "error"),
    [
        (Pool(), "a dict of clients by their class.* not a Pool"),
        ([Pool()], "not a list"),
        ({"Pool": Pool()}, "one of its keys is a str"),
        ({Pool(): Pool}, "one of its keys is a Pool"),
        (FromContext(Pool), "not a FromContext"),
        (lambda tenant: {}, r"takes no arguments.*FromContext\(function\)"),
        (nothing(), r"leave out its \(\)"),
        (lambda: Pool(), "must give a dict .* not a Pool"),
        (lambda: {"Pool": 1}, "one of its keys is a str"),
    ],
)
async def test_a_wrong_provide_is_explained_without_showing_a_client(provide, error):
    with pytest.raises(TypeError, match=error) as raised:
        await run(agent(), "Go", provide=provide)
    assert "hunter2" not in str(raised.value)


def test_a_forgotten_await_and_a_wrong_function_are_explained():
    opening = asyncio.sleep(0)
    with pytest.raises(TypeError, match="the client for Pool is a coroutine"):
        Runtime(provide={Pool: opening})
    opening.close()
    for wrong in Pool(), lambda: None:
        with pytest.raises(TypeError, match="one parameter is the run's context"):
            FromContext(wrong)


def forms(log, wrap=lambda pool: pool):
    """Every kind of function that yields a pool, and closes it."""

    def sync(name="main"):
        log.append(f"open {name}")
        yield wrap(Pool(name))
        log.append(f"close {name}")

    async def later(name="main"):
        log.append(f"open {name}")
        await asyncio.sleep(1)
        yield wrap(Pool(name))
        await asyncio.sleep(1)
        log.append(f"close {name}")

    return [sync, later, contextmanager(sync), partial(asynccontextmanager(later))]


@pytest.mark.parametrize("form", range(4))
async def test_a_function_opens_the_clients_and_closes_them_after_the_last_task(form):
    async def query(sql: str, db: Live[Pool]) -> None:
        try:
            await asyncio.sleep(50)
        finally:
            await asyncio.sleep(2)
            log.append(f"used {db.name}")

    log = []
    runtime = Runtime(provide=forms(log, lambda pool: {Pool: pool})[form])
    assert log == []
    with suppress(KeyError):
        async with runtime:
            await runtime.spawn(agent(query), "Go")
            await asyncio.sleep(10)
            raise KeyError
    assert log == ["open main", "used main", "close main"]


async def test_the_clients_are_closed_if_the_runtime_does_not_open(tmp_path):
    provide = forms(log := [], lambda pool: {Mailer: pool})[1]
    with pytest.raises(TypeError, match=MISSING):
        async with Runtime(store=tmp_path / "runs.db", machines=[agent()], provide=provide):
            pass
    assert log == ["open main", "close main"]


async def slow(seconds: int, db: Live[Pool]) -> str:
    await asyncio.sleep(seconds)
    return f"{db.name} {id(db)}"


def parallel(*seconds):
    return calls(*(("slow", {"seconds": each}) for each in seconds))


@pytest.mark.parametrize("form", range(4))
async def test_parallel_calls_share_one_client_from_the_context(form):
    desk = ReAct(ScriptedModel(parallel(1, 9, 5), "Done."), tools=[slow])
    provide = {Pool: FromContext(forms(log := [])[form])}
    outcome = await run(desk, "Go", context="acme", provide=provide, full=True)
    (result,) = {message.text for message in outcome.chain[2:5]}
    assert result.startswith("acme ") and log == ["open acme", "close acme"]


async def test_each_run_has_its_own_and_a_run_that_waits_holds_none():
    made = []

    async def connect(tenant):
        made.append(weakref.ref(pool := Pool(tenant)))
        return pool

    def line(chain):
        return echo(chain) if len(chain) % 4 == 3 else parallel(5)

    chat = Conversation(ReAct(ScriptedModel(*[line] * 8), tools=[slow]))
    async with Runtime(provide={Pool: FromContext(connect)}) as runtime:
        refs = [await runtime.spawn(chat, context=name) for name in ("acme", "bolt")]
        for turn in 1, 2:
            answers = await asyncio.gather(*(ref.call("Go") for ref in refs))
            assert [answer.split()[0] for answer in answers] == ["acme", "bolt"]
            await asyncio.sleep(1)
            gc.collect()
            assert [pool() for pool in made] == [None] * 2 * turn


async def test_a_client_is_closed_before_the_run_opens_its_next():
    desk = ReAct(ScriptedModel(parallel(1), parallel(1), "Done."), tools=[slow])
    await run(desk, "Go", context="a", provide={Pool: FromContext(forms(log := [])[1])})
    assert log == ["open a", "close a"] * 2


async def test_a_returned_client_is_not_entered_or_closed():
    shared = MagicMock()
    await run(agent(), "Go", context="a", provide={Pool: FromContext({"a": shared}.get)})
    assert [name for name, *_ in shared.mock_calls if name != "name.__str__"] == []


async def test_a_failure_to_connect_fails_the_calls_that_wait_and_the_next_tries_again(caplog):
    tries = []

    async def connect(tenant):
        tries.append(tenant)
        await asyncio.sleep(1)
        if len(tries) == 1:
            raise ConnectionError("refused")
        yield Pool(tenant)
        raise OSError("broken pipe")

    desk = ReAct(ScriptedModel(parallel(1, 1), parallel(1), "Done."), tools=[slow])
    outcome = await run(desk, "Go", context="a", provide={Pool: FromContext(connect)}, full=True)
    assert [message.text for message in outcome.chain[2:4]] == ["ConnectionError: refused"] * 2
    assert outcome.chain[5].text.startswith("a ") and len(tries) == 2
    assert "the client Pool could not be closed" in caplog.text


async def test_a_connection_attempt_is_cancelled_with_the_last_call_that_waits_for_it():
    ended = []

    async def connect(tenant):
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(asyncio.get_running_loop().time())

    desk = ReAct(ScriptedModel(parallel(1, 1), echo), tools=[slow], tool_timeout=7)
    assert "timed out" in await run(desk, "Go", provide={Pool: FromContext(connect)})
    assert ended == [pytest.approx(7)]


async def test_a_later_run_of_the_same_id_does_not_get_the_client_of_another_context():
    async def query(sql: str, db: Live[Pool]) -> str:
        if db.name == "acme":
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(100)
            await asyncio.sleep(100)  # This outlives the run, which has timed it out.
        return db.name

    async with Runtime(provide={Pool: FromContext(Pool)}) as runtime:
        for tenant in "acme", "bolt":
            ref = await runtime.spawn(agent(query, tool_timeout=1), "Go", id="a", context=tenant)
            outcome = await ref.result()
        assert outcome.output == "bolt"


@dataclass(frozen=True)
class Tenant:
    name: str


async def test_a_context_that_the_function_cannot_take_is_an_error_at_the_start():
    def connect(tenant: Tenant):
        return Pool(tenant.name)

    def query(sql: str, db: Live[Pool], tenant: Context[Tenant | None]) -> str:
        return db.name

    provide = {Pool: FromContext(connect)}
    with pytest.raises(TypeError, match="Pool is made from a context of type Tenant, but got None"):
        await run(agent(query), "Go", provide=provide)
    assert await run(agent(query), "Go", provide=provide, context=Tenant("acme")) == "acme"


class Report(Machine[None, None, str, str]):
    def init(self, input):
        return goto(self.reading, task(self.read))

    @state
    def reading(self, event, data):
        return self.stop(event.value) if isinstance(event, Done) else fail(event.error)

    async def read(self) -> str:
        pool, token = await asyncio.gather(get_client(Pool), get_client(Token))
        await asyncio.sleep(5)
        return f"{pool.name} {token} {self.log}"

    def live_types(self):
        return [Pool]

    log: list


async def test_a_task_of_ones_own_machine_gets_clients_until_it_ends():
    provide = {Pool: FromContext(forms(log := [])[1])}
    with pytest.raises(TypeError, match=r"Report needs Live\[Pool\]"):
        await run(Report(log), context="a")
    assert await run(Report(log), context="a", provide=provide | {Token: "t"}) == "a t ['open a']"
    with pytest.raises((TypeError, Failure), match=r"a task needs Live\[Token\]"):
        await run(Report(log), context="a", provide=provide)
    with pytest.raises(RuntimeError, match="only while a task runs"):
        get_client(Pool)


@pytest.mark.real_time
async def test_a_stored_run_gets_the_clients_of_the_worker_that_loads_it(store, caplog):
    caplog.set_level(logging.DEBUG, "clickpen")
    desk = agent(tool(query, approval=True))
    async with Runtime(store=store, provide={Pool: Pool("first")}) as runtime:
        await until_waiting(await runtime.spawn(desk, "Go", id="a", context="acme"))
    async with Store(store) as opened:  # Deciding needs no client.
        await opened.decide("a", Decision(True))
        step = (await opened.run("a")).step

    with pytest.raises(TypeError, match=MISSING):
        await Runtime(store=store, machines=[desk]).__aenter__()
    async with Runtime(store=store) as lacking:
        for _ in range(2):
            with pytest.raises(TypeError, match=MISSING):
                await lacking.get("a", desk)
        await asyncio.sleep(0.1)
        assert (await lacking.store.run("a")).step == step

    async with Runtime(store=store, machines=[desk], provide={Pool: FromContext(Pool)}) as worker:
        assert (await (await worker.get("a")).result()).output == "acme: SELECT 1"
    async with Runtime(store=store) as reader:  # Nor does reading a result.
        assert (await (await reader.get("a", desk)).result()).output == "acme: SELECT 1"
    assert "hunter2" not in caplog.text and "ReAct.waiting" in caplog.text
    if Path(store).is_file():
        assert b"SELECT 1" in (stored := Path(store).read_bytes()) and b"hunter2" not in stored


@pytest.mark.real_time
async def test_a_failed_run_is_not_reopened_without_its_clients(tmp_path):
    store = tmp_path / "runs.db"
    with pytest.raises(ModelError):
        broken = ReAct(ScriptedModel(ModelError("no quota")), tools=[query])
        await run(broken, "Go", store=store, id="a", provide={Pool: Pool()})
    async with Runtime(store=store) as runtime:
        with pytest.raises(TypeError, match=MISSING):
            await runtime.retry("a", agent())
        assert (await runtime.store.run("a")).status == "failed"


def test_a_crash_test_has_clients():
    async def scenario(runtime):
        ref = await runtime.spawn(agent(tool(query, idempotent=True)), "Go", id="a", context="acme")
        return (await ref.result()).output

    assert crash_test(scenario, provide={Pool: FromContext(Pool)}) == "acme: SELECT 1"


@pytest.mark.in_memory
def test_the_explorer_needs_no_clients():
    explore(agent(), max_states=200).verify()
