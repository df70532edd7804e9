"""What the timeline's rows and a step's details say, tested without a browser."""

import asyncio

import pytest

from clickpen import Runtime
from clickpen.serve.inspector.findings import store_findings
from clickpen.store import Store
from clickpen.supervision import Child, Supervisor
from clickpen.testing import explore
from tests.inspector.fetching import cast, get, inspecting
from tests.inspector.troubles import RUNS, Gate, line_of
from tests.serve.served import ok, serving, settled, start
from tests.testing.bugs import BUGS

pytestmark = pytest.mark.real_time

DIVISION = "ZeroDivisionError: integer division or modulo by zero"
FAILURES = {
    "budget": ["turn failed: the budget of 1 requests is spent"],
    "guard": ["turn failed: the output was blocked: it names a kettle"],
    "block": ["turn failed: the tool call was blocked: not theirs"],
    "model": ["model request failed: busy", "turn failed: bad"],
    "rule_crash": [
        f"the rule misspelt failed on look_up_order: KeyError: 'limit' ({line_of('return {}[')})"
    ],
    "tool": [
        f"look_up_order failed: KeyError: 2 ({line_of('}[order]')})",
        "nope did not run: There is no tool called 'nope'. The tools are: look_up_order.",
    ],
    "timeout": ["fetch timed out: did not finish in 0.001 s"],
    "crash": [f"crashed: {DIVISION} ({line_of('1 // 0')})"],
    "child": [f"halver: crashed: {DIVISION} ({line_of('6 // input')})"],
    "helper": ["helper: model request failed: no"],
}
WORDS = {
    "ask": "model: calls look_up_order · the rule own_orders asks for approval of look_up_order: "
    "it is old · look_up_order waits for approval",
    "send_back": "model: calls look_up_order · the rule own_orders sends back look_up_order: "
    "Ask first.",
    "route": "choose: routed to orders",  # It was emitted behind a guardrail's gate.
    "team": "transfer_to_billing: The conversation is now with billing. · "
    "billing takes over from triage",
    "memory": "add: added · memory is now Cart(items=1)",
    "question": "cast: Red · answers the question",
    "summary": "summary: A summary of the conversation so far:\nShort.",
    "refused": "refused: More · a turn is running: send this again when it has ended",
    "interrupted": "cast: More · a later message interrupted the turn",
}


def text(row):
    return ": ".join(filter(None, (row["child"], row["title"], row["detail"])))


async def rows_of(client, run="a"):
    return await get(client, "steps", run=run, first=1)


@pytest.mark.parametrize("name", FAILURES)
async def test_a_failure_is_an_error_row_with_its_cause(run, name):
    async with await run(name) as client:
        failed = [row for row in await rows_of(client) if row["kind"] == "error"]
        found = await get(client, "failures", run="a", step=failed[0]["number"])
        spent = await get(client, "spent", run="a", step=failed[-1]["number"])
    assert list(map(text, failed)) == FAILURES[name]
    following = failed[1]["number"] if failed[1:] else None
    assert found == {"count": len(failed), "position": 1, "previous": None, "next": following}
    assert spent["failed_requests"] == {"model": 2, "helper": 1}.get(name, 0)


@pytest.mark.parametrize("name", ["budget", "crash", "helper"])
async def test_a_row_from_an_older_version_has_the_cause_without_the_line(run, name, monkeypatch):
    monkeypatch.setattr("clickpen.runtime.commit_builder.problems_in", lambda *_: [])
    async with await run(name) as client:
        failed = [text(row) for row in await rows_of(client) if row["kind"] == "error"]
        assert (await get(client, "failures", run="a", step=1))["count"] == 1
    assert failed == [line.partition(" (troubles")[0] for line in FAILURES[name]]


@pytest.mark.parametrize("name", WORDS)
async def test_what_a_feature_did_is_told_in_words_and_is_no_failure(run, name):
    async with await run(name) as client:
        rows = await rows_of(client)
    assert WORDS[name] in map(text, rows)
    assert "error" not in [row["kind"] for row in rows]


async def test_a_message_that_was_not_handled_says_what_became_of_it(run):
    async with await run("unhandled") as client:
        assert [(row["kind"], text(row)) for row in await rows_of(client)][1:] == [
            ("ignored", "ignored: sing · Gate.shut does not handle Cast('sing')"),
            ("ignored", "cast: wave · changed nothing"),
            ("postponed", "postponed: walk"),
            ("postponed", "postponed: walk"),
            ("message", "cast: open"),
        ]


async def test_a_cancel_and_a_stop_are_no_failures(file):
    async with serving(RUNS["ask"][0](), file) as client:
        await start(client)
        await cast(client, "Go")
        ok(await client.post("/runs/a/cast", json={"type": "CancelTurn", "message": {}}), 202)
        await settled(client)
        await client.post("/runs/a/cancel")
        last = await get(client, "step", run="a", step=(await settled(client))["step"])
        assert "cancel: the turn was cancelled" in map(text, await rows_of(client))
        assert (await get(client, "failures", run="a", step=1))["count"] == 0
    assert last["ending"] == "stopped"


@pytest.mark.parametrize("resume", [True, False])
async def test_a_supervised_childs_crash_is_one_failure_with_its_file_and_line(file, resume):
    async with Runtime(store=file) as runtime:
        ref = await runtime.spawn(Supervisor({"gate": Child(Gate(), resume=resume)}), id="a")
        await (await runtime.whereis("gate")).cast("kick")
        await asyncio.wait_for(ref.stop(), 30)
    async with inspecting(file) as client:
        (row,) = (row for row in await rows_of(client) if row["kind"] == "error")
        step = await get(client, "step", run="a", step=row["number"])
    crash = step["highlights"]["items"][0]
    assert (row["child"], crash["text"]) == ("gate", DIVISION)
    assert crash["crash"] == "Gate.shut crashed on Cast('kick')"
    assert crash["location"].endswith(line_of("1 // 0"))


@pytest.mark.in_memory
async def test_a_broken_invariant_has_the_values_that_it_read(file):
    scenario = BUGS["double charge"][0](False)
    async with Store(file, create=True) as store:
        await store_findings(store, scenario, explore(scenario).findings[:1])
    async with inspecting(file) as client:
        assert (await get(client, "run", run="1-invariant"))["error"] == (
            "At step 2, the invariant charged_once is broken. It read: started('charge') = 2"
        )
