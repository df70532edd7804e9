from dataclasses import dataclass
from enum import Enum

from clickpen import Cast, Machine, Table, goto, keep, pop_module, push_module, state
from clickpen.testing.coverage import SessionCoverage
from tests.driver import Driver


class Menu(Machine):
    @state(to=["Door.shut"])
    def choosing(self, event, data):
        return goto("shut", pop_module())


class Door(Machine[None, None, None]):
    accepts = str
    menu: Menu = Menu()

    def init(self, input):
        return goto(self.shut)

    @state(to=["shut", "Menu.choosing"])
    def shut(self, event, data):
        return goto("choosing", push_module(self.menu)) if event == Cast("menu") else keep()


class RedDoor(Door):
    pass


@dataclass(frozen=True)
class Floor:
    number: int


class Lift(Machine[None, None, None]):
    accepts = int
    edges = {"parked": [Floor], Floor: [Floor, "parked"]}

    def init(self, input):
        return goto("parked")

    def handle_event(self, state, event, data):
        return goto(Floor(event.message))


class Unused(Lift):
    edges = {"parked": []}


Light, Press = Enum("Light", "OFF ON"), Enum("Press", "UP DOWN")
LIGHT = Table({(Light.OFF, Press.UP): Light.ON, (Light.ON, Press.DOWN): Light.OFF}, Light.OFF)


def test_states_count_for_the_class_that_defines_them_in_every_kind_of_machine():
    census = SessionCoverage([__name__])
    with census.counting():
        door, lift = Driver(RedDoor()), Driver(Lift())
        for message in ("knock", "menu", "back"):
            door.cast(message)
        lift.cast(1)
        lift.cast(2)
        LIGHT.start().transition(Press.UP)
    LIGHT.start(Light.ON).transition(Press.DOWN)  # no longer counted
    census.add_unused()
    assert [" ".join(line.removeprefix(f"{__name__}.").split()) for line in census.table()] == [
        "Machine States Edges Missing",
        "Door 1/1 1/2 shut -> shut",
        "Lift 2/2 2/3 Floor -> parked",
        "Light 2/2 1/2 ON -> OFF",
        "Menu 1/1 1/1",
        "Unused 0/1 0/0 never ran",
        "Total 6/7 5/8",
    ]
