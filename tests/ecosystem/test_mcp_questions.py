"""A server's elicitation, as a question that waits."""

import asyncio
import json
import os
import signal
import sys
from dataclasses import replace

import pytest
from mcp import MCPError, types
from mcp.server.mcpserver import Context
from pydantic import BaseModel

from clickpen import Budget, Conversation, Guardrail, Question, ReAct, Runtime, run, tool
from clickpen.core.questions import UserAnswer
from clickpen.flows import CancelTurn, Rewrite
from clickpen.llm import Assistant, Reply, ToolCall, ToolResult
from clickpen.mcp import MCPTools
from clickpen.mcp.elicitation import _plain, _question, _response
from clickpen.rules import Past, rule
from clickpen.store import Store
from clickpen.testing import Driver, ScriptedModel, calls
from tests.cli.conftest import cli  # noqa: F401
from tests.durable.test_audit import findings
from tests.ecosystem.conftest import OFFICE, speak_2025, told, until
from tests.ecosystem.test_spans import traces  # noqa: F401
from tests.serve.served import ok, refused, serving, settled, start
from tests.serve.test_agui import Thread, quick_polls  # noqa: F401
from tests.serve.test_questions import resume

pytestmark = pytest.mark.real_time

BOOK = "book", {"who": "Ann"}


def echo(chain):
    return chain[-1].text


def agent(tools, *wanted, **fields):
    return ReAct(ScriptedModel(calls(*wanted or [BOOK]), echo), tools=[*tools], **fields)


async def asked(ref, count=1):
    async with asyncio.timeout(30):
        while len(questions := await ref.questions()) < count:
            await asyncio.sleep(0.01)
    return questions


@pytest.mark.parametrize("over", ["stdio", "http"])
async def test_each_of_many_runs_gets_its_own_question(protocol, over, request):
    server = OFFICE if over == "stdio" else request.getfixturevalue("http_office").url
    answers = {"Ann": "Red", "Bob": "blue", "Cy": None}
    async with MCPTools(server, elicitation=True) as tools, Runtime() as runtime:
        refs = {w: await runtime.spawn(agent(tools, ("book", {"who": w})), "Go") for w in answers}
        for who, ref in refs.items():
            (question,) = await asked(ref)
            assert (question.name, question.text) == ("book", f"Which room for {who}?")
            assert question.choices == ["red", "blue"]
        with pytest.raises(ValueError, match="one of: red, blue"):
            await refs["Ann"].answer("green")
        for who in reversed(answers):
            await refs[who].answer(answers[who])
        outputs = [(await ref.result()).output for ref in refs.values()]
    assert outputs == ["Ann: red", "Bob: blue", "Cy: decline"]


async def test_two_calls_of_a_reply_ask_at_once(protocol, http_office, traces):  # noqa: F811
    def shout(result):
        return replace(result, text=result.text.upper())

    async with MCPTools(http_office.url, elicitation=True) as tools, Runtime() as runtime:
        machine = agent(tools, BOOK, ("book", {"who": "Bob"}), after_tool=[shout])
        ref = await runtime.spawn(machine, "Go")
        for question in await asked(ref, 2):
            await ref.answer("red" if "Ann" in question.text else "blue", question.id)
        chain = (await ref.result()).chain
    assert [m.text for m in chain if isinstance(m, ToolResult)] == ["ANN: RED", "BOB: BLUE"]
    assert all(span.status.is_ok for span in traces.named("execute_tool book"))


async def test_a_question_outside_its_calls_response_is_refused_if_two_could_own_it(
    http_office, monkeypatch
):
    speak_2025(monkeypatch)
    inside, left = [], []

    @http_office.tool()
    async def loose(ctx: Context) -> str:
        inside.append(1)
        await until(lambda: len(inside) >= 2)
        form = {"type": "object", "properties": {}}
        try:
            return (await ctx.session.elicit_form("Sure?", form)).action
        except MCPError as error:
            left.append(1)
            await until(lambda: len(left) == 2)
            return str(error)

    # The server drops what it sends before the client has opened its stream for such messages.
    transports = http_office.session_manager._server_instances.values()
    async with MCPTools(http_office.url, elicitation=True) as tools:
        await until(lambda: any("_GET_stream" in each._request_streams for each in transports))
        both = await asyncio.gather(*(told(tools, ("loose", {})) for _ in range(2)))
        (alone,) = await told(tools, ("loose", {}), answer=lambda question: "yes")
    assert all("cannot tell which call" in result.text for (result,) in both)
    assert alone.text == "accept"


async def test_a_server_that_dies_while_its_question_waits(protocol):
    async with MCPTools(OFFICE, elicitation=True) as tools, Runtime() as runtime:
        (pid,) = await told(tools, ("pid", {}))
        await asked(ref := await runtime.spawn(agent(tools), "Go"))
        os.kill(int(pid.text), signal.SIGTERM)
        await until(lambda: not tools._connection._sessions)
        await ref.answer("red")
        said = (await ref.result()).output
    assert ("Invalid or expired requestState" if protocol == "2026" else "may or may not") in said


async def test_a_cancelled_turn_takes_its_question_with_it(http_office):
    async with MCPTools(http_office.url, elicitation=True) as tools, Runtime() as runtime:
        model = ScriptedModel(calls(BOOK), "Hello.")
        ref = await runtime.spawn(Conversation(ReAct(model, tools=[*tools])))
        await ref.cast("Go")
        await asked(ref)
        await ref.call(CancelTurn())
        assert await ref.call("red") == "Hello." and http_office.booked == []


async def test_a_call_asks_twice_and_a_form_gets_its_defaults(protocol, http_office):
    def answer(question):
        return "red" if question.choices else '{"guests": 3, "hours": 1.5}'

    async with MCPTools(http_office.url, elicitation=True) as tools:
        (result,) = await told(tools, ("celebrate", {"who": "Ann"}), answer=answer)
    assert (type(result), result.text) == (ToolResult, "red 3 1.5 True")


async def test_at_the_deadline_the_server_is_told_that_nobody_answered(protocol, http_office):
    async with MCPTools(http_office.url, elicitation=0.01) as tools, Runtime() as runtime:
        ref = await runtime.spawn(agent(tools), "Go")
        assert (await ref.result()).output == "Ann: cancel"
        assert not tools._connection._held


async def test_nobody_is_asked_by_default_or_outside_an_agent(protocol, http_office):
    async with MCPTools(http_office.url, only=["book"]) as tools:
        (result,) = await told(tools, BOOK)
    assert result.error and "elicitation" in result.text.lower()
    async with MCPTools(http_office.url, only=["book"], elicitation=True) as (book,):

        async def wrapped() -> str:
            return await book.run('{"who": "Ann"}')

        assert await wrapped() == "Ann: cancel"
        assert (await told([book, wrapped], ("wrapped", {})))[0].text == "Ann: cancel"


async def test_an_answer_after_a_restart(protocol, http_office, tmp_path):
    """A server of 2026 needs nothing but the store. An older one's call is lost, and not resent."""
    store = tmp_path / "runs.db"
    async with (
        MCPTools(http_office.url, elicitation=True) as tools,
        Runtime(store=store) as runtime,
    ):
        await asked(await runtime.spawn(agent(tools), "Go", id="a"))
    async with MCPTools(http_office.url, elicitation=True) as tools:
        later = ReAct(ScriptedModel(echo), tools=[*tools])
        said = await run(later, "Go", store=store, id="a", answer=lambda question: "blue")
    if protocol == "2026":
        assert (said, http_office.booked) == ("Ann: blue", [("Ann", "blue")])
    else:
        assert "may or may not" in said and http_office.booked == []


async def test_a_held_call_is_given_up_some_time_after_its_run_has_stopped(
    http_office, monkeypatch
):
    speak_2025(monkeypatch)
    async with MCPTools(http_office.url, elicitation=True) as tools, Runtime() as runtime:
        await asked(ref := await runtime.spawn(agent(tools), "Go"))
        await ref.stop()
        connection = tools._connection
        (hold,) = connection._held.values()
        connection._loop.call_soon_threadsafe(hold.expiry._callback)
        await until(lambda: not connection._sessions)
        assert hold.call.task.cancelled() and not connection._held


@pytest.mark.parametrize(("answer", "said"), [("yes", "paid"), ("no", "did not go to")])
async def test_a_page_to_visit_is_a_question_of_yes_or_no(http_office, monkeypatch, answer, said):
    speak_2025(monkeypatch)
    texts = []
    async with MCPTools(http_office.url, elicitation=True) as tools:
        (result,) = await told(
            tools, ("pay_online", {}), answer=lambda question: texts.append(question.text) or answer
        )
    assert said in result.text
    assert texts == ["Pay. Open https://pay.example/1 and answer yes when you have finished."]


async def test_no_clock_runs_while_a_question_waits_and_a_kill_never_repeats_the_call(http_office):
    async with MCPTools(http_office.url, elicitation=True) as tools:
        book = next(iter(tools))
        machine = agent(tools)
        question = await machine._toolset.run(call_of(BOOK), None, "", ())
    for cut_off in Driver.restart, lambda driver: driver.advance(1):
        driver = Driver(Budget(agent([book]), seconds=100), "Go")
        driver.finish("ask_model", Reply(Assistant(calls=(call_of(BOOK), call_of(BOOK, "2")))))
        driver.finish(driver.tasks[0], question)
        driver.advance(30)
        driver.restart()
        driver.advance(1_000)
        assert [q.key for q in driver.questions] == ["1"] and not driver.tasks
        driver.answer("red")
        driver.advance(59)
        assert [task.task.method for task in driver.tasks] == ["resume_tool"]
        cut_off(driver)
        assert [result.status for result in driver.requests[-1][-2:]] == ["unknown"] * 2


def call_of(wanted, id="1"):
    return ToolCall(id, wanted[0], json.dumps(wanted[1]))


async def test_guards_check_the_answer_and_rules_see_one_call(http_office, tmp_path):
    def no_red(text: str):
        return Rewrite("***") if text == "red" else None

    seen, whys = [], []

    @rule("whoami")
    def note(past: Past):
        seen.append([(call.name, call.status, call.result) for call in past.calls("book")])

    def answer(question: Question):
        whys.append(question.why)
        return "blue" if question.why else "red"

    async with MCPTools(http_office.url, elicitation=True) as tools:
        model = ScriptedModel(calls(BOOK), calls(("whoami", {})), "Done.")
        guarded = Guardrail(ReAct(model, tools=[*tools]), input=[no_red], rules=[note])
        await run(guarded, "Go", answer=answer, store=tmp_path / "runs.db")
    assert whys == ["", "answer with one of: red, blue"]
    assert seen[-1] == [("book", "done", "Ann: blue")]
    seen.clear()
    async with Store(tmp_path / "runs.db") as store:
        assert await findings(store, [note]) == []
    assert seen == [[("book", "done", "Ann: blue")]]


async def test_a_question_and_an_approval_wait_side_by_side(http_office):
    @tool(approval=True)
    def spend() -> str:
        return "spent"

    async with MCPTools(http_office.url, elicitation=True) as tools, Runtime() as runtime:
        for first in ("answer", "approve"):
            machine = agent([*tools, spend], BOOK, ("spend", {}), start_early=True)
            await asked(ref := await runtime.spawn(Budget(machine, seconds=600), "Go"))
            steps = [lambda: ref.answer("red"), ref.approve]
            for step in steps if first == "answer" else steps[::-1]:
                await step()
            chain = (await ref.result()).chain
            assert [m.text for m in chain if isinstance(m, ToolResult)] == ["Ann: red", "spent"]


async def test_it_is_answered_over_http_and_ag_ui_and_by_a_message(http_office, tmp_path):
    async with MCPTools(http_office.url, elicitation=True) as tools:
        async with serving(agent(tools), tmp_path / "a.db") as client:
            await start(client, input="Go")
            (question,) = (await settled(client))["questions"]
            body = {"question": question["id"]}
            refused(await client.post("/runs/a/answer", json=body | {"answer": "moon"}), 422)
            ok(await client.post("/runs/a/answer", json=body | {"answer": "red"}))
            assert (await settled(client))["output"] == "Ann: red"
        chat = Conversation(ReAct(ScriptedModel(*[calls(BOOK), echo] * 2), tools=[*tools]))
        async with serving(chat, tmp_path / "b.db") as client:
            end = await (thread := Thread(client)).turn("Go")
            assert end.outcome.interrupts[0].message == "Which room for Ann?"
            assert (await thread.turn(resume=resume(end, "blue"))).outcome.type == "success"
            assert thread.shown[-1] == "Ann: blue"
            await thread.turn("Again")
            await thread.turn("red")
            assert thread.shown[-1] == "Ann: red"


def test_it_is_answered_by_the_command(http_office, cli, tmp_path):  # noqa: F811
    (tmp_path / "booking.py").write_text(f"""
from clickpen import ReAct
from clickpen.mcp import MCPTools
from clickpen.testing import ScriptedModel, calls
office = MCPTools({http_office.url!r}, elicitation=True)
def line(chain):
    return chain[-1].text if len(chain) > 1 else calls({BOOK})
agent = ReAct(ScriptedModel(line), tools=[*office])
""")

    def go():
        try:
            return cli("run", "booking.py:agent", "Go", "--store", "runs.db", "--id", "a")
        finally:
            sys.modules.pop("booking").office.close()

    assert go().returncode == 3
    assert "book asks: Which room for Ann? [red / blue]" in cli("show", "a").stdout
    assert cli("answer", "a", "Blue").returncode == 0
    assert go().stdout == "Ann: blue\n"


@pytest.mark.parametrize(
    ("fields", "text", "schema", "value", "content"),
    [
        ({}, "Well?", {"type": "boolean"}, True, {}),
        ({"a": {"type": "boolean"}}, "Well?", {"type": "boolean"}, False, {"a": False}),
        (
            {"a": {"type": "string", "title": "A", "description": "Name", "pattern": r"\p{L}"}},
            "Well? (Name)",
            {"type": "string"},
            "Zoë",
            {"a": "Zoë"},
        ),
        (
            {"a": {"type": "string", "oneOf": [{"const": "#f00", "title": "Red"}]}},
            "Well? (#f00: Red)",
            {"type": "string", "enum": ["#f00"]},
            "#f00",
            {"a": "#f00"},
        ),
    ],
)
def test_a_small_form_needs_no_json(fields, text, schema, value, content):
    form = {"type": "object", "properties": fields}
    plain = _plain(types.ElicitRequestFormParams(message="Well?", requested_schema=form))
    assert _question(plain) == (text, schema)
    assert _response(plain, UserAnswer(value)) == {"action": "accept", "content": content}


async def test_a_tool_that_calls_elicit_needs_the_earlier_protocol(http_office, caplog):
    class Seats(BaseModel):
        seats: int

    @http_office.tool()
    async def train(ctx: Context) -> str:
        return f"{(await ctx.elicit('How many?', Seats)).data.seats} seats"

    async with MCPTools(http_office.url, elicitation=True) as tools:
        (result,) = await told(tools, ("train", {}))
    assert result.error and "legacy_protocol=True" in caplog.text
    async with MCPTools(http_office.url, elicitation=True, legacy_protocol=True) as tools:
        (result,) = await told(tools, ("train", {}), answer=lambda question: 2)
    assert result.text == "2 seats"
