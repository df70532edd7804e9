"""A click pen: what a message does depends on the state that it finds.

python examples/click_pen.py
clickpen graph examples/click_pen.py:Pen
"""

import asyncio
from typing import Literal

from clickpen import Call, Event, Failure, Machine, Next, Runtime, goto, keep, refuse, reply, state


class Pen(Machine[None, int, None]):
    """Its state is where the tip is. Its data is the ink, in lines left to write."""

    accepts = Literal["click", "write", "refill"]
    rests = ("retracted", "extended")
    capacity: int = 2

    def init(self, input: None) -> Next[int]:
        return goto(self.retracted, data=self.capacity)

    @state(to=["extended"])
    def retracted(self, event: Event, ink: int) -> Next[int]:
        match event:
            case Call("click", caller):
                return goto(self.extended, reply(caller, "the tip comes out"))
            case Call("write", caller):
                return keep(refuse(caller, "click first"))
            case Call("refill", caller):
                return keep(reply(caller, "full again"), data=self.capacity)
        return None

    @state(to=["retracted"])
    def extended(self, event: Event, ink: int) -> Next[int]:
        match event:
            case Call("click", caller):
                return goto(self.retracted, reply(caller, "the tip goes in"))
            case Call("write", caller) if ink:
                return keep(reply(caller, f"a fine line, {ink - 1} left"), data=ink - 1)
            case Call("write", caller):
                return keep(refuse(caller, "out of ink"))
            case Call("refill", caller):
                return keep(refuse(caller, "not with the tip out"))
        return None


async def main() -> None:
    until_dry = ["write", "click", "write", "write", "write"]
    and_again = ["refill", "click", "refill", "click", "write"]
    async with Runtime() as runtime:
        pen = await runtime.spawn(Pen())
        for message in until_dry + and_again:
            print(f"{pen.state:<10} {message:<7}", end=" ")
            try:
                print(await pen.call(message))
            except Failure as refusal:
                print("refused:", refusal)


if __name__ == "__main__":
    asyncio.run(main())
