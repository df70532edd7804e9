"""A real worker process, and the test's handle on it.

It is also the desk's web server: requests come over a socket, and die with it. It can be told to
signal itself at a moment that is too short to hit from outside.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import multiprocessing
import os
import signal
import socket
import threading

from clickpen import Runtime
from clickpen.core.errors import Suspended
from clickpen.store import commits, inbox
from clickpen.store.database import Connection, DbThread
from tests.durable import kills_desk
from tests.durable.kills_desk import Journal, desk, tally
from tests.durable.kills_faults import FAULTS

WRITES = {commits.append_and_fetch: "a step", inbox.post: "a message"}
STAGES = ("waits", "is written", "is committed")  # before, inside and after its transaction
MOMENTS = ["work starts", "work ends", *map(" ".join, itertools.product(WRITES.values(), STAGES))]

_processes = multiprocessing.get_context("forkserver")  # so that a start takes milliseconds
_processes.set_forkserver_preload([__name__, "clickpen.runtime.durable", "psycopg", "pytest"])


class Gone(Exception):
    """The worker died before it answered."""


class Worker:
    async def start(self, journal, fault=None):
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = _processes.Process(target=_main, args=(theirs, journal.folder, fault))
            self._process.start()
        self.pid, self._numbers, self._waiting = self._process.pid, itertools.count(), {}
        reader, self._writer = await asyncio.open_connection(sock=ours)
        self.gone = asyncio.create_task(self._listen(reader))
        return self

    async def ask(self, verb, *arguments, **options):
        """Run a method of `_Server`. Gives its result, or its error as `{"error": text}`."""
        if self.gone.done():
            raise Gone
        number = next(self._numbers)
        self._waiting[number] = answer = asyncio.get_running_loop().create_future()
        self._writer.write(json.dumps([number, verb, arguments, options]).encode() + b"\n")
        return await answer

    def signal(self, which):
        if self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, which)

    async def kill(self):
        """Gives the exit code."""
        self.signal(signal.SIGKILL)
        await asyncio.shield(self.gone)
        self._process.join()
        return self._process.exitcode

    async def _listen(self, reader):
        with contextlib.suppress(ConnectionError), contextlib.closing(self._writer):
            while (line := await reader.readline()).endswith(b"\n"):
                number, result = json.loads(line)
                if not (answer := self._waiting.pop(number)).done():
                    answer.set_result(result)
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(Gone())


@contextlib.asynccontextmanager
async def worker_pool(journal, fault=None):
    """Gives a function that starts a worker. None outlives the block."""
    started = []

    async def start(store=None, **options):
        started[:] = [each for each in started if not each.gone.done()]
        started.append(worker := await Worker().start(journal, fault))
        if store:
            assert await worker.ask("open", store, **options) is None
        return worker

    try:
        yield start
    finally:
        await asyncio.gather(*(worker.kill() for worker in started))


class _Server:
    def __init__(self, journal):
        self._journal, self._trap, self._writes = journal, None, set()
        self._renewing = threading.Lock()

    async def open(self, store, **options):
        self._runtime = await Runtime(store=store, machines=[desk, tally], **options).__aenter__()

    async def call(self, run, text):
        while True:
            try:
                return await (await self._runtime.spawn(desk, id=run)).call(text, id=_id_of(text))
            except Suspended:  # The kills have hit one run so often that it looks like their cause.
                await self.retry(run)

    async def start_tally(self):
        await self._runtime.spawn(tally, id="tally")

    async def retry(self, run):
        with contextlib.suppress(ValueError):  # another has retried it
            await self._runtime.retry(run)

    async def cast(self, run, text):
        await (await self._runtime.spawn(desk, id=run)).cast(text, id=_id_of(text))

    async def trap(self, moment, count, which):
        """Send this signal to this process, when the moment has come `count` times."""
        assert moment in MOMENTS
        self._trap = moment, itertools.count(1), count, which

    async def ping(self):
        pass

    def reach(self, moment):
        if (trap := self._trap) and trap[0] == moment and next(trap[1]) == trap[2]:
            self._journal.write("trap", moment=moment)
            # Frozen in a renewal, it would hold SQLite's lock, which is another moment's test.
            outside = trap[3] == signal.SIGSTOP and not moment.endswith("is written")
            with self._renewing if outside else contextlib.nullcontext():
                signal.raise_signal(trap[3])

    def watch_for_moments(self):
        write, transact, commit = self._journal.write, DbThread._transact, Connection.commit

        def writing(what, **facts):
            write(what, **facts)
            self.reach(f"work {what}s")

        def is_renewal():
            return threading.current_thread().name == "clickpen lease"

        def at(stage):
            for what in () if is_renewal() else self._writes:
                self.reach(f"{what} {stage}")

        def transacting(db_thread, jobs):
            if is_renewal():
                with self._renewing:
                    return transact(db_thread, jobs)
            self._writes = {WRITES[job.work] for job in jobs if job.work in WRITES}
            at("waits")
            return transact(db_thread, jobs)

        def committing(db):
            at("is written")
            commit(db)
            at("is committed")

        self._journal.write, DbThread._transact, Connection.commit = (
            writing,
            transacting,
            committing,
        )

    async def serve(self, connection):
        async def handle(number, verb, arguments, options):
            try:
                result = await getattr(self, verb)(*arguments, **options)
            except Exception as error:
                result = {"error": f"{type(error).__name__}: {error}"}
            writer.write(json.dumps([number, result]).encode() + b"\n")

        reader, writer = await asyncio.open_connection(sock=connection)
        async with asyncio.TaskGroup() as handlers:
            with contextlib.suppress(ConnectionError):
                while line := await reader.readline():
                    handlers.create_task(handle(*json.loads(line)))
            os._exit(1)  # the test has gone


class _ToJournal(logging.Handler):
    def emit(self, record):
        kills_desk.journal.write(record.levelname.lower(), text=self.format(record))


def _id_of(text):
    return text.partition(":")[0]


def _main(connection, folder, fault):
    kills_desk.journal = Journal(folder)
    logging.basicConfig(handlers=[_ToJournal()], level=logging.WARNING, force=True)
    if fault:
        FAULTS[fault]()
    server = _Server(kills_desk.journal)
    server.watch_for_moments()
    asyncio.run(server.serve(connection))
