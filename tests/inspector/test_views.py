"""The JSON that the page receives, tested without a browser."""

import asyncio
import enum
import itertools
import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import pytest

from clickpen import (
    Answer,
    Cast,
    Chain,
    Conversation,
    Done,
    Event,
    Machine,
    Next,
    ReAct,
    Runtime,
    Table,
    goto,
    keep,
    state,
    task,
)
from clickpen.llm import Assistant, ModelError, Reply, ToolCall, ToolResult, Usage, User
from clickpen.serve import Access
from clickpen.serve.inspector import router, timeline
from clickpen.serve.inspector.findings import store_findings
from clickpen.serve.inspector.step_view import diff
from clickpen.store import Store
from clickpen.store.records import view
from clickpen.supervision import Supervisor
from clickpen.testing import ScriptedModel, calls, explore
from examples.weekday_weekend import Person
from tests.cli.command import clickpen, one_line
from tests.inspector.fetching import cast, get, inspecting, latest
from tests.serve.served import (
    REFUND,
    Till,
    add,
    chat,
    ok,
    refused,
    serving,
    settled,
    start,
)
from tests.stores import sql
from tests.streamer import PICTURE_DATA, streamer
from tests.testing.bugs import BUGS

pytestmark = pytest.mark.real_time


def shapes(shape):
    yield shape
    for each in shape.get("nodes", shape.get("boxes", ())):
        yield from shapes(each)


def active(step):
    return [each["text"] for each in shapes(step["diagram"]) if each.get("here")]


def states(step):
    return {each["name"] for each in shapes(step["diagram"]) if "name" in each}


async def test_runs_that_wait_come_first_and_filters_count(store):
    async with serving(chat(REFUND), store) as client:
        for id in ("Old", "100%", "1000"):
            await start(client, id)
        await cast(client, "Refund it", "Old")
        found = await get(client, "runs")
        assert [(run["id"], run["waits"]) for run in found["runs"]] == [
            ("Old", "refund"),
            ("1000", ""),
            ("100%", ""),
        ]
        assert found["statuses"] == {"waiting": 1, "idle": 2}
        idle = await get(client, "runs", status="idle", offset=1)
        assert (idle["total"], idle["states"], len(idle["runs"])) == (2, [["idle", 2]], 1)
        assert (await get(client, "runs", state="working"))["statuses"] == {"waiting": 1}
        for search, ids in {"0%": ["100%"], "oL": ["Old"], "_": [], "'\\!": []}.items():
            assert [run["id"] for run in (await get(client, "runs", search=search))["runs"]] == ids
        refused(await client.get("/inspector/runs", params={"search": "\0"}), 422)


async def test_every_route_is_behind_the_guards_and_keeps_to_the_callers_runs(file):
    def who(request):
        name = request.headers.get("x-user")
        return name and Access(name, may_inspect=name != "guest", may_decide=name == "bob")

    ann, bob = {"x-user": "ann"}, {"x-user": "bob"}
    query = {"run": "ann:a", "step": 1, "first": 1, "number": 0, "request": "ann:a#1"}
    bodies = {"/inspector/cast": add(1), "/inspector/check-edit": {"approval": "a", "text": "{}"}}
    refusals = {"/inspector/check-edit": 403, "/inspector/file": 404}  # Ann may not decide.
    async with serving(Till(), file, authenticate=who) as client:
        await start(client, headers=ann)
        assert [(await get(client, "runs", each))["total"] for each in (ann, bob)] == [1, 0]
        assert (await get(client, "runs", bob))["states"] == []
        assert (await get(client, "about", ann))["may_decide"] is False
        for route in router.routes:
            (method,), path = route.methods, route.path.format(name="main.js")
            body = bodies.get(path)

            async def status(headers, method=method, path=path, body=body):
                sent = await client.request(method, path, params=query, json=body, headers=headers)
                return sent.status_code

            assert await status(ann) in ([refusals[path]] if path in refusals else (200, 202)), path
            assert await status({}) == 401
            assert await status({"x-user": "guest"}) == 403
            assert await status(ann | {"Origin": "http://foreign.test"}) == 403
            if "run" in route.endpoint.__annotations__:
                assert await status(bob) == 404, path
        assert "/inspector" not in (await client.get("/openapi.json", headers=ann)).text


async def test_page_has_a_strict_policy_and_makes_no_markup_from_text(file):
    async with serving(Till(), file) as client:
        policy = (await client.get("/")).headers["content-security-policy"]
        refused(await client.get("/inspector/static/..%2Froutes.py"), 404)
    assert "default-src 'none'" in policy and "trusted-types 'none'" in policy
    assert "unsafe" not in policy
    sources = [each.read_text() for each in Path(timeline.__file__).parent.glob("static/*.js")]
    assert sources and not re.search(r"HTML\b|document\.write|\beval\(", "".join(sources))


async def test_chain_is_the_one_that_the_model_received(file):
    model = ScriptedModel(Reply(Assistant("No"), Usage(1, 10, 2)), Reply(Assistant('{"value": 4}')))
    async with serving(Answer(model, output=int, system="Count."), file) as client:
        await start(client, input="2 + 2?")
        await settled(client)
        entries = await get(client, "steps", run="a", first=1)
        replies = [each for each in entries if each["kind"] == "model"]
        assert [each["tokens"] for each in replies] == [12, 0]
        for count, (entry, sent) in enumerate(zip(replies, model.chains, strict=True), 1):
            chain = (await get(client, "step", run="a", step=entry["number"]))["chain"]
            assert [each["text"] for each in chain["messages"]] == [each.text for each in sent]
            assert (chain["system"], chain["reply"]["text"]) == ("Count.", entry["detail"])
            spent = await get(client, "spent", run="a", step=entry["number"])
            assert (spent["requests"], spent["input_tokens"]) == (count, 10)
        cut = (await latest(client, messages=1))["chain"]
        assert (cut["earlier"], len(cut["messages"])) == (2, 1)


class OwnAgent(Machine[None, None, None]):
    def init(self, input: None) -> Next[None]:
        return goto(self.working, task(self.think, Chain().user("Refund it")))

    async def think(self, chain: Chain) -> Reply:
        return Reply(Assistant("", (ToolCall("1", "refund", "{}"),)))

    async def act(self, call: ToolCall) -> ToolResult:
        return ToolResult(call.id, "paid")

    @state
    def working(self, event: Event, data: None) -> Next[None]:
        match event:
            case Done(Reply(message)):
                return keep(task(self.act, message.calls[0]))
        return keep()


async def test_a_task_is_not_taken_for_a_model_or_a_tool_by_its_arguments_alone(file):
    async with serving(OwnAgent(), file) as client:
        await start(client)
        await settled(client)
        steps = [await get(client, "step", run="a", step=number) for number in (1, 2, 3)]
    assert steps[0]["chains"] == ["As given to think"]
    assert [step["title"] for step in steps] == ["started", "model", "act"]


async def test_failed_turn_is_shown_and_keys_in_errors_are_not(file):
    def fetch() -> str:
        """Fetch it."""
        raise ValueError("GET /?key=abcdefgh12345 failed")

    model = ScriptedModel(calls(("fetch", {})), ModelError("bad key sk-abcdefgh12345"))
    async with serving(Conversation(ReAct(model, tools=[fetch])), file) as client:
        await start(client)
        last = (await cast(client, "Go \N{SNOWMAN}"))["step"]
        told = [await get(client, "step", run="a", step=n) for n in range(1, last + 1)]
        told.append(await get(client, "steps", run="a", first=1))
    ending = {"role": "ending", "status": "failed", "text": "bad key ***"}
    assert told[-2]["chain"]["messages"][-1] == ending
    assert "key=*** failed" in str(told) and "abcdefgh" not in str(told)


async def test_steps_read_the_same_from_any_bookmark_and_after_pruning(file, monkeypatch):
    monkeypatch.setattr("clickpen.store.row_writer.MIN_CHECKPOINT_CHARS", 2_000)
    monkeypatch.setattr("clickpen.serve.inspector.stats.BATCH_SIZE", 4)
    async with serving(chat(*["Hello " * 30] * 12), file) as client:
        await start(client)
        for number in range(12):
            last = (await cast(client, f"Message {number}"))["step"]
    assert sql(file, "SELECT count(*) FROM clickpen_steps WHERE whole = 1")[0][0] > 1

    async def read(numbers):
        async with inspecting(file) as client:
            first = (await get(client, "run", run="a"))["first"]
            found = {n: await get(client, "step", run="a", step=n) for n in numbers if n >= first}
            refused(await client.get("/inspector/step?run=a&step=99"), 404)
            return found, await get(client, "steps", run="a", first=first)

    whole, entries = await read(range(1, last + 1))
    monkeypatch.setattr(timeline, "BOOKMARK_INTERVAL", 3)
    assert await read(range(last, 0, -1)) == (whole, entries)
    assert len(whole[last]["chain"]["messages"]) == 24

    async with Runtime(store=file) as runtime:
        await runtime.store.prune(0)
    kept, rest = await read(range(1, last + 1))
    assert 0 < len(kept) < last and rest[1:] == entries[1 - len(rest) :]
    assert kept[last]["chain"] == whole[last]["chain"]


async def test_inspecting_runs_nothing_and_draws_what_was_seen_without_the_machine(file):
    machine = chat(REFUND)
    async with serving(machine, file) as client:
        await start(client)
        step = (await cast(client, "Refund it"))["step"]
    async with inspecting(file) as client:
        seen = await get(client, "step", run="a", step=step)
        refused(await client.post("/inspector/cast?run=a", json={"message": "Hi"}), 409)
    async with inspecting(file, Conversation=machine) as client:
        declared = await get(client, "step", run="a", step=step)
        refused(await client.post("/inspector/cast?run=a", json={"type": "Timeout"}), 422)
        ok(await client.post("/inspector/cast?run=a", json={"message": "Hi"}), 202)
        await asyncio.sleep(0.2)
        run = await get(client, "run", run="a")
    assert (run["step"], run["unread"]) == (step, 1)
    assert active(seen) == active(declared) == ["working", "approving"]
    assert states(seen) == {"idle", "working", "reasoning", "calling_tools", "approving"}
    assert states(declared) > states(seen) | {"summarizing", "formatting"}
    assert [(each["kind"], each["flow"]) for each in seen["pending"]["items"]] == [
        ("approval", "ReAct")
    ]


@dataclass(frozen=True)
class Counting:
    count: int


class Counter(Machine[None, None, None]):
    accepts = str
    edges = {("off", 0): [Counting], Counting: [Counting]}

    def init(self, input: None) -> Next[None]:
        return goto(("off", 0))

    def handle_event(self, current, event: Event, data: None) -> Next[None]:
        return goto(Counting(len(event.message))) if isinstance(event, Cast) else None


async def test_children_modules_and_states_of_any_value_are_active(file):
    counter = Counter()
    tree = Supervisor({"a": counter, "b": Supervisor({"c": counter}), "d": Person()})
    async with Runtime(store=file) as runtime:
        await runtime.spawn(tree, id="a")
        await (await runtime.whereis("c")).cast("four")
        await (await runtime.whereis("d")).call(date(2030, 1, 5))
    async with inspecting(file, Supervisor=tree) as client:
        step = await latest(client)
    assert active(step) == ["running", "('off', 0)", "running", "Counting", "relaxing"]


async def test_nothing_in_a_diagram_overlaps_with_every_flow_open(file, tmp_path, monkeypatch):
    from tests.inspector.desk import desk, provide

    monkeypatch.chdir(tmp_path)
    async with serving(desk, file, provide=provide) as client:
        await start(client)
        keys, step = set(), await latest(client)
        while closed := {s["key"] for s in shapes(step["diagram"]) if s.get("open") is False}:
            step = await latest(client, open=",".join(keys := keys | closed))
            for shape in shapes(step["diagram"]):
                inside = shape.get("nodes", shape.get("boxes", ()))
                for each in inside:
                    assert 0 <= each["x"] <= shape["w"] - each["w"]
                    assert 0 <= each["y"] <= shape["h"] - each["h"]
                for a, b in itertools.combinations(inside, 2):
                    if a.get("indent") and not b["open"]:  # which may share its line of titles
                        a = a | {"y": a["y"] + 24, "h": a["h"] - 24}
                    gaps = [
                        (p[at] + p[size] <= q[at])
                        for p, q in ((a, b), (b, a))
                        for at, size in ("xw", "yh")
                    ]
                    assert any(gaps), (a, b)
    assert len(keys) == 7


async def test_of_a_huge_machine_only_the_states_nearby_are_drawn(file):
    place = enum.Enum("Place", [f"P{n}" for n in range(1_000)])
    move = enum.Enum("Move", ["ON"])
    ring = {(place(n), move.ON): place(n % 1_000 + 1) for n in range(1, 1_001)}
    async with serving(Table(ring, initial=place.P0), file) as client:
        await start(client)
        step = await latest(client)
    assert states(step) == {"P998", "P999", "P0", "P1", "P2"}
    assert step["diagram"]["title"] == "Table (part of 1,000 states and 1,000 edges)"


@pytest.mark.in_memory
@pytest.mark.parametrize("name", {kind: name for name, (_, kind, _) in BUGS.items()}.values())
async def test_each_kind_of_finding_has_its_trace_as_steps(file, name):
    scenario = BUGS[name][0](False)
    finding = explore(scenario).findings[0]
    async with Store(file, create=True) as store:
        await store_findings(store, scenario, [finding])
    async with inspecting(file, **{type(scenario.machine).__name__: scenario.machine}) as client:
        run = await get(client, "run", run=f"1-{finding.kind}")
        steps = [await get(client, "step", run=run["id"], step=n + 1) for n in range(run["step"])]
    assert [each["title"] for each in steps] == [each.event for each in finding.trace]
    assert run["error"].startswith(f"At step {len(steps)}, {finding.message}")
    assert (steps[-1]["kind"], steps[-1]["ending"]) == ("error", "failed")
    assert steps[-1]["highlights"]["items"][0]["text"].startswith(finding.message)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (1, True, [("", "1", "True")]),
        ({"Cart": {"n": 1, "m": 2}}, {"Cart": {"n": 1, "m": 3}}, [("m", "2", "3")]),
        ([1, 2, 3], [2, 3], [("[0]", "1", None)]),
        ({"tuple": [1, 1]}, {"tuple": [1, 1, 1]}, [("[2]", None, "1")]),
        ({"dict": {"a": 1}}, {"dict": [["a", 1], [2, 2**70]]}, [("[2]", None, str(2**70))]),
        ({"A": {"n": 1}}, {"B": {"n": 1}}, [("", "A(n=1)", "B(n=1)")]),
    ],
)
def test_changes_name_the_part_that_changed(old, new, expected):
    assert list(diff(old, new)) == expected


def test_command_does_not_make_a_store_to_look_at(tmp_path):
    done = clickpen("inspect", "--store", "typo.db", "--port", 0, cwd=tmp_path)
    assert "there is no store typo.db" in one_line(done, 1)
    assert list(tmp_path.iterdir()) == []


async def test_steps_show_what_was_sent_after_hooks_with_cost_and_attachments(file):
    async with serving(streamer(), file) as client:
        await start(client, input="Where?")
        last = (await settled(client))["step"]
        steps = [await get(client, "step", run="a", step=n) for n in range(1, last + 1)]
        assert (await get(client, "spent", run="a", step=last))["dollars"] == 0.2
    assert steps[0]["chains"][0] == "Before any hooks"
    _, reply = (step for step in steps if step["kind"] == "model")
    assert reply["chains"][:2] == ["As the model received it", "Before any hooks"]
    assert (reply["chain"]["system"], reply["dollars"]) == ("Be brief.", 0.1)
    assert reply["chain"]["facts"][:3] == ["model Thinker", "tools: screenshot", "temperature=0.25"]
    (picture,) = reply["chain"]["messages"][-1]["files"]
    assert (picture["name"], picture["size"], picture["picture"]) == ("screen.png", 300, True)
    (result,) = (step for step in steps if step["title"] == "screenshot")
    assert result["detail"].startswith("taken") and PICTURE_DATA not in str(steps)
    assert any(change["path"].startswith("chain.memory") for change in result["changes"]["items"])


async def test_a_summary_is_titled_as_one_and_counted(file):
    def read() -> str:
        return "word " * 600

    def line(chain):
        said = calls(("read", {})) if len(model.chains) < 4 else Assistant("Done.")
        is_summary = chain[0].text.startswith("Summarise")
        return Reply(Assistant("Short.") if is_summary else said, Usage(1, models=("m" * 200,)))

    model = ScriptedModel(*[line] * 9)
    async with serving(ReAct(model, tools=[read], summarize_at=1_500), file) as client:
        await start(client, input="Read")
        last = (await settled(client))["step"]
        steps = [await get(client, "step", run="a", step=n) for n in range(1, last + 1)]
        assert (await get(client, "spent", run="a", step=last))["requests"] == len(model.chains)
    summary = next(step for step in steps if step["title"] == "summary")
    assert summary["chain"]["messages"][0]["text"].startswith("Summarise")


def test_values_from_before_a_field_was_added_get_its_default():
    counts = {"requests": 1, "input_tokens": 2, "output_tokens": 3, "cached_tokens": 0}
    assert view(Usage, {"@Usage": counts}).dollars is None
    result = {"call_id": "c", "text": "ok", "error": False}
    for tag in ("@ToolResult", "OwnResult"):
        assert view(User | Assistant | ToolResult, {tag: result}) == ToolResult("c", "ok")
