import asyncio

import pytest

from clickpen import Crashed, Failure, Machine, NotRunning, Runtime, diagram, send
from clickpen.core import Unstorable
from clickpen.runtime import Emitted, Overloaded
from clickpen.store import Codec
from clickpen.supervision import (
    AddChild,
    Child,
    Name,
    NameTaken,
    RemoveChild,
    Restarting,
    RetryChild,
    Supervisor,
    TooManyRestarts,
)
from tests.machines import Probe
from tests.runtime.workers import Notes, Tidy, Worker, now, quiet, statuses, tell, total


@pytest.mark.parametrize(
    ("strategy", "happens", "totals"),
    [
        ("one_for_one", "-b +b", [1, 0, 1, 1]),
        ("one_for_all", "-b -d -c -a +a +b +c +d", [0, 0, 0, 0]),
        ("rest_for_one", "-b -d -c +b +c +d", [1, 0, 0, 0]),
    ],
)
async def test_strategy_says_who_restarts_with_a_crashed_child(strategy, happens, totals):
    notes = Notes()
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor(notes.workers("abcd"), strategy=strategy))
        assert notes.take() == "+a +b +c +d"
        for name in "abcd":
            await tell(runtime, name, 1)
        await tell(runtime, "b", "crash")
        assert notes.take() == happens
        assert [await total(runtime, name) for name in "abcd"] == totals
    assert notes.take() == "-d -c -b -a"


@pytest.mark.parametrize(
    ("restart", "after"),
    [("permanent", "crash fail finish"), ("transient", "crash fail"), ("temporary", "")],
)
@pytest.mark.parametrize("end", ["crash", "fail", "finish"])
async def test_restart_kind_says_which_ends_lead_to_a_restart(restart, after, end):
    async with Runtime() as runtime:
        boss = await runtime.spawn(Supervisor({"a": Child(Worker(), 7, restart=restart)}))
        await tell(runtime, "a", 1)
        await tell(runtime, "a", end)
        if end in after:
            assert (await statuses(boss), await total(runtime, "a")) == ({"a": "running"}, 7)
        else:
            assert (await statuses(boss), await runtime.whereis("a")) == ({}, None)


async def test_temporary_child_neither_restarts_its_group_nor_comes_back_with_it():
    notes = Notes()
    children = notes.workers("abc")
    children |= {name: Child(children[name], restart="temporary") for name in "bc"}
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor(children, strategy="one_for_all"))
        await tell(runtime, "c", "crash")
        await tell(runtime, "a", "crash")
        assert notes.take() == "+a +b +c -c -a -b +a"


async def test_earlier_child_that_crashes_during_a_restart_gets_its_own_afterwards():
    notes = Notes()
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor(notes.workers("abc"), strategy="rest_for_one", backoff=1))
        await tell(runtime, "b", "crash")
        await tell(runtime, "a", "crash")
        await asyncio.sleep(3)
        assert notes.take() == "+a +b +c -b -c -a +b +c -c -b +a +b +c"


async def test_only_restarts_within_the_window_count_toward_the_limit():
    notes = Notes()
    async with Runtime() as runtime:
        boss = await runtime.spawn(Supervisor(notes.workers("abc"), max_restarts=2, within=10))
        for name in "ababab":
            await asyncio.sleep(6)
            await tell(runtime, name, "crash")
        notes.clear()
        await tell(runtime, "b", "crash")
        with pytest.raises(TooManyRestarts, match=r"over 2 restarts in 10 s.*'b'.*boom"):
            await boss.result()
        assert (notes.take(), await runtime.whereis("a")) == ("-b -c -a", None)


async def test_escalation_restarts_the_subtree_and_then_ends_the_root():
    notes = Notes()
    inner = Supervisor(notes.workers("ab"), max_restarts=0)
    async with Runtime() as runtime:
        root = await runtime.spawn(Supervisor({"in": inner, **notes.workers("c")}, max_restarts=1))
        a = await runtime.whereis("a")
        await a.cast(5)
        await tell(runtime, "a", "crash")
        assert (notes.take(), await a.call(1)) == ("+a +b +c -a -b +a +b", 1)
        await a.cast("crash")
        with pytest.raises(TooManyRestarts, match=r"of 'in', after TooManyRestarts.*of 'a'"):
            await root.result()
        assert notes.take() == "-a -b -c"


async def test_declared_child_that_cannot_start_uses_up_the_restarts():
    async with Runtime() as runtime:
        boss = await runtime.spawn(Supervisor({"a": Child(Worker(), -1)}))
        with pytest.raises(TooManyRestarts, match="cannot start"):
            await boss.result()


@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all"])
async def test_backoff_doubles_up_to_its_limit_and_starts_over_after_a_good_spell(strategy):
    machine = Supervisor({"a": Worker()}, strategy=strategy, backoff=1, max_wait=4, max_restarts=9)
    async with Runtime() as runtime:
        boss = await runtime.spawn(machine)
        stream, a, waits = boss.stream(), await runtime.whereis("a"), []
        for pause, longest in [(0, 1), (0, 2), (0, 4), (0, 4), (5.1, 1)]:
            await asyncio.sleep(pause)
            crashed = now()
            await a.cast("crash")
            await a.call(0)
            waits.append(now() - crashed)
            assert 0.75 * longest <= waits[-1] <= longest
        told = (each.value async for each in stream if isinstance(each, Emitted))
        for wait in waits:
            notice = await anext(told)
            assert notice == Restarting("a", notice.error, pytest.approx(wait, abs=1e-5))
            assert isinstance(notice.error, Crashed)
        await told.aclose()


async def test_child_keeps_its_id_and_what_it_is_sent_while_down_but_not_its_callers():
    async with Runtime() as runtime:
        boss = await runtime.spawn(Supervisor({"a": Worker(cleanup=1)}, backoff=60))
        a = await runtime.whereis("a")
        id = a.id
        taken = [a.call(each) for each in ("hold", "later", "crash")]
        for error in await asyncio.gather(*taken, return_exceptions=True):
            assert isinstance(error, NotRunning) and "'a' is down" in str(error)
            assert isinstance(error.__cause__, Crashed)
        assert now() == 0
        await a.cast(1)
        await asyncio.sleep(2)
        assert await statuses(boss) == {"a": "restarting"}
        assert await asyncio.gather(a.call(10), a.call(100)) == [11, 111]
        assert a.id == id


async def test_restart_waits_until_the_old_tasks_have_cleaned_up():
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor({"a": Worker(cleanup=3)}))
        await quiet()
        await tell(runtime, "a", "crash")
        assert (await total(runtime, "a"), now()) == (0, 3)


async def test_caller_of_a_child_that_is_given_up_on_does_not_wait_for_its_siblings():
    async with Runtime() as runtime:
        boss = await runtime.spawn(Supervisor({"a": Tidy(), "b": Worker()}, max_restarts=0))
        b = await runtime.whereis("b")
        await b.cast("crash")
        with pytest.raises(NotRunning, match="'b' is over"):
            await b.call(1)
        assert now() == 0
        with pytest.raises(TooManyRestarts):
            await boss.result()


async def test_what_is_no_exception_still_fails_the_caller_and_restarts_the_child():
    def on(self, state, event, data):
        raise asyncio.CancelledError

    def first(self):
        starts.append(self.now)
        return on(self, None, None, None) if len(starts) == 2 else ()

    starts = []
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor({"a": Probe(on, first)}))
        with pytest.raises(NotRunning, match="CancelledError"):
            await (await runtime.whereis("a")).call(1, timeout=1)
        await quiet()
        assert len(starts) == 3


async def test_added_children_join_the_order_and_restart_with_their_own_input():
    notes = Notes()
    kinds = {"sum": Child(Worker("sum", notes.append), 5)}
    async with Runtime() as runtime:
        boss = await runtime.spawn(
            Supervisor(notes.workers("a"), kinds=kinds, strategy="rest_for_one")
        )
        await boss.call(AddChild("x", "sum"))
        await boss.call(AddChild("y", "sum", 9))
        await tell(runtime, "y", 1)
        await tell(runtime, "x", "crash")
        assert notes.take() == "+a +sum +sum -sum -sum +sum +sum"
        assert [await total(runtime, name) for name in await statuses(boss)] == [0, 5, 9]


async def test_child_that_cannot_be_added_is_its_callers_error_and_nothing_more(monkeypatch):
    monkeypatch.setattr("clickpen.core.supervisor.MAX_WORK", 2)
    notes = Notes()
    kinds = {"sum": Worker(), "any": Probe()}
    machine = Supervisor(notes.workers("a"), kinds=kinds, strategy="one_for_all", max_restarts=0)
    async with Runtime() as runtime:
        boss = await runtime.spawn(machine)
        await runtime.spawn(Worker(), 3, name="stranger")
        for order, error, why in [
            (AddChild("a", "sum"), NameTaken, "a child 'a' already"),
            (AddChild("stranger", "sum"), NameTaken, "'stranger' is taken"),
            (AddChild("x", "mus"), ValueError, "not one of the kinds"),
            (AddChild("x", "sum", "one"), TypeError, "as input, not str"),
            (AddChild("x", "any", object()), Unstorable, "the input of 'x'"),
            (AddChild("x", "sum", -1), Crashed, "cannot start"),
            (RemoveChild("x"), NotRunning, "no child 'x'"),
            (RetryChild("a"), Failure, "not parked"),
        ]:
            with pytest.raises(error, match=why):
                await boss.call(order)
        await boss.call(AddChild("x", "sum"))
        with pytest.raises(Overloaded, match="may have 2 children"):
            await boss.call(AddChild("y", "sum"))
        assert await statuses(boss) == {"a": "running", "x": "running"}
        assert (notes.take(), await total(runtime, "stranger")) == ("+a", 3)


async def test_machine_adds_and_removes_children_by_cast(caplog):
    class Hirer(Probe):
        events = AddChild | RemoveChild

    orders = [AddChild("x", "sum"), AddChild("y", "sum"), RemoveChild("x"), AddChild("z", "mus")]
    async with Runtime() as runtime:
        boss = await runtime.spawn(Supervisor(kinds={"sum": Worker()}), name="boss")
        await runtime.spawn(Hirer(first=lambda self: [send(Name("boss"), o) for o in orders]))
        await asyncio.sleep(1)
        assert await statuses(boss) == {"y": "running"}
    assert "does not handle Cast(AddChild)" in caplog.text


@pytest.mark.parametrize("before", [1, "crash"])
async def test_removed_child_is_gone_when_the_reply_comes_and_its_name_is_free(before):
    machine = Supervisor({"a": Worker(cleanup=1)}, kinds={"sum": Worker()}, backoff=60)
    async with Runtime() as runtime:
        boss = await runtime.spawn(machine)
        a = await runtime.whereis("a")
        await tell(runtime, "a", before)
        await asyncio.sleep(2)
        await boss.call(RemoveChild("a"))
        assert (await runtime.whereis("a"), len(asyncio.all_tasks())) == (None, 1)
        with pytest.raises(NotRunning):
            await a.call(0)
        await boss.call(AddChild("a", "sum", 4))
        await asyncio.sleep(100)
        assert await a.call(0) == 4


async def test_orders_wait_for_a_group_restart():
    machine = Supervisor(
        {"a": Worker()}, kinds={"sum": Worker()}, strategy="one_for_all", backoff=4
    )
    async with Runtime() as runtime:
        boss = await runtime.spawn(machine)
        await tell(runtime, "a", "crash")
        await asyncio.gather(boss.call(AddChild("x", "sum")), boss.call(RemoveChild("a")))
        assert now() >= 3 and await statuses(boss) == {"x": "running"}


async def test_unregistered_children_let_one_tree_run_twice():
    machine = Supervisor({"a": Child(Worker(), register=False)})
    async with Runtime() as runtime:
        twins = [await runtime.spawn(machine) for _ in range(2)]
        assert [await statuses(each) for each in twins] == [{"a": "running"}] * 2
        assert await runtime.whereis("a") is None


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: Supervisor([Worker()]), "a dict by name"),
        (lambda: Supervisor({"a": Worker}), "not its class"),
        (lambda: Supervisor({"a": Child(Worker(), "one")}), "as input, not str"),
        (lambda: Supervisor({"": Worker()}), "printable"),
        (lambda: Supervisor(strategy="all"), "one_for_all"),
        (lambda: Supervisor(max_restarts=-1), "negative"),
        (lambda: Supervisor(backoff=-1), "negative"),
        (lambda: Child(Worker(), restart="always"), "permanent"),
        (lambda: Child(Worker(), shutdown="soon"), "seconds"),
        (lambda: Child(Worker(), restart="temporary", resume=True), "cannot resume"),
        (lambda: RemoveChild(["a"]), "a name is"),
    ],
)
def test_bad_declaration_is_refused_where_it_is_written(make, why):
    with pytest.raises((TypeError, ValueError), match=why):
        make()


def test_supervisor_is_drawn():
    assert "running --> restarting" in diagram(Supervisor({"a": Worker()}))


def test_machine_in_place_of_a_kind_is_refused_without_showing_its_fields():
    with pytest.raises(TypeError, match="name of a kind, not a Worker") as caught:
        AddChild("a", Worker("secret"))
    assert "secret" not in str(caught.value)


def test_a_supervisor_makes_no_machine_a_value_that_a_store_could_hold():
    class Keyed(Machine[None, None, None]):
        key: str

    codec = Codec(Supervisor({"a": Probe()}))
    with pytest.raises(Unstorable, match="Keyed, which cannot be stored"):
        codec.dumps(Keyed("a secret"))
