import asyncio
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytest

from clickpen import (
    Call,
    Cast,
    Crashed,
    Done,
    Guardrail,
    Machine,
    ReAct,
    Runtime,
    emit,
    goto,
    keep,
    reply,
    send,
    spawn,
    state,
    state_timeout,
    task,
    tool,
)
from clickpen.flows import FlowTool
from clickpen.supervision import Name, Supervisor
from clickpen.testing import ScriptedModel, calls, crash_test, replay_run, save_run
from tests.durable.machines import Add, Alarm, Book, Read, Work, doomed, status_is
from tests.stores import sql


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "runs.db"


def about(file="run.json"):
    return [step["about"] for step in json.loads(Path(file).read_text())["steps"]]


def difference(machine, **options):
    with pytest.raises(AssertionError) as raised:
        replay_run("run.json", machine, **options)
    return str(raised.value)


@dataclass(frozen=True)
class Bill:
    cents: int = 0


class Shop(Machine[None, Bill, int]):
    accepts = int | str

    change: str = ""  # what today's code does otherwise
    live: bool = False

    def init(self, input):
        return goto(self.open, data=Bill())

    async def charge(self, cents: int) -> int:
        assert self.live
        return cents

    @state(to=["paying", "closed"])
    def open(self, event, bill):
        change = self.change
        match event:
            case Call(int(cents), caller):
                total = bill.cents + cents
                answer = [reply(caller, total + (change == "reply"))] * (change != "silent")
                return keep(*answer, emit(change == "emit"), data=Bill(total + (change == "data")))
            case Cast("pay") if change == "edge":
                return goto(self.closed)
            case Cast("pay"):
                charge = task(self.charge, bill.cents * (1 + (change == "task")))
                note = send(Name("ledger"), "paid" if change != "send" else "sold")
                return goto(self.paying, charge, note, state_timeout(60 + (change == "timer")))

    @state
    def paying(self, event, bill):
        return self.stop(event.value // (self.change != "crash"))

    @state
    def closed(self, event, bill):
        return None


async def shop_run(store, id=None):
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(Shop(live=True), id="s")
        await ref.call(250, id=id)
        await ref.cast("pay")
        assert await ref.result() == 250


async def test_run_replays_with_no_store_and_no_task(store, db):
    await shop_run(store)
    save_run(store, "s", "deep/run.json")
    assert replay_run("deep/run.json", Shop()).outcome == Done(250)


@pytest.mark.parametrize(
    ("change", "step", "shown"),
    [
        ("data", 2, "Shop, data.cents\n    stored: 250\n    today:  251"),
        ("reply", 2, "the reply to call 1.value\n    stored: 250\n    today:  251"),
        ("silent", 2, "the reply to call 1\n    stored: Done(value=250, key='')\n    today:  (not"),
        ("emit", 2, "emitted[0].value\n    stored: False\n    today:  True"),
        ("edge", 3, "- Shop.open: Cast('pay') -> paying\n    + Shop.open: Cast('pay') -> closed"),
        ("task", 3, "Shop, task charge.args[0]\n    stored: 250\n    today:  500"),
        ("timer", 3, "Shop, state timer.due"),
        ("send", 3, "the message to 'ledger'\n    stored: 'paid'\n    today:  'sold'"),
        ("crash", 4, "ZeroDivisionError"),
    ],
)
async def test_first_step_that_differs_is_shown(db, change, step, shown):
    await shop_run(db)
    save_run(db, "s", "run.json", Shop())
    told = difference(Shop(change))
    assert told.startswith(f"run.json differs at step {step} of 4 (Shop.") and shown in told


@pytest.mark.parametrize("change", ["reply", "silent"])
async def test_reply_that_the_store_has_kept_is_compared_without_the_machine(db, change):
    await shop_run(db, id="first")
    save_run(db, "s", "run.json")
    assert re.search("step 2 of 4.*\n  the reply to call 1", difference(Shop(change)))


async def test_saving_with_code_that_differs_writes_nothing(db):
    await shop_run(db)
    with pytest.raises(AssertionError, match="the run 's' differs at step 2"):
        save_run(db, "s", "run.json", Shop("data"))
    assert not Path("run.json").exists()


async def test_run_that_crashed_shows_that_mended_code_goes_on(db):
    async with Runtime(store=db) as runtime:
        ref = await runtime.spawn(Book(), id="b")
        await ref.cast(Add("poison"))
        with pytest.raises(Crashed):
            await ref.result()
    save_run(db, "b", "run.json", Book())
    mended = Book(poison=lambda item: False)
    assert "step 2 of 2" in difference(mended)
    assert replay_run("run.json", mended, same_until=1).data.items == ("poison",)
    with pytest.raises(ValueError, match="has the steps 1 to 2, not 3"):
        replay_run("run.json", mended, same_until=3)

    async with Runtime(store=db) as runtime:
        assert await (await runtime.retry("b", mended)).call(Read()) == ("poison",)
    save_run(db, "b", "run.json")
    assert "Retried" in about()
    assert replay_run("run.json", mended, same_until=1).data.items == ("poison",)


async def test_restart_hand_over_retry_and_fork(db):
    async def slow(self, name):
        await asyncio.sleep(10)
        return name

    book = Book(slow)
    async with doomed(db) as runtime:
        ref = await runtime.spawn(book, id="b")
        for message in (Work("lost"), Work("again", safe=True), Alarm("late", 500)):
            await ref.cast(message)
        await ref.call(Read())
    async with Runtime(store=db, lease=0.2, machines=[book]) as runtime:
        ref = await runtime.get("b")
        await asyncio.to_thread(ref.call_sync, Read())  # the lease goes by real time
        await ref.cast(Work("handed"))
        await ref.call(Read())
    async with Runtime(store=db, machines=[book]) as runtime:
        await asyncio.sleep(1000)
        await (await runtime.get("b")).cast(Add("poison"))
        await status_is(runtime, "b", "failed")
        items = await (await runtime.retry("b", skip=True)).call(Read())
        assert items[:3] == ("OutcomeUnknown", "handed", "again") and items[3][0] == "late"
        await runtime.store.fork("b", 4, id="copy")
        await asyncio.sleep(1000)
        forked = await (await runtime.get("copy")).call(Read())
    save_run(db, "b", "run.json", book)
    assert {"Handed over", "Retried"} < set(about())
    assert replay_run("run.json", Book()).data.items == items
    save_run(db, "copy", "run.json", book)
    assert about()[0] == "Forked from b at step 4"
    assert replay_run("run.json", Book()).data.items == forked


@tool(idempotent=True, approval=True)
async def refund(order: int) -> str:
    return "paid"


@pytest.mark.in_memory
def test_guarded_agent_with_a_child_replays_wherever_it_crashed(db):
    def desk(system="Be brief."):
        inner = ReAct(
            ScriptedModel(calls(("refund", {"order": 1})), "Paid."), tools=[refund], system=system
        )
        model = ScriptedModel(calls(("clerk", {"input": "Refund 1"})), "Done.")
        return Guardrail(
            ReAct(model, tools=[FlowTool(inner, "clerk", "Refunds.")]), output=[lambda text: None]
        )

    async def scenario(runtime):
        ref = await runtime.spawn(agent, "Help", id="d")
        while not await ref.approvals():
            await asyncio.sleep(1)
        await ref.approve()
        await ref.result()
        save_run(runtime.store._db.label, "d", "run.json", agent)
        return replay_run("run.json", agent).outcome.value.output

    agent = desk()
    assert crash_test(scenario) == "Done."
    assert re.search(
        r"child d~\d+, ReAct.*chain.system\n.*'Be brief.'", difference(desk("Be long."))
    )


async def test_supervised_child_that_crashes_and_is_parked(db):
    tree = Supervisor({"book": Book()})
    async with Runtime(store=db) as runtime:
        await runtime.spawn(tree, id="t")
        book = await runtime.whereis("book")
        await book.call(Add("one"))
        await book.cast(Add("poison"))
        await asyncio.sleep(100)
        await status_is(runtime, "t", "parked")
        await runtime.retry("t", tree, skip=True)
        await asyncio.sleep(100)
        assert await book.call(Add("two")) == 2
    save_run(db, "t", "run.json", tree)
    assert "child t~" in difference(Supervisor({"book": Book(poison=lambda _: False)}))


class Echo(Machine[int, None, int]):
    def init(self, number):
        return self.stop(number)

    @state
    def never(self, event, data):
        return None


class Countdown(Machine[int, int, int]):
    """So many children, one after another, that a turn leaves mail for the next."""

    echo: Echo = Echo()

    def init(self, left):
        return goto(self.counting, spawn(self.echo, left), data=left)

    @state
    def counting(self, event, left):
        return keep(spawn(self.echo, left), data=left - 1) if left else self.stop(0)


def test_turns_that_only_carry_mail_are_told_from_restarts(db, monkeypatch):
    monkeypatch.setattr("clickpen.core.run_tree.MAX_STEPS", 5)

    async def scenario(runtime):
        await (await runtime.spawn(Countdown(), 9, id="c")).result()
        save_run(runtime.store._db.label, "c", "run.json")
        assert len(about()) > 1
        return replay_run("run.json", Countdown()).outcome

    assert crash_test(scenario) == Done(0)


@pytest.mark.in_memory
async def test_pruned_run_replays_from_its_oldest_step(db, monkeypatch):
    monkeypatch.setattr("clickpen.store.row_writer.MIN_CHECKPOINT_CHARS", 1_000)
    async with Runtime(store=db) as runtime:
        ref = await runtime.spawn(Shop(), id="s")
        for _ in range(60):
            await ref.call(1)
        await asyncio.sleep(100)
        await ref.call(1)
        await runtime.store.prune(50)
        oldest = (await runtime.store.history("s"))[0].number
    save_run(db, "s", "run.json")
    assert oldest > 1 and replay_run("run.json", Shop()).data == Bill(61)
    assert f"step {oldest + 1} of 62" in difference(Shop("data"))


def renamed(**fields):
    bill = dataclass(frozen=True)(
        type("Bill", (), {"__annotations__": dict.fromkeys(fields, int), **fields})
    )

    class Shop(Machine[None, bill, int]):
        def init(self, input):
            return goto(self.open, data=bill())

        @state
        def open(self, event, data):
            return None

    return Shop()


async def test_new_field_with_a_default_is_no_difference_and_a_lost_one_is_named(db):
    async with Runtime(store=db) as runtime:
        await runtime.spawn(Shop(), id="s")
        await runtime.store.fork("s", id="copy")
    save_run(db, "s", "run.json")
    assert replay_run("run.json", renamed(cents=0, tip=5)).data.tip == 5
    assert "Bill.cents is stored, but is no longer a field" in difference(renamed(pence=0))
    assert "cannot start it" in difference(Countdown())
    save_run(db, "copy", "run.json")
    with pytest.raises(ValueError, match="no event to replay"):
        replay_run("run.json", Shop())
    with pytest.raises(LookupError, match="no run 'other'"):
        save_run(db, "other", "run.json")


@pytest.mark.in_memory
async def test_step_that_could_not_be_stored_is_said_to_be_so(db):
    class Hoard(Machine[None, list, None]):
        accepts = str

        def init(self, input):
            return goto(self.open, data=[])

        @state
        def open(self, event, data):
            return keep(data=[object()])

    async with Runtime(store=db) as runtime:
        await (await runtime.spawn(Hoard(), id="h")).cast("more")
        await status_is(runtime, "h", "failed")
    save_run(db, "h", "run.json")
    assert re.search("could not be stored.*\n.*same_until=1", difference(Hoard()))


async def test_file_with_a_step_cut_out_is_damaged(db):
    await shop_run(db)
    save_run(db, "s", "run.json")
    lines = Path("run.json").read_text().splitlines(keepends=True)
    Path("run.json").write_text("".join(lines[:2] + lines[3:]))
    with pytest.raises(ValueError, match=r"run.json is damaged: .*step 2 is missing"):
        replay_run("run.json", Shop())


async def test_step_that_lacks_a_part_is_damaged(db):
    await shop_run(db)
    save_run(db, "s", "run.json")
    Path("run.json").write_text(Path("run.json").read_text().replace('"updates"', '"lost"', 1))
    with pytest.raises(ValueError, match=r"run.json is damaged: .*updates"):
        replay_run("run.json", Shop())


class Clocked(Machine[None, tuple[Any, ...], None]):
    """Reads the clock at its start, in the way that `keeps` names."""

    keeps: str
    seconds: float = 60

    def init(self, input):
        kept = {"float": self.now, "datetime": datetime.fromtimestamp(self.now, UTC)}
        timers = [state_timeout(self.seconds)] if self.keeps == "timer" else []
        emits = [emit(self.now)] if self.keeps == "emitted" else []
        return goto(self.idle, *timers, *emits, data=(kept.get(self.keeps),))

    @state
    def idle(self, event, data):
        return None


async def save_with_a_late_first_step(db, machine, lag):
    async with Runtime(store=db) as runtime:
        await runtime.spawn(machine, id="a")
    sql(db, f"UPDATE clickpen_steps SET time = time + {lag} WHERE number = 1")
    save_run(db, "a", "run.json")


@pytest.mark.real_time
@pytest.mark.parametrize("keeps", ["timer", "float", "datetime", "emitted"])
async def test_a_run_that_reads_the_real_clock_at_its_start_is_saved(db, keeps):
    async with Runtime(store=db) as runtime:
        await runtime.spawn(Clocked(keeps), id="a")
    save_run(db, "a", "run.json", Clocked(keeps))
    assert replay_run("run.json", Clocked(keeps)).state == "idle"


@pytest.mark.parametrize("keeps", ["timer", "float", "datetime", "emitted"])
async def test_a_first_step_with_a_late_stored_time_replays(db, keeps):
    await save_with_a_late_first_step(db, Clocked(keeps), 0.003217)
    stored = json.loads(Path("run.json").read_text())["steps"][0]["time"]
    snapshot = replay_run("run.json", Clocked(keeps))
    if keeps == "float":
        assert stored - snapshot.data[0] == pytest.approx(0.003217, abs=1e-6)


@pytest.mark.parametrize(("lag", "seconds"), [(0, 60.5), (0, 59.5), (0, 61), (0.003217, 62)])
async def test_a_changed_timeout_is_not_taken_for_a_late_stored_time(db, lag, seconds):
    await save_with_a_late_first_step(db, Clocked("timer"), lag)
    assert "timer.due" in difference(Clocked("timer", seconds))
