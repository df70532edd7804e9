import asyncio
import json
import subprocess
import sys
from dataclasses import dataclass

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from clickpen import (
    Answer,
    Cast,
    Conversation,
    Crashed,
    Done,
    Failed,
    Guardrail,
    Machine,
    ReAct,
    Runtime,
    Team,
    Timeout,
    ask_user,
    delegate,
    goto,
    keep,
    load_model,
    run,
    state,
    state_timeout,
    task,
    tool,
)
from clickpen.flows import FlowTool
from clickpen.llm import ModelError, ModelUnavailable
from clickpen.otel import instrument, uninstrument
from clickpen.supervision import Child, NameTaken, Supervisor
from clickpen.testing import ScriptedModel, calls
from tests.fake_openai import USAGE, FakeOpenAI, chunk, stream
from tests.flows.shop import Shop
from tests.flows.test_rules import limit
from tests.streamer import PICTURE_DATA, streamer


class Traces(SpanProcessor):
    def __init__(self, **options):
        self.exporter, self.started = InMemorySpanExporter(), 0
        self.provider = TracerProvider(shutdown_on_exit=False, **options)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.provider.add_span_processor(self)
        self.span = self.provider.get_tracer("test").start_as_current_span
        instrument(self.provider)

    def on_start(self, span, parent_context=None):
        self.started += 1

    @property
    def spans(self):
        return sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def lines(self, *kinds):
        """Each span of these kinds with its ancestors. All must have ended, parents too."""
        by_id = {span.context.span_id: span for span in self.spans}
        assert len(by_id) == self.started

        def line(span):
            return f"{line(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return [line(span) for span in self.spans if span.name.startswith(kinds)]

    def text(self):
        return "".join(span.to_json() for span in self.spans)


@pytest.fixture
def traces(monkeypatch):
    monkeypatch.delenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", raising=False)
    yield Traces()
    uninstrument()


@pytest.fixture(params=["memory", "stored"])
def where(request, tmp_path):
    return tmp_path / "runs.db" if request.param == "stored" else None


class Patient(Machine[str, str, str]):
    """Asks its flow again if that fails, and drops it after a minute."""

    flow: Machine

    def init(self, question):
        return goto(self.asking, delegate(self.flow, question), state_timeout(60), data=question)

    @state(to=["leaving"])
    def asking(self, event, question):
        match event:
            case Done(outcome):
                return self.stop(outcome.output)
            case Failed():
                return keep(delegate(self.flow, question))
            case Timeout():
                return goto(self.leaving, task(self.wave))

    @state
    def leaving(self, event, question):
        return self.stop("bye") if isinstance(event, Done) else keep()

    async def wave(self) -> None:
        await asyncio.sleep(1)


def look(word: str) -> str:
    if word == "broken":
        raise OSError("secret trouble")
    return f"secret {word}"


async def test_parents_follow_delegates_and_children_that_run_side_by_side(traces, where):
    def traced(word: str) -> str:
        with traces.span("query"):  # on a thread
            return word

    inner = ScriptedModel(*[calls(("traced", {"word": "a"}))] * 2, "One.", "Two.")
    helper = FlowTool(ReAct(inner, tools=[traced]), "helper", "Helps.")
    outer = ScriptedModel(calls(("helper", {"input": "1"}), ("helper", {"input": "2"})), "Done.")
    with traces.span("request"):
        await run(Patient(ReAct(outer, tools=[helper])), "Go", store=where, id="a")
    agent = "request > invoke_workflow Patient > state asking > invoke_agent ReAct"
    child = f"{agent} > state waiting > execute_tool helper > invoke_agent ReAct"
    assert sorted(traces.lines("chat", "query")) == sorted(
        [f"{agent} > state reasoning > chat ScriptedModel"] * 2
        + [f"{child} > state reasoning > chat ScriptedModel"] * 4
        + [f"{child} > state waiting > execute_tool traced > query"] * 2
    )
    by_id = {span.context.span_id: span for span in traces.spans}
    for span in traces.spans:
        if parent := span.parent and by_id[span.parent.span_id]:
            assert parent.start_time <= span.start_time <= span.end_time <= parent.end_time
    tools = traces.named("execute_tool traced")
    assert len({span.attributes["clickpen.run.id"] for span in tools}) == 2
    ids = [span.attributes["gen_ai.tool.call.id"] for span in traces.named("execute_tool helper")]
    assert ids == [call.id for call in outer.chains[1][1].calls]
    assert {s.attributes.get("clickpen.outcome") for s in traces.spans} == {None, "done"}


async def test_delegate_that_fails_and_one_that_is_dropped_each_end_as_they_did(traces, where):
    model = ScriptedModel(ModelUnavailable("busy"), ModelError("no"), lambda _: asyncio.sleep(999))
    assert await run(Patient(Answer(model)), "Go", store=where) == "bye"
    failed, dropped = traces.named("invoke_agent Answer")
    assert (failed.status.status_code, failed.attributes["error.type"]) == (
        StatusCode.ERROR,
        "ModelError",
    )
    assert (dropped.status.is_ok, dropped.attributes["clickpen.outcome"]) == (True, "stopped")
    errors = [span.attributes["error.type"] for span in traces.named("chat ScriptedModel")]
    assert errors == ["ModelUnavailable", "ModelError", "CancelledError"]
    assert "retrying" in [event.name for span in traces.spans for event in span.events]
    assert traces.lines("task") == ["invoke_workflow Patient > state leaving > task wave"]
    assert dropped.end_time < traces.named("task wave")[0].start_time


async def test_stored_run_goes_on_in_its_own_trace_in_the_next_runtime(traces, store):
    def agent(*lines):
        inner = ReAct(ScriptedModel(*lines), tools=[tool(look, approval=True)])
        return Patient(inner)

    with traces.span("monday"):
        async with Runtime(store=store) as runtime:
            ref = await runtime.spawn(agent(calls(("look", {"word": "a"}))), "Go", id="a")
            while not await ref.approvals():
                await asyncio.sleep(0.1)
    with traces.span("friday"):
        await run(agent("Done."), "Go", store=store, id="a", approve=lambda _: True)
    assert traces.lines("execute_tool") == [
        "monday > invoke_workflow Patient > invoke_workflow Patient > state asking > "
        "invoke_agent ReAct > state waiting > execute_tool look"
    ]
    spans = [span.attributes for span in traces.named("invoke_workflow Patient")]
    assert [(each["clickpen.outcome"], each.get("clickpen.resumed")) for each in spans] == [
        ("unloaded", None),
        ("not_started", None),
        ("done", True),
    ]
    events = [event for span in traces.spans for event in span.events]
    assert [event.name for event in events] == ["approval", "decision", "event"]
    assert events[2].attributes == {"clickpen.event": "Timeout(state)"}


async def test_retried_run_keeps_its_trace_and_a_fork_has_its_own(traces, tmp_path):
    agent = Answer(ScriptedModel(ModelError("down"), "Retried.", "Forked."))
    async with Runtime(store=tmp_path / "runs.db", machines=[agent]) as runtime:
        with pytest.raises(ModelError):
            await (await runtime.spawn(agent, "Go", id="a")).result()
        await (await runtime.retry("a")).result()
        await (await runtime.get(await runtime.store.fork("a", 1))).result()
    failed, retried, forked = (s.context.trace_id for s in traces.named("chat ScriptedModel"))
    assert failed == retried != forked


@dataclass(frozen=True)
class Holding:
    word: str


class Keeper(Machine[None, None, None]):
    accepts = str
    initial = ["empty"]
    edges = {"empty": [Holding], Holding: [Holding]}

    def init(self, input):
        return goto("empty")

    def handle_event(self, state, event, data):
        if event == Cast("crash"):
            raise ValueError("secret crash")
        return goto(Holding(event.message))


async def test_each_life_of_a_supervised_child_has_a_span(traces, where):
    async with Runtime(store=where) as runtime:
        boss = await runtime.spawn(Supervisor({"keeper": Child(Keeper(), resume=False)}))
        for word in ("crash", "fine"):
            await (await runtime.whereis("keeper")).cast(word)
            await asyncio.sleep(2)
        await boss.stop()
    lives = traces.named("invoke_workflow Keeper")
    assert [span.attributes["clickpen.outcome"] for span in lives] == ["failed", "stopped"]
    (line,) = traces.lines("state Holding")
    assert line.startswith("invoke_workflow Supervisor > state ") and line.count(">") == 3


async def secretive():
    wanted = calls(("look", {"word": "secret"}), ("look", {"word": "broken"}))
    agent = ReAct(ScriptedModel(wanted, "A secret \udc80."), tools=[look], system="Keep secrets.")
    await run(agent, "Any secret?")
    async with Runtime() as runtime:
        keeper = await runtime.spawn(Keeper())
        await keeper.cast("secret")
        await keeper.cast("crash")
        with pytest.raises(Crashed):
            await keeper.result()


@pytest.mark.in_memory
async def test_no_content_is_recorded_by_default(traces):
    await secretive()
    assert "secret" not in traces.text().lower()
    kinds = {span.attributes.get("error.type") for span in traces.spans}
    assert kinds == {None, "OSError", "Crashed"}


@pytest.mark.in_memory
async def test_content_is_recorded_on_request_in_the_conventions_form(traces, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    instrument(traces.provider)
    await secretive()
    last = traces.named("chat ScriptedModel")[1].attributes
    asked, called, answered, _ = json.loads(last["gen_ai.input.messages"].encode())
    assert asked == {"role": "user", "parts": [{"type": "text", "content": "Any secret?"}]}
    id = called["parts"][0].pop("id")
    assert called["parts"][0] == {
        "type": "tool_call",
        "name": "look",
        "arguments": {"word": "secret"},
    }
    assert answered["parts"] == [
        {"type": "tool_call_response", "id": id, "response": "secret secret"}
    ]
    assert json.loads(last["gen_ai.system_instructions"])[0]["content"] == "Keep secrets."
    assert json.loads(last["gen_ai.output.messages"].encode())[0]["finish_reason"] == "stop"
    good, bad = sorted(traces.named("execute_tool look"), key=lambda span: not span.status.is_ok)
    assert good.attributes["gen_ai.tool.call.result"] == "secret secret"
    assert bad.status.description == "OSError: secret trouble"


@pytest.mark.real_time
async def test_model_call_outside_any_run_has_the_conventions_attributes(traces):
    said = chunk("stop", content="Hello") | {"id": "chatcmpl-1", "usage": USAGE}
    with FakeOpenAI(stream(said)) as server:
        model = load_model("openai-chat:fake", base_url=server.url, api_key="secret", temperature=1)
        _, chain = await model.ask("Hi")
    (span,) = traces.spans
    assert (span.name, span.kind) == ("chat fake", SpanKind.CLIENT) and chain.usage.input_tokens
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "fake",
        "gen_ai.request.stream": True,
        "gen_ai.request.temperature": 1.0,
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": chain.usage.input_tokens,
        "gen_ai.usage.output_tokens": chain.usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": chain.usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": 3,
        "gen_ai.usage.cache_write.input_tokens": 3,
        "gen_ai.response.id": "chatcmpl-1",
        "gen_ai.response.model": "fake",
        "server.address": "127.0.0.1",
        "server.port": int(server.url.split(":")[2].split("/")[0]),
    }


async def test_conversation_is_named_on_the_spans_of_its_turns(traces, where):
    async with Runtime(store=where) as runtime:
        ref = await runtime.spawn(Conversation(Answer(ScriptedModel("One.", "Two."))), id="ada")
        for word in ("hello", "again"):
            await ref.call(word)
            await asyncio.sleep(10)  # a stored one is unloaded
    assert len(traces.lines("chat")) == 2
    assert {span.attributes["gen_ai.conversation.id"] for span in traces.spans} == {"ada"}
    assert len({span.context.trace_id for span in traces.spans}) == 1


async def test_run_that_is_not_sampled_stays_so_when_it_wakes(traces, tmp_path):
    agent = Conversation(Answer(ScriptedModel("One.")))
    Traces(sampler=sampling.ALWAYS_OFF)
    async with Runtime(store=tmp_path / "runs.db") as runtime:
        await runtime.spawn(agent, id="a")
    instrument(traces.provider)
    async with Runtime(store=tmp_path / "runs.db") as runtime:
        assert await (await runtime.get("a", agent)).call("Hi") == "One."
    assert traces.spans == []


async def test_sampler_that_raises_costs_spans_and_not_the_run(traces, caplog, where):
    class Broken(sampling.StaticSampler):
        def should_sample(self, parent, trace_id, name, *rest):
            assert not name.startswith("state")
            return super().should_sample(parent, trace_id, name, *rest)

    Traces(sampler=Broken(sampling.Decision.RECORD_AND_SAMPLE))
    agent = ReAct(ScriptedModel(calls(("look", {"word": "a"})), lambda c: c[-1].text), tools=[look])
    assert await run(agent, "Go", store=where) == "secret a"
    assert "a span was lost" in caplog.text


def test_nothing_of_an_extra_is_imported_unless_it_is_used():
    script = """
import sys, clickpen, clickpen.cli
from clickpen.testing import ScriptedModel
clickpen.run_sync(clickpen.ReAct(ScriptedModel("Hi")), "Hi")
print({"mcp", "opentelemetry"} & set(sys.modules))
sys.modules["opentelemetry"] = None
import clickpen.otel
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "set()\n" and 'pip install "clickpen[otel]"' in done.stderr


async def test_stored_run_that_cannot_have_its_names_ends_its_span(traces, store):
    async with Runtime(store=store) as runtime:
        with pytest.raises(NameTaken):
            await runtime.spawn(Supervisor({"a": Child(ReAct(ScriptedModel()), "Go")}), name="a")
    assert [span.attributes["clickpen.outcome"] for span in traces.spans] == ["not_started"]


async def test_spans_have_the_cost_and_what_was_sent_after_hooks(traces):
    instrument(traces.provider, content=True)
    await run(streamer(), "Where?")
    chat = traces.named("chat Thinker")[-1].attributes
    assert (chat["clickpen.usage.dollars"], chat["gen_ai.response.model"]) == (0.1, "Thinker")
    assert chat["gen_ai.usage.cache_creation.input_tokens"] == 40
    assert chat["gen_ai.request.temperature"] == 0.25
    assert chat["clickpen.request.tools"] == ("screenshot",)
    assert "Be brief." in chat["gen_ai.system_instructions"]
    file = {"type": "clickpen.file", "mime_type": "image/png", "name": "screen.png"}
    assert json.loads(chat["gen_ai.input.messages"])[-1]["parts"][-1] == file
    (call,) = traces.named("execute_tool screenshot")
    assert "screen.png" in call.attributes["gen_ai.tool.call.result"]
    assert traces.named("invoke_agent ReAct")[0].attributes["clickpen.total_dollars"] == 0.2
    assert PICTURE_DATA not in traces.text()


@pytest.mark.parametrize("content", [False, True])
async def test_a_question_its_answer_and_the_speaker_are_recorded(traces, where, content):
    instrument(traces.provider, content=content)
    triage = ReAct(ScriptedModel(calls(("transfer_to_ops", {}))))
    asking = ScriptedModel(calls(("ask_user", {"question": "Which host?"})), "Done.")
    agents = {"triage": triage, "ops": ReAct(asking, tools=[ask_user])}
    await run(Team(agents, {"triage": ["ops"]}), "Go", answer=lambda _: "tulip", store=where)
    events = {e.name: dict(e.attributes) for span in traces.spans for e in span.events}
    assert events["speaker"] == {"clickpen.speaker": "ops", "clickpen.speaker.after": "triage"}
    assert events["question"]["clickpen.question.id"] == events["answer"]["clickpen.question.id"]
    chats = [span for span in traces.spans if span.name.startswith("chat")]
    assert [span.attributes["clickpen.speaker"] for span in chats] == ["triage", "ops", "ops"]
    if content:
        assert events["question"]["clickpen.question.text"] == "Which host?"
        assert events["answer"]["clickpen.answer.value"] == "tulip"
    else:
        assert "Which host?" not in traces.text() and "tulip" not in traces.text()


@pytest.mark.parametrize("content", [False, True])
async def test_a_verdict_is_an_event_with_the_rules_name(traces, where, content):
    instrument(traces.provider, content=content)
    await run(Guardrail(Shop().agent(), rules=[limit()]), "pay 101", store=where)
    (event,) = [e.attributes for span in traces.spans for e in span.events if e.name == "verdict"]
    assert (event["clickpen.rule"], event["gen_ai.tool.name"]) == ("within_limit", "pay")
    assert event["clickpen.verdict.action"] == "send_back"
    assert event.get("clickpen.verdict.reason") == ("over 100 in all" if content else None)
