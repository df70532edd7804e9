import copy
import dataclasses
import pickle
import re
import subprocess
import sys
from enum import Enum, Flag, IntEnum, StrEnum
from http import HTTPMethod, HTTPStatus
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickpen import (
    Cast,
    Dropped,
    InvalidTransition,
    Machine,
    Runtime,
    Table,
    delegate,
    diagram,
    emit,
    goto,
    keep,
    push_module,
    run,
    send,
    spawn,
    state,
)
from clickpen.core import InvalidMachine
from clickpen.runtime import Transition
from clickpen.store import Codec
from tests.cli.command import clickpen
from tests.driver import Driver
from tests.test_docs import execute

ROOT = Path(__file__).parents[2]

Door = Enum("Door", "SHUT OPEN LOCKED BROKEN PAINTED")
Act = Enum("Act", "PUSH PULL LOCK KICK KNOCK")
ROWS = {
    (Door.SHUT, Act.PULL): Door.OPEN,
    (Door.SHUT, Act.LOCK): Door.LOCKED,
    (Door.SHUT, Act.KICK): Door.OPEN,
    (Door.OPEN, Act.PUSH): Door.SHUT,
    (Door.LOCKED, Act.KICK): Door.BROKEN,
    (Door.BROKEN, Act.KICK): Door.BROKEN,
}
DOOR = Table(ROWS, initial=Door.SHUT)
REFUSAL = "Door.SHUT does not allow Act.PUSH: it allows Act.PULL, Act.LOCK, Act.KICK"

Level = IntEnum("Level", "LOW HIGH", start=0)
Key = IntEnum("Key", "DOWN UP", start=0)
LIFT = Table({(Level.LOW, Key.UP): Level.HIGH, (Level.HIGH, Key.DOWN): Level.LOW}, Level.HIGH)
Bits = Flag("Bits", "A B")


def test_cursor_follows_the_table_and_leaves_other_cursors_alone():
    door, other = DOOR.start(), DOOR.start()
    assert (door.state, door.allowed) == (Door.SHUT, (Act.PULL, Act.LOCK, Act.KICK))
    assert door.transition(Act.PULL) is Door.OPEN
    assert (door.state, door.allowed, other.state) == (Door.OPEN, (Act.PUSH,), Door.SHUT)
    with pytest.raises(AttributeError):
        door.state = Door.LOCKED


def test_refusal_names_the_state_the_event_and_what_was_allowed():
    door = DOOR.start()
    with pytest.raises(InvalidTransition) as caught:
        door.transition(Act.PUSH)
    assert isinstance(caught.value, ValueError)
    assert (str(caught.value), door.state) == (REFUSAL, Door.SHUT)
    with pytest.raises(InvalidTransition, match=r"it allows no event$"):
        DOOR.start(Door.PAINTED).transition(Act.PUSH)


@pytest.mark.parametrize("event", [0, False, Level.LOW, "DOWN", None, [], Key, "x" * 10_000])
def test_only_a_member_of_the_enum_is_an_event(event):
    lift = LIFT.start()
    with pytest.raises(InvalidTransition, match="must be a member of Key") as caught:
        lift.transition(event)
    assert lift.state is Level.HIGH and len(str(caught.value)) < 200


@pytest.mark.parametrize("wrong", [0, Key.DOWN, "LOW", []])
async def test_only_a_member_of_the_enum_is_a_state_to_start_in(wrong):
    with pytest.raises(TypeError, match=r"Level\(value\)"):
        LIFT.start(wrong)
    async with Runtime() as runtime:
        with pytest.raises(TypeError, match=r"Table takes Level \| None as input"):
            await runtime.spawn(LIFT, wrong)


async def test_run_refuses_a_table_since_it_would_never_return():
    with pytest.raises(TypeError, match=r"never ends: use table\.start"):
        await run(DOOR)


async def test_a_member_that_is_false_is_a_state_like_any_other():
    assert LIFT.start(Level.LOW).state is LIFT.start().transition(Key.DOWN) is Level.LOW
    async with Runtime() as runtime:
        assert (await runtime.spawn(LIFT, Level.LOW)).state is Level.LOW
        assert await (await runtime.spawn(LIFT)).call(Key.DOWN) is Level.LOW


def test_one_enum_may_be_both_states_and_events_but_its_text_is_neither():
    Stage = StrEnum("Stage", "DRAFT LIVE")
    post = Table({(Stage.DRAFT, Stage.LIVE): Stage.LIVE}, initial=Stage.DRAFT).start()
    with pytest.raises(InvalidTransition, match="does not allow 'live'"):
        post.transition("live")
    assert post.transition(Stage.LIVE) is Stage.LIVE


def test_an_alias_is_its_member_and_a_named_combination_is_a_state():
    Mode = Flag("Mode", {"NONE": 0, "READ": 1, "VIEW": 1, "WRITE": 2, "BOTH": 3})
    rows = {(Mode.NONE, Act.PUSH): Mode.VIEW, (Mode.READ, Act.PUSH): Mode.READ | Mode.WRITE}
    table = Table(rows, initial=Mode.NONE)
    assert (table.unreachable, table.dead_ends) == ((Mode.WRITE,), (Mode.WRITE, Mode.BOTH))
    assert "VIEW" not in diagram(table)


@pytest.mark.parametrize(
    ("rows", "initial", "said"),
    [
        (list(ROWS.items()), Door.SHUT, "a table is a dict"),
        ({}, Door.SHUT, "at least one transition"),
        (ROWS, "SHUT", "in initial, the state 'SHUT' is no member of an enum"),
        (ROWS, Door, "is no member of an enum"),
        (ROWS, Level.LOW, "the state Door.SHUT is no Level, as initial is"),
        ({Door.SHUT: {Act.PULL: Door.OPEN}}, Door.SHUT, "the key Door.SHUT is no (state, event)"),
        ({(Door.SHUT, Act.PULL, 1): Door.OPEN}, Door.SHUT, "is no (state, event)"),
        ({(Act.PULL, Door.SHUT): Door.OPEN}, Door.SHUT, "the state comes first"),
        ({(Door.SHUT, "pull"): Door.OPEN}, Door.SHUT, "the event 'pull' is no member of an enum"),
        ({(Door.SHUT, Act.PULL): None}, Door.SHUT, "in (Door.SHUT, Act.PULL): None, the state"),
        (ROWS | {(Door.OPEN, Key.UP): Door.SHUT}, Door.SHUT, "one enum of events"),
        ({(Level.LOW, Key.UP): Key.UP}, Level.LOW, "the state Key.UP is no Level"),
        ({(Level.LOW, Key.UP): 1}, Level.LOW, "the state 1 is no member"),
        ({(Bits.A, Act.PULL): Bits.A | Bits.B}, Bits.A, "combination of flags"),
        ({(Door.SHUT, Bits(0)): Door.OPEN}, Door.SHUT, "combination of flags"),
    ],
)
def test_bad_table_is_refused_with_its_cause(rows, initial, said):
    with pytest.raises(InvalidMachine, match=re.escape(said)):
        Table(rows, initial=initial)


def test_nothing_changes_a_table():
    rows = dict(ROWS)
    table = Table(rows, initial=Door.SHUT)
    rows.clear()
    assert table.transitions == ROWS and diagram(table) == diagram(DOOR)
    assert table.start().transition(Act.PULL) is Door.OPEN
    with pytest.raises(TypeError):
        table.transitions[Door.SHUT, Act.PUSH] = Door.OPEN
    with pytest.raises(dataclasses.FrozenInstanceError):
        table.initial = Door.OPEN


def test_reports_unreachable_states_and_dead_ends():
    assert (DOOR.unreachable, DOOR.dead_ends) == ((Door.PAINTED,), (Door.BROKEN, Door.PAINTED))
    locked = dataclasses.replace(DOOR, initial=Door.LOCKED)
    assert locked.unreachable == (Door.SHUT, Door.OPEN, Door.PAINTED)
    assert (LIFT.unreachable, LIFT.dead_ends) == ((), ())


def test_copies_go_their_own_way_and_a_pickle_works_in_another_process():
    door = DOOR.start(Door.LOCKED)
    for twin in (copy.copy(door), copy.deepcopy(door)):
        assert (twin.transition(Act.KICK), door.state) == (Door.BROKEN, Door.LOCKED)
    table = Table({(HTTPStatus.GONE, HTTPMethod.PUT): HTTPStatus.CREATED}, initial=HTTPStatus.OK)
    code = "import pickle, sys; c = pickle.load(sys.stdin.buffer); print(c.transition(*c.allowed))"
    sent = pickle.dumps(table.start(HTTPStatus.GONE))
    assert subprocess.check_output([sys.executable, "-c", code], input=sent).strip() == b"201"


@given(
    st.dictionaries(
        st.tuples(st.sampled_from(Door), st.sampled_from(Act)), st.sampled_from(Door), min_size=1
    ),
    st.sampled_from(Door),
    st.lists(st.sampled_from(Act), max_size=10),
)
def test_cursor_and_stored_run_both_do_what_the_dict_says(rows, now, events):
    table = Table(rows, initial=now)
    cursor, run = table.start(), Driver(table)
    for event in events:
        assert cursor.allowed == tuple(e for s, e in rows if s is now)
        run.call(event)
        answer = run.answers[run.calls]
        if (now, event) in rows:
            now = rows[now, event]
            assert cursor.transition(event) is answer is now
        else:
            with pytest.raises(type(answer), match=re.escape(str(answer))):
                cursor.transition(event)
        assert cursor.state is run.state is now
        assert now not in table.unreachable


async def test_spawned_table_answers_refuses_and_carries_on(caplog):
    async with Runtime() as runtime:
        door, lift = await runtime.spawn(DOOR), await runtime.spawn(LIFT)
        with pytest.raises(InvalidTransition, match=REFUSAL):
            await door.call(Act.PUSH)
        await door.cast(Act.KNOCK)
        await door.info(Act.PULL)
        await door.cast(Act.LOCK)
        assert await door.call(Act.KICK) is await door.call(Act.KICK) is Door.BROKEN
        with pytest.raises(TypeError, match=r"it accepts Key\. Send a member of that enum"):
            await lift.call(Level.LOW)
        await door.stop()
        assert (door.partial, lift.state) == (Door.BROKEN, Level.HIGH)
    assert "Table.SHUT does not handle Cast(KNOCK)" in caplog.text


class House(Machine):
    accepts = str
    door: Table = DOOR
    lift: Table = LIFT

    def init(self, input):
        return goto(self.home, delegate(self.door, input), spawn(self.lift, None))

    @state(to=["away"], runs=["door", "lift"])
    def home(self, event, data):
        match event:
            case Cast("lock"):
                return keep(send("door", Act.LOCK))
            case Cast("down"):
                return keep(send("lift", Key.DOWN))
            case Cast("leave"):
                return goto(self.away)

    @state
    def away(self, event, data):
        if isinstance(event, Dropped):
            return self.stop(event.partial)


async def test_tables_are_a_delegate_and_a_child_of_another_machine():
    async with Runtime() as runtime:
        house = await runtime.spawn(House(), Door.OPEN)
        updates = house.stream()
        assert await house.call(Act.PUSH) is Door.SHUT
        with pytest.raises(InvalidTransition, match=REFUSAL):
            await house.call(Act.PUSH)
        await house.cast("lock")
        await house.cast("down")
        async for update in updates:
            if isinstance(update, Transition) and update.target is Level.LOW:
                assert str(update) == "Table.HIGH: Cast(DOWN) -> LOW"
                break
        await house.cast("leave")
        assert await house.result() is Door.LOCKED


def test_cast_that_a_delegate_does_not_allow_goes_outward():
    class Listening(House):
        accepts = Act

        @state(to=["away"])
        def home(self, event, data):
            return keep(emit(event.message))

    run = Driver(Listening())
    run.cast(Act.KNOCK)
    run.cast(Act.PULL)
    assert run.emitted == [Act.KNOCK]


def test_table_is_a_module_that_leaves_other_messages_unhandled():
    class Porch(Machine):
        accepts = str
        edges = {Door.SHUT: []}
        door: Table = DOOR

        def init(self, input):
            return goto(Door.SHUT, push_module(self.door))

        def handle_event(self, state, event, data): ...

    run = Driver(Porch())
    run.call("hello")
    run.call(Act.PULL)
    assert "does not handle" in str(run.answers[1]) and run.answers[2] is Door.OPEN


def test_codec_keeps_equal_members_of_different_enums_apart():
    text = Codec(LIFT).dumps([Level.LOW, Key.DOWN, 0])
    assert text == '[{"Level":"LOW"},{"Key":"DOWN"},0]'
    assert list(map(type, Codec(House()).loads(text))) == [Level, Key, int]


def test_edges_are_labelled_with_their_events():
    assert [line.strip() for line in diagram(DOOR).splitlines()] == [
        "stateDiagram-v2",
        'state "PAINTED" as PAINTED',
        "[*] --> SHUT",
        "SHUT --> OPEN: PULL, KICK",
        "SHUT --> LOCKED: LOCK",
        "OPEN --> SHUT: PUSH",
        "LOCKED --> BROKEN: KICK",
        "BROKEN --> BROKEN: KICK",
    ]
    assert "home_lift_HIGH --> home_lift_LOW: DOWN\n" in diagram(House())


@pytest.mark.parametrize("name", ["a\n[*] --> b", "<b>%%{x}%%", "a: b; c", "NEW_DIRECTION"])
def test_names_of_events_stay_text(name):
    (event,) = Enum("Odd", [name])
    drawn = diagram(Table({(Level.LOW, event): Level.HIGH}, initial=Level.LOW))
    assert re.fullmatch(r"    LOW --> HIGH: ([\w -]|#\d+;)+", drawn.splitlines()[-1])
    assert not re.search(r"(?i)direction\s", drawn)


def test_command_draws_a_table():
    done = clickpen("graph", f"{ROOT / 'examples/agent_table.py'}:table")
    assert (done.returncode, done.stderr) == (0, "")
    assert "    ERROR --> IDLE: RESET\n" in done.stdout


def test_manual_has_the_real_diagram(tmp_path):
    page = ROOT / "docs/tables.md"
    drawn = diagram(execute(page, tmp_path)["orders"])
    assert f"```mermaid\n{drawn}```" in page.read_text("utf-8")
