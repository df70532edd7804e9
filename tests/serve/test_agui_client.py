"""AG-UI's own client, `@ag-ui/client`, against a real server. It checks every event's order."""

import asyncio
import contextlib
import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from clickpen import Conversation, Memory, ReAct, ToolReturn
from clickpen.serve import agui
from clickpen.testing import ScriptedModel, calls
from tests.serve.served import PAINT, REFUND, chat, echo, listening, ok
from tests.streamer import streamer

pytestmark = pytest.mark.real_time

MODULES = Path(__file__).parents[2] / ".venv" / "ag-ui" / "node_modules"  # where .ci/run puts it


@pytest.fixture(autouse=True)
def needs_the_client(monkeypatch):
    if not (shutil.which("node") and MODULES.exists()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("@ag-ui/client is not installed")
    monkeypatch.setattr(agui, "POLL", 0.02)


class FrontEnd:
    def __init__(self, process, http):
        self.process, self.http, self.sent = process, http, 0

    async def run(self, text=None, **command):
        """Run the agent once, and return the last event."""
        if text:
            self.sent += 1
            message = {"id": f"u{self.sent}", "role": "user", "content": text}
            command["add"] = [*command.get("add", ()), message]
        self.process.stdin.write(json.dumps(command).encode() + b"\n")
        vars(self).update(json.loads(await self.process.stdout.readline()))
        assert "stopAt" in command or not self.warnings
        return self.events[-1]

    @property
    def shown(self):
        return [m.get("content") or m["toolCalls"][0]["function"]["name"] for m in self.messages]


@contextlib.asynccontextmanager
async def front_end(machine, file):
    async with listening(machine, file) as http:
        process = await asyncio.create_subprocess_exec(
            *("node", Path(__file__).with_name("agui_client.cjs"), str(http.base_url) + "/ag-ui"),
            env=os.environ | {"NODE_PATH": str(MODULES)},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            yield FrontEnd(process, http)
        finally:
            process.kill()
            await process.communicate()


async def test_reasoning_calls_and_a_typed_answer_pass_its_checks(file):
    async with front_end(Conversation(streamer()), file) as page:
        assert (await page.run("Where?"))["outcome"] == {"type": "success"}
    assert page.events[0]["protocolVersion"] == "1.0"
    assert page.shown[:3] == ["Where?", "Let me see.", "screenshot"]
    assert json.loads(page.shown[-1]) == {"city": "Oslo"}


async def test_it_resumes_an_approval_and_edits_a_message(file):
    async with front_end(chat(REFUND, echo, echo, echo), file) as page:
        (waiting,) = (await page.run("Refund"))["outcome"]["interrupts"]
        approve = {"interruptId": waiting["id"], "status": "resolved"}
        await page.run(resume=[approve | {"payload": {"approved": True}}])
        await page.run("Paris")
        await page.run(messages=[*page.messages[:-2], page.messages[-2] | {"content": "Rome"}])
    assert page.shown == ["Refund", "refund", "paid 1", "paid 1", "Rome", "Rome"]


class Slow(ScriptedModel):
    """Writes one word of its first reply, and the rest once `go_on` is set."""

    async def request(self, chain, tools, schema, on_text):
        if len(chain) == 1 and chain[0].text == "long":
            on_text("OLD ")
            await self.go_on.wait()
            on_text("OLD ")
        return await super().request(chain, tools, schema, on_text)


@pytest.mark.parametrize("mid_turn", ["queue", "interrupt"])
async def test_after_stop_the_old_answer_is_not_the_reply_to_the_next_message(file, mid_turn):
    model = Slow(*[lambda chain: f"re: {chain[-1].text}"] * 2)
    model.go_on = asyncio.Event()
    async with front_end(Conversation(ReAct(model), mid_turn=mid_turn), file) as page:
        await page.run("long", stopAt="OLD ")
        step = ok(await page.http.get("/runs/a"))["step"]
        following = asyncio.create_task(page.run("next"))
        while ok(await page.http.get("/runs/a"))["step"] == step:
            await asyncio.sleep(0.01)
        model.go_on.set()
        await following
    assert page.shown == ["long", "OLD ", "next", "re: next"]


async def test_it_takes_a_cancelled_turn_as_cancelled(file):
    model = Slow()
    model.go_on = asyncio.Event()
    async with front_end(Conversation(ReAct(model)), file) as page:
        turn = asyncio.create_task(page.run("long"))
        while (
            not ok(await page.http.get("/runs?status=running"))
            or not ok(await page.http.post("/runs/a/call", json={"type": "CancelTurn"}))["reply"]
        ):
            await asyncio.sleep(0.01)
        assert (await turn)["outcome"] == {"type": "cancelled"}


async def test_it_runs_its_own_tool_beside_one_that_needs_approval(file):
    both = calls(("paint", {"colour": "red"}), ("refund", {"order": 1}))
    machine = chat(both, lambda chain: f"{chain[-2].text}, {chain[-1].text}")
    async with front_end(machine, file) as page:
        (waiting,) = (await page.run("Go", tools=[PAINT]))["outcome"]["interrupts"]
        approve = {"interruptId": waiting["id"], "status": "resolved"}
        end = await page.run(tools=[PAINT], resume=[approve | {"payload": {"approved": True}}])
        (id,) = end["outcome"]["pendingToolCallIds"]
        assert page.messages[1]["toolCalls"][0]["function"]["arguments"] == both.calls[0].arguments
        result = {"id": "t", "role": "tool", "toolCallId": id, "content": "painted"}
        await page.run(add=[result], tools=[PAINT])
    assert page.shown == ["Go", "paint", "refund", "painted", "paid 1", "painted, paid 1"]


@dataclass(frozen=True)
class Plan:
    title: str = ""
    steps: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trust:
    verified: bool = False


def add_step(step: str, plan: Memory[Plan], trust: Memory[Trust]) -> ToolReturn:
    """Add a step to the plan."""
    changed = replace(plan, steps=(*plan.steps, step))
    return ToolReturn(f"{plan.title} {trust.verified}", memory=changed)


async def test_one_memory_is_shared_in_both_directions(file):
    lines = calls(("add_step", {"step": "pack"})), echo, calls(("add_step", {"step": "go"})), echo
    agent = ReAct(ScriptedModel(*lines, "Yes."), tools=[add_step])
    async with front_end(Conversation(agent, shared_state=Plan), file) as page:
        await page.run("Plan")
        assert page.state == {"title": "", "steps": ["pack"]}
        await page.run("More", state=page.state | {"title": "Trip", "verified": True})
        assert page.state == {"title": "Trip", "steps": ["pack", "go"], "verified": True}
        assert page.shown[-1] == "Trip False"
        await page.run("Still there?", state={"theme": "dark"})  # as after a reload
        assert page.state == {"title": "Trip", "steps": ["pack", "go"], "theme": "dark"}
        message = {"id": "bad", "role": "user", "content": "Hi"}
        body = {"threadId": "a", "runId": "r", "messages": [message], "state": {"steps": 3}}
        assert (
            "no Plan: steps"
            in ok(await page.http.post("/ag-ui", json=body), 422)["error"]["message"]
        )


async def test_no_memory_is_shared_unless_it_is_named(file):
    agent = ReAct(ScriptedModel(calls(("add_step", {"step": "pack"})), echo), tools=[add_step])
    async with front_end(Conversation(agent), file) as page:
        await page.run("Plan", state={"verified": True})
    assert (page.state, page.shown[-1]) == ({"verified": True}, " False")
    with pytest.raises(TypeError, match="none takes"):
        Conversation(ReAct(ScriptedModel()), shared_state=Plan)
