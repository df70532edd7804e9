"""A worker process with a short lease: `python -m tests.temporal.worker ADDRESS FOLDER`."""

import asyncio
import os
import sys
from pathlib import Path

from clickpen.temporal import TemporalRuntime
from tests.durable.machines import Book
from tests.inspector.desk import desk, provide


async def charge(self, name):
    with Path(sys.argv[2], "charges").open("a") as charges:
        charges.write(f"{os.getpid()}\n")
    await asyncio.Event().wait()


async def main():
    async with TemporalRuntime(
        sys.argv[1], machines=[desk, Book(charge)], lease=2, provide=provide
    ):
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
