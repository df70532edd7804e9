"""A crash, a restart, and an escalation.

    app                 one_for_one
      archive
      crawler           one_for_one, and gives up on a second restart in a minute
        browser
        scraper         crashes on a bad page

python examples/supervised.py
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any

from clickpen import (
    Action,
    Call,
    Crashed,
    Done,
    Event,
    Failed,
    Machine,
    Next,
    NotRunning,
    Runtime,
    emit,
    goto,
    keep,
    reply,
    state,
)
from clickpen.runtime import Emitted, Update
from clickpen.supervision import Restarting, Supervisor


class Service(Machine[None, int, None]):
    """Counts the pages that it has served since it started."""

    accepts = str
    name: str

    def init(self, input: None) -> Next[int]:
        return goto(self.serving, emit(f"{self.name} starts"), data=0)

    @state
    def serving(self, event: Event, pages: int) -> Next[int]:
        match event:
            case Call("bad"):
                raise ValueError("cannot parse the page")
            case Call(page, caller):
                return keep(reply(caller, f"{page}, page {pages + 1} of this life"), data=pages + 1)
        return None

    def terminate(self, outcome: Done | Failed, state: Any, pages: int) -> list[Action]:
        match outcome:
            case Failed(Crashed(error=error)):
                return [emit(f"{self.name} crashes: {error}")]
        return [emit(f"{self.name} stops")]


crawler = Supervisor(
    {"browser": Service("browser"), "scraper": Service("scraper")}, max_restarts=1, within=60
)
app = Supervisor({"archive": Service("archive"), "crawler": crawler})


async def narrate(updates: AsyncIterator[Update], until: str) -> None:
    """Print what the tree has emitted. A supervisor's stream has its children's updates too."""
    async for update in updates:
        match update:
            case Emitted(Restarting(name, error)):
                print(f"  restarting {name}, after {type(error).__name__}")
            case Emitted(text):
                print(f"  {text}")
                if text == until:
                    return


async def main() -> None:
    async with Runtime() as runtime:
        updates = (await runtime.spawn(app)).stream()
        print("Start, in order")
        await narrate(updates, until="scraper starts")
        scraper = await runtime.whereis("scraper")  # one reference serves for all its lives
        assert scraper
        print("  got", await scraper.call("home"))
        print("  got", await scraper.call("about"))

        for title in ("A crash, and a restart", "One crash too many, and an escalation"):
            print(title)
            try:
                await scraper.call("bad")
            except NotRunning:
                print("  the caller gets NotRunning")
            await narrate(updates, until="scraper starts")
            print("  got", await scraper.call("news"))

    print("Shutdown, in reverse")
    await narrate(updates, until="archive stops")


if __name__ == "__main__":
    logging.getLogger("clickpen").setLevel(logging.ERROR)  # each crash is a warning, with traceback
    asyncio.run(main())
