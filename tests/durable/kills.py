"""A storm: customers talk to the desk through two workers, which are killed at random moments.

The seed fixes each customer's messages, each decision, and the kind and delay of each blow. How
these fall together is up to the operating system.
"""

import asyncio
import contextlib
import itertools
import random
import signal
import time
import zlib
from dataclasses import dataclass, field

from benchmarks.proxy import delayed
from clickpen import Decision
from clickpen.store import Store
from tests.durable.kills_desk import Journal
from tests.durable.kills_worker import MOMENTS, Gone, worker_pool

LEASE = 0.2
CUSTOMERS = 10  # at a time
MESSAGES = 4  # in a conversation
TOOLS = ["look"] * 3 + ["charge"] * 3 + ["refund", "helper", "remind"]
FREEZES = 0.2  # for each kill: only a worker that comes back can try to write what it has lost
PATIENCE = 30  # seconds for the conversations to end, once the workers are left in peace


@dataclass
class Record:
    """What was seen from outside. A message is known by its text."""

    journal: Journal
    accepted: dict = field(default_factory=dict)  # by run, in order
    replies: dict = field(default_factory=dict)  # by message: each that its sender had
    decisions: dict = field(default_factory=dict)  # by tag: whether it is approved, and when
    kills: dict = field(default_factory=dict)  # by pid: the exit code
    freezes: list = field(default_factory=list)  # pid and time
    resends: int = 0
    backlog: int = 0  # the casts that the run "tally" has accepted
    stuck: list = field(default_factory=list)


async def storm(store, folder, kills, seed, fault=None, latency=0, backlog=0, rate=0):
    """`latency` is the workers' round trip to PostgreSQL in ms. SQLite has no network to delay."""
    record = Record(Journal(folder))
    if rate:
        (folder / "rate").write_text(str(rate))
    async with contextlib.AsyncExitStack() as stack:
        url = store
        if latency and store.startswith("postgresql:"):
            url = stack.enter_context(delayed(store, latency / 1000)).url
        start = await stack.enter_async_context(worker_pool(record.journal, fault))
        runs = await stack.enter_async_context(Store(store, create=True))
        await _Storm(url, runs, start, record, seed).run(kills, backlog)
    return record


class _Storm:
    def __init__(self, store, runs, start, record, seed):
        self._runs, self._record, self._seed = runs, record, seed
        self._start = lambda: start(store, lease=LEASE)
        self._numbers, self._calm, self._open = itertools.count(), False, set()

    async def run(self, kills, backlog):
        self._workers = [await self._start(), await self._start()]
        if backlog:
            await self._workers[0].ask("start_tally")
            self._open.add("tally")
        async with asyncio.TaskGroup() as group:
            customers = [group.create_task(self._customers()) for _ in range(CUSTOMERS)]
            customers += [group.create_task(self._flood(backlog))] if backlog else []
            manager = group.create_task(self._decide())
            dice = random.Random(self._seed)
            for _ in range(kills - 2):
                if dice.random() < FREEZES:
                    await self._freeze(dice)
                await self._kill(dice)
            # Last, both at once. No later takeover can mend what this one gets wrong.
            await self._victim(dice)
            await asyncio.gather(self._replace(0), self._replace(1))
            self._calm = True
            await asyncio.wait(customers, timeout=PATIENCE)
            self._record.stuck = sorted(self._open)
            for task in (*customers, manager):
                task.cancel()

    async def _victim(self, dice):
        """After a while, one that is at work. If neither is for a second, then either."""
        journal, pids = self._record.journal, [worker.pid for worker in self._workers]
        await asyncio.sleep(dice.uniform(0, 0.4))
        seen, either = len(journal.lines()), dice.randrange(2)
        for _ in range(100):
            if busy := [line["pid"] for line in journal.lines()[seen:] if line["pid"] in pids]:
                return either if pids[either] in busy else 1 - either
            await asyncio.sleep(0.01)
        return either

    async def _kill(self, dice):
        place = await self._victim(dice)
        worker, moment, count = self._workers[place], dice.choice(MOMENTS), dice.randint(1, 3)
        if dice.random() < 0.5:  # the others come from outside, by the clock
            with contextlib.suppress(Gone):
                await worker.ask("trap", moment, count, signal.SIGKILL)
            await asyncio.wait([worker.gone], timeout=1)
        await self._replace(place)

    async def _replace(self, place):
        worker = self._workers[place]
        self._record.kills[worker.pid] = await worker.kill()
        self._workers[place] = await self._start()

    async def _freeze(self, dice):
        worker = self._workers[await self._victim(dice)]
        self._record.freezes.append((worker.pid, time.time()))
        worker.signal(signal.SIGSTOP)
        await asyncio.sleep(LEASE * dice.uniform(1, 5))
        worker.signal(signal.SIGCONT)

    async def _customers(self):
        while not self._calm:
            run = f"c{next(self._numbers)}"
            dice, accepted = random.Random(f"{self._seed} {run}"), []
            self._record.accepted[run] = accepted
            self._open.add(run)
            for number in range(1, MESSAGES + 1):
                rounds = (
                    dice.choices(TOOLS, k=dice.randint(1, 3)) for _ in range(dice.randint(1, 2))
                )
                text = f"{run}m{number}: {', '.join(map(' '.join, rounds))}"
                verb = "cast" if number < MESSAGES and dice.random() < 0.5 else "call"
                places = dice.sample(range(2), dice.choice([1, 1, 2]))  # some click twice
                sends = [self._send(place, verb, run, text) for place in places]
                replies = await asyncio.gather(*sends)
                self._record.replies[text] = [each for each in replies if each is not None]
                self._record.resends += len(places) - 1
                accepted.append(text)
            self._open.remove(run)

    async def _flood(self, size):
        """Send another backlog each time that one has been read."""
        record = self._record
        while (info := await self._runs.run("tally")).status != "failed":
            if info.status == "parked":
                with contextlib.suppress(Gone):
                    await self._workers[0].ask("retry", "tally")
            elif not info.unread and self._calm:
                self._open.remove("tally")
                return
            elif not info.unread:
                numbers = range(record.backlog + 1, record.backlog + size + 1)
                await asyncio.gather(*(self._runs.send("tally", n) for n in numbers))
                record.backlog += size
            await asyncio.sleep(1)

    async def _send(self, place, verb, run, text):
        """Until a worker answers, and never after that."""
        while True:
            worker = self._workers[place]
            if not worker.gone.done():
                with contextlib.suppress(Gone):
                    return await worker.ask(verb, run, text)
                self._record.resends += 1
            place = 1 - place
            await asyncio.sleep(0.005)

    async def _decide(self):
        """From this process, which has no machine. A decision is made once."""
        decided = set()
        while True:
            await asyncio.sleep(0.05)
            for run in await self._runs.runs(status="waiting"):
                for asked in run.approvals:
                    if asked.name != "waive" and asked.id not in decided:
                        decided.add(asked.id)
                        approved = zlib.crc32(f"{self._seed} {asked.key}".encode()) % 4 > 0
                        self._record.decisions.setdefault(asked.key, (approved, time.time()))
                        with contextlib.suppress(LookupError):  # the audit shows what came of it
                            await self._runs.decide(run.id, Decision(approved, by="mo"), asked.id)
