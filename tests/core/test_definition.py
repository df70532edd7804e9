from dataclasses import FrozenInstanceError, dataclass
from enum import Enum
from typing import Generic, TypeVar

import pytest

from clickpen import (
    Cast,
    Crashed,
    InvalidTransition,
    Machine,
    goto,
    keep,
    pop_module,
    postpone,
    push_module,
    run,
    state,
)
from clickpen.core import InvalidMachine
from tests.driver import Driver


class Door(Machine[None, None, None]):
    accepts = str
    colour: str = "red"

    def init(self, input):
        return goto(self.shut)

    @state(to=["ajar"])
    def shut(self, event, data):
        return goto(event.message)

    @state(to=["wide"])
    def ajar(self, event, data):
        return goto(event.message)

    @state
    def wide(self, event, data):
        return None


def test_misspelt_edge_is_an_error_when_the_class_is_defined():
    with pytest.raises(InvalidMachine, match=r"Typo.shut .* 'ajra'. Did you mean 'ajar'"):

        class Typo(Door):
            @state(to=["ajra"])
            def shut(self, event, data): ...


def test_unreachable_state_is_reported_at_its_class():
    with pytest.warns(UserWarning, match=r"Lost can never reach \['locked'\]") as caught:

        class Lost(Door):
            @state(to=["shut"])
            def locked(self, event, data): ...

    assert caught[0].filename == __file__


def test_undeclared_edge_crashes_and_says_what_to_add():
    door = Driver(Door())
    door.cast("wide")
    assert "Door.shut cannot go to 'wide': it declares to=['ajar']. Add 'wide'" in str(door.error)
    assert door.state == "shut"


async def test_undeclared_edge_is_raised_as_a_value_error():
    class Skips(Door):
        def init(self, input):
            return goto(self.wide)

    with pytest.raises(InvalidTransition, match="list it in `initial`") as caught:
        await run(Skips())
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, Crashed)


def test_initial_lists_other_states_to_start_in():
    class Open(Door):
        initial = ("shut", "wide")

        def init(self, input):
            return goto(self.wide)

    assert Driver(Open()).state == "wide"


def test_machine_is_frozen_configuration():
    @dataclass(frozen=True)  # needless, and harmless
    class Habitual(Door): ...

    for kind in (Door, Habitual):
        with pytest.raises(FrozenInstanceError):
            kind("blue").colour = "green"


def test_subclass_can_replace_a_state_and_call_the_original():
    class Sticky(Door):
        @state(to=["ajar"])
        def shut(self, event, data):
            return keep() if event == Cast("gently") else super().shut(event, data)

    door = Driver(Sticky())
    door.cast("gently")
    assert door.state == "shut"
    door.cast("ajar")
    assert door.state == "ajar"


async def sleeps(self, event, data): ...


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"wide": state(sleeps)}, "wide is async.*task"),
        ({"__init__": lambda self: None}, "annotated fields"),
        ({"stop": state(lambda self, event, data: None)}, "hides Machine.stop"),
        ({"__annotations__": {"context": str}, "context": ""}, "hides Machine.context"),
        ({"handle_event": lambda self, state, event, data: None}, "choose one way"),
        ({"initial": ["shot"]}, "Did you mean 'shut'"),
        ({"colour": "blue"}, "colour would have no effect"),
        ({"wide": lambda self, event, data: None}, "wide is no state: mark it"),
        ({"wide": state(lambda self, data, event: None)}, "in that order"),
        ({"initial": "shut"}, "is a list"),
        ({"wide": state(runs=["color"])(lambda self, event, data: None)}, "Did you mean 'colour'"),
    ],
)
def test_wrong_declaration_is_named(body, message):
    with pytest.raises(InvalidMachine, match=message):
        type("Wrong", (Door,), body)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda self: postpone(), "as in keep(action)"),
        (lambda self: "ajar", "not str"),
        (lambda self: keep(postpone), "write postpone()"),
        (lambda self: keep([postpone()]), "write *actions"),
        (lambda self: keep(5), "new data goes in data="),
        (lambda self: keep(data=5), "the data of Wrong is None, not int"),
        (lambda self: self.stop(5), "the result of Wrong is None, not int"),
        (lambda self: self.stop(None, postpone()), "may only reply"),
        (lambda self: goto(self.init), "mark it with @state"),
    ],
)
def test_wrong_return_crashes_with_the_right_spelling(returned, message):
    class Wrong(Door):
        @state(to=["ajar"])
        def shut(self, event, data):
            return returned(self)

    door = Driver(Wrong())
    door.cast("go")
    assert message in str(door.error)


T = TypeVar("T")


def test_generic_machine_checks_the_type_that_fills_it():
    class Echo(Machine[T, None, list[T]], Generic[T]):
        def init(self, input):
            return self.stop([input])

        @state
        def never(self, event, data): ...

    class Numbers(Echo[int]): ...

    assert Driver(Numbers(), 1).snapshot.outcome.value == [1]
    with pytest.raises(TypeError, match="Numbers takes int as input, not str"):
        Driver(Numbers(), "one")


class Light(Enum):
    OFF = 0
    ON = 1


@dataclass(frozen=True)
class Dimmed:
    level: int


class Lamp(Machine[None, None, None]):
    accepts = Light | Dimmed
    edges = {Light.OFF: [Light.ON], Light.ON: [Light.OFF, Dimmed], Dimmed: [Dimmed, Light.OFF]}

    def init(self, input):
        return goto(Light.OFF)

    def handle_event(self, state, event, data):
        return goto(event.message)


def test_handle_event_states_are_any_hashable_value_and_edges_hold():
    lamp = Driver(Lamp())
    for target in (Light.ON, Dimmed(5), Dimmed(2)):
        lamp.cast(target)
        assert lamp.state == target
    lamp.cast(Light.ON)
    assert "Lamp.Dimmed(level=2) cannot go to 'ON'" in str(lamp.error)


def test_handle_event_edges_are_checked_when_the_class_is_defined():
    with pytest.raises(InvalidMachine, match="Did you mean 'off'"):
        type("Typo", (Lamp,), {"edges": {"off": ["on"], "on": ["of"]}})
    with pytest.warns(UserWarning, match=r"\['Dimmed'\]"):
        type("Lost", (Lamp,), {"edges": {Light.OFF: [], Dimmed: [Light.OFF]}})


class Weekend(Machine[None, int, None]):
    @state(to=["Week.asleep"])
    def resting(self, event, data):
        return goto("asleep", pop_module(), data=data + 10)


class Week(Machine[None, int, None]):
    accepts = str
    weekend: Weekend = Weekend()

    def init(self, input):
        return goto(self.awake, data=0)

    @state(to=["Weekend.resting"])
    def awake(self, event, data):
        pushed = [push_module(self.weekend)] if event.message == "saturday" else []
        return goto(self.weekend.resting, *pushed, data=data + 1)

    @state
    def asleep(self, event, data): ...


def test_edge_may_name_the_state_of_the_module_that_ends_on_top():
    week = Driver(Week())
    week.cast("saturday")
    assert (week.state, week.data) == ("resting", 1)
    week.cast("alarm")
    assert (week.state, week.data) == ("asleep", 11)


def test_going_to_a_modules_state_without_the_module_crashes():
    week = Driver(Week())
    week.cast("monday")
    assert "Week, the module on top, has no state 'resting'" in str(week.error)


def test_edges_between_modules_are_checked_before_a_run_starts():
    class Typo(Week):
        @state(to=["Weekend.restign"])
        def awake(self, event, data): ...

    class Lost(Week):
        @state
        def nowhere(self, event, data): ...

    with pytest.raises(InvalidMachine, match="Did you mean 'resting'"):
        Driver(Typo())
    with pytest.warns(UserWarning, match=r"\['nowhere'\]"):
        Driver(Lost())
