"""Write data/ with the code of release 0.1.0. README.md in the folder above has the command."""

import asyncio
import gzip
import hashlib
import json
import logging
import pickle
import re
import shutil
import tempfile
from pathlib import Path

import clickpen
from clickpen import Runtime
from clickpen.store import Codec, Store
from clickpen.testing import recorded, replay_run, run_virtual, save_run
from tests.clusters import running
from tests.fake_anthropic import FakeAnthropic
from tests.fake_server import Say
from tests.released import interface
from tests.released.test_interface import SERVED
from tests.released.v0_1 import cases, on_temporal, recordings, values
from tests.released.v0_1.cases import CASES, DATA
from tests.released.v0_1.program import Shop
from tests.stores import connect

SOURCE = Path(clickpen.__file__).parent
SOURCE_DIGEST = "7ce80410bbe25db60117bf55ba7fe768446bdae6416d2a0cf9df0aaf6cce5765"


def source_digest():
    files = sorted(path.relative_to(SOURCE).as_posix() for path in SOURCE.rglob("*.py"))
    text = "".join(name + (SOURCE / name).read_text("utf-8") for name in files)
    return hashlib.sha256(text.encode()).hexdigest()


def write_lines(name, lines):
    (DATA / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")


def write_gzip(name, text):
    (DATA / name).write_bytes(gzip.compress(f"{text}\n".encode(), mtime=0))


async def fill(path):
    """Take each run as far as it goes, and leave it in the store."""
    served = {id: case.machine(Shop(case.stall)) for id, case in CASES.items()}
    calls = []

    async def begin(id, case):
        ref = await runtime.spawn(served[id], case.input, id=id)
        for step in case.before:
            await (step(runtime, ref) if callable(step) else ref.cast(step))
        for number, message in enumerate(case.calls):
            calls.append(asyncio.create_task(ref.call(message, id=str(number))))

    async with Runtime(store=path, machines=served, grace=0, lease=600) as runtime:
        await asyncio.gather(*(begin(id, case) for id, case in CASES.items()))
        await asyncio.sleep(8)
    await asyncio.gather(*calls, return_exceptions=True)
    async with Store(path) as store:
        for id, case in CASES.items():
            for message in case.unread:
                await store.send(id, message, machine=served[id])
        assert asyncio.get_running_loop().time() < cases.WRITTEN_BY
        return {
            id: {
                "status": (await store.run(id)).status,
                "states": await cases.states(store, id),
                "history": await cases.history(store, id),
            }
            for id in CASES
        }


def declared_states():
    """Return the states of every built-in machine, as the release declares them."""
    exported = [getattr(clickpen, name) for name in clickpen.__all__]
    classes = [*exported, clickpen.supervision.Supervisor, clickpen.stateless.Server]
    return {
        cls.__name__: list(cls._graph.functions)
        for cls in classes
        if isinstance(cls, type)
        and issubclass(cls, clickpen.Machine)
        and cls not in (clickpen.Machine, clickpen.Table)
    }


def write_runs(path):
    runs, saved = run_virtual(fill(path)), {}
    with connect(path) as db:
        write_gzip("store.sql.gz", "\n".join(db.iterdump()))
    for id, end in run_virtual(cases.carry_on(path)).items():
        assert end["output"] == CASES[id].output, (id, end)
        runs[id]["end"] = end
    for id in cases.SAVED_RUNS:
        save_run(path, id, file := DATA / "saved" / f"{id}.json", cases.machine(id))
        last = replay_run(file, cases.machine(id))
        saved[id] = str(last.state), type(last.outcome).__name__
    expected = {"declared": declared_states(), "saved": saved, "runs": runs}
    write_lines("expected.json", [json.dumps(expected, indent=1)])


def write_recordings():
    script = (
        FakeAnthropic().error(529, "overloaded", retry_after="1"),
        Say("Paying.", (("pay", {"n": 1}),), thinking="Hm."),
        Say("It is\npaid, é."),
        Say('{"text": "paid"}'),
    )
    named = DATA / "recording-named.json"
    with FakeAnthropic(*script) as server, recorded(named, record=True):
        asyncio.run(recordings.ask_named_model(Shop(), server.url))
    named.write_text(re.sub(r"http://[\d.:]+", "the server", named.read_text("utf-8")), "utf-8")
    with recorded(DATA / "recording-own.json", record=True, models=[Shop]):
        asyncio.run(recordings.ask_own_model(Shop()))


def write_values():
    from clickpen.core.errors import OffEdge
    from clickpen.flows.orchestrate import Deeper
    from clickpen.flows.protocol import LimitReached

    private = (
        Deeper(values.CHAIN, 1),
        OffEdge("Notebook", "open", "Cast('go')", ValueError("no edge")),
        LimitReached("a limit", values.CHAIN, values.USAGE),
    )
    codec = Codec(values.everything())
    write_lines("values.jsonl", map(codec.dumps, values.STORED))
    write_lines("private-values.jsonl", map(codec.dumps, private))
    (DATA / "values.pickle").write_bytes(pickle.dumps((values.PICKLED, values.PICKLED_TABLE)))


def write_interface():
    shutil.copy(SOURCE.parents[1] / "tests" / "api.txt", DATA)
    write_lines("cli.txt", interface.command_line())
    write_lines("http.txt", interface.http({id: cases.machine(id) for id in SERVED}))


def main():
    if source_digest() != SOURCE_DIGEST:
        raise SystemExit(f"{SOURCE} is not commit 909939d: see tests/released/README.md")
    logging.getLogger("clickpen").disabled = True  # some runs crash on purpose
    with tempfile.TemporaryDirectory() as folder:
        write_runs(f"{folder}/runs.db")
    write_recordings()
    write_values()
    write_interface()
    with running(**{"limit.historyCount.suggestContinueAsNew": 25}) as cluster:
        text = json.dumps(asyncio.run(on_temporal.record(cluster.address)))
    no_paths = re.sub(r'"stackTrace": "([^"\\]|\\.)*"', '"stackTrace": ""', text)
    write_gzip("temporal.json.gz", no_paths)


if __name__ == "__main__":
    main()
