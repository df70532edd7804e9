"""A store that the release wrote opens on both databases, and each of its runs goes on."""

import asyncio
import gzip
import json
import re

import pytest

from clickpen import Runtime, diagram
from clickpen.store import Store
from tests.released.v0_1 import cases
from tests.released.v0_1.cases import CASES, DATA
from tests.stores import connect

pytestmark = pytest.mark.in_memory

DUMP = gzip.decompress((DATA / "store.sql.gz").read_bytes()).decode()
EXPECTED = json.loads((DATA / "expected.json").read_text("utf-8"))

# No run is in flight in these states between two commits, so they are pinned in stored history.
ENDS_AT_ONCE = "its zero timeout ends the run in the step that enters it"
PASSED_THROUGH = {
    "Answer.done": ENDS_AT_ONCE,
    "Budget.done": ENDS_AT_ONCE,
    "Guardrail.done": ENDS_AT_ONCE,
    "Orchestrate.done": ENDS_AT_ONCE,
    "ReAct.done": ENDS_AT_ONCE,
    "Reflect.done": ENDS_AT_ONCE,
    "Router.done": ENDS_AT_ONCE,
    "Budget.stopping": "its internal event fails the run in the step that enters it",
    "Conversation.steering": "its zero timeout returns to `working` in the step that enters it",
    "Conversation.stopping": "its internal event ends the turn in the step that enters it",
}


@pytest.fixture
def released(store):
    with connect(store) as db:
        getattr(db, "executescript", db.execute)(DUMP)
    return store


def expected(part):
    return {id: run[part] for id, run in EXPECTED["runs"].items()}


async def test_every_run_goes_on_to_its_result(released):
    ends = await cases.carry_on(released)
    assert ends == expected("end")
    assert {id: end["output"] for id, end in ends.items()} == {
        id: case.output for id, case in CASES.items()
    }


async def test_every_run_is_listed_with_its_snapshots_and_history(released):
    async with Store(released) as store:
        assert {run.id: run.status for run in await store.runs()} == expected("status")
        assert {id: await cases.states(store, id) for id in CASES} == expected("states")
        assert {id: await cases.history(store, id) for id in CASES} == expected("history")


async def test_forks_go_on_from_the_last_step_and_from_an_earlier_one(released):
    await asyncio.sleep(cases.WRITTEN_BY)
    served = {id: cases.machine(id) for id in ("react-flow-tool", "orchestrate-merging")}
    async with Runtime(store=released, machines=served) as runtime, asyncio.timeout(300):
        last = await runtime.get(await runtime.store.fork("react-flow-tool"))
        early = await runtime.get(await runtime.store.fork("orchestrate-merging", 2))
        assert (await cases.approved(runtime, last)).output == "refund 200 ok"
        assert (await early.result()).output == "(re: a + re: b)"


@pytest.mark.parametrize("name", EXPECTED["declared"])
def test_every_released_state_is_pinned_and_still_declared(name):
    runs = [run for id, run in EXPECTED["runs"].items() if id.startswith(f"{name.lower()}-")]
    in_flight = [run for run in runs if run["status"] not in ("done", "failed")]
    resting = {re.search(r": (\w+)", run["states"][0])[1] for run in in_flight}
    history = "\n".join(step for steps in expected("history").values() for step in steps)
    drawn = diagram(cases.machine(next(id for id in CASES if id.startswith(name.lower()))))
    for state in EXPECTED["declared"][name]:
        assert (state in resting) != (f"{name}.{state}" in PASSED_THROUGH), state
        assert state in resting or f"| {name}.{state}: " in history, state
        assert re.search(rf"(?m)^    (\S.*\W)?{state}\b", drawn), state


def test_the_store_has_what_is_easily_lost():
    for text in (
        '"clickpen.stateless.server:Life"',
        '"clickpen.stateless.directives:Stop"',
        '"@Doubt"',
        '"@Routed"',  # a postponed call
        '"@Timer"',
        'INSERT INTO "clickpen_names"',
        'INSERT INTO "clickpen_watches"',
    ):
        assert text in DUMP
