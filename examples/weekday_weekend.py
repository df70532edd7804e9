"""One process, two ways of life: it pushes the day's module, which pops itself on the alarm.

A module brings its own states and its own answers to the same messages. The process, its mailbox
and its data stay the same throughout.

python examples/weekday_weekend.py
clickpen graph examples/weekday_weekend.py:Person
"""

import asyncio
from datetime import date
from typing import Literal

from clickpen import (
    Call,
    Event,
    Machine,
    Next,
    Runtime,
    goto,
    keep,
    pop_module,
    push_module,
    reply,
    state,
)


class Weekday(Machine[None, int, None]):
    @state(to=["Person.waking"])
    def working(self, event: Event, coins: int) -> Next[int]:
        match event:
            case Call("plans", caller):
                return keep(reply(caller, f"earn 3 coins, to have {coins + 3}"), data=coins + 3)
            case Call("alarm", caller):
                return goto("waking", pop_module(), reply(caller, "up at once"))
        return None


class Weekend(Machine[None, int, None]):
    @state(to=["Person.waking"])
    def relaxing(self, event: Event, coins: int) -> Next[int]:
        match event:
            case Call("plans", caller) if coins >= 2:
                return keep(reply(caller, f"spend 2 coins, to have {coins - 2}"), data=coins - 2)
            case Call("plans", caller):
                return keep(reply(caller, "a walk, which is free"))
            case Call("alarm", caller):
                return goto("waking", pop_module(), reply(caller, "up, with a groan"))
        return None


class Person(Machine[None, int, None]):
    """It only tells what kind of day it is. Its data, which the modules share, is its coins."""

    accepts = date | Literal["plans", "alarm"]
    rests = ("waking",)
    weekday: Weekday = Weekday()
    weekend: Weekend = Weekend()

    def init(self, input: None) -> Next[int]:
        return goto(self.waking, data=0)

    @state(to=["Weekday.working", "Weekend.relaxing"])
    def waking(self, event: Event, coins: int) -> Next[int]:
        match event:
            case Call(date() as today, caller) if today.isoweekday() <= 5:
                return goto(self.weekday.working, push_module(Weekday), reply(caller, "a weekday"))
            case Call(date(), caller):
                return goto(self.weekend.relaxing, push_module(Weekend), reply(caller, "weekend!"))
        return None


async def main() -> None:
    async with Runtime() as runtime:
        person = await runtime.spawn(Person())
        for today in (date(2027, 1, day) for day in range(8, 12)):
            print(f"{today:%A}: {await person.call(today)}")
            for message in ("plans", "alarm"):
                print(f"  {person.state}, {message}: {await person.call(message)}")
            print(f"  back to {person.state}")


if __name__ == "__main__":
    asyncio.run(main())
