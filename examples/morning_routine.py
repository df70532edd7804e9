"""A developer's morning: unpack, wait for coffee, drink it, and only then answer questions.

Each step is driven by another kind of event: an internal one, a task's end, and a timeout. There is
no list of waiting questions here. `postpone` keeps them, and brings them back in order.

python examples/morning_routine.py
clickpen graph examples/morning_routine.py:Developer
"""

import asyncio
from dataclasses import dataclass

from clickpen import (
    Call,
    Crashed,
    Done,
    Event,
    Internal,
    Machine,
    Next,
    NotRunning,
    Ref,
    Request,
    Runtime,
    Timeout,
    goto,
    internal,
    keep,
    postpone,
    reply,
    state,
    state_timeout,
    task,
)
from clickpen.runtime import Transition


@dataclass(frozen=True)
class Question(Request[str]):
    text: str


@dataclass(frozen=True)
class CoffeeMachine:
    broken: bool = False

    async def brew(self) -> None:
        await asyncio.sleep(0.2)
        if self.broken:
            raise OSError("the coffee machine is broken")


class Developer(Machine[None, int, None]):
    """Its data is the number of questions answered."""

    accepts = Question
    rests = ("working",)
    kitchen: CoffeeMachine = CoffeeMachine()

    def init(self, input: None) -> Next[int]:
        return goto(self.unpacking, internal("unpack_bag"), data=0)

    @state(to=["waiting_for_coffee"])
    def unpacking(self, event: Event, answered: int) -> Next[int]:
        match event:
            case Internal("unpack_bag"):  # it goes ahead of anything from outside
                return goto(self.waiting_for_coffee, task(self.make_coffee))
        return None

    async def make_coffee(self) -> None:
        await self.kitchen.brew()

    @state(to=["drinking"])
    def waiting_for_coffee(self, event: Event, answered: int) -> Next[int]:
        match event:
            case Done():
                return goto(self.drinking, state_timeout(0.2))
            case Call():
                return keep(postpone())
        return None  # there is no plan for a Failed, so that is a crash

    @state(to=["working"])
    def drinking(self, event: Event, answered: int) -> Next[int]:
        match event:
            case Timeout():
                return goto(self.working)
            case Call():
                return keep(postpone())
        return None

    @state
    def working(self, event: Event, answered: int) -> Next[int]:
        match event:
            case Call(Question() as question):
                number = answered + 1
                return keep(reply(question, f"Sure, you are number {number}."), data=number)
        return None


async def ask(developer: Ref[None], text: str) -> None:
    print(f"  asked: {text}")
    try:
        print(f"  answered: {text} {await developer.call(Question(text))}")
    except NotRunning:
        print(f"  no answer: {text}")


async def morning(kitchen: CoffeeMachine) -> None:
    async with Runtime() as runtime:
        developer = await runtime.spawn(Developer(kitchen))
        updates = developer.stream()
        early = asyncio.gather(ask(developer, "Review my patch?"), ask(developer, "Lunch at noon?"))
        try:
            async for update in updates:
                if isinstance(update, Transition) and update.source != update.target:
                    print(f"  {update.event} -> {update.target}")
                    if update.target == "working":
                        break
        except Crashed as crash:
            print(f"  crashed in {crash.state}: {crash.error}")
        await early


async def main() -> None:
    print("Monday")
    await morning(CoffeeMachine())
    print("Tuesday")
    await morning(CoffeeMachine(broken=True))


if __name__ == "__main__":
    asyncio.run(main())
