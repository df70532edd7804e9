"""The docs' Python runs, prints what its comments say, and passes mypy."""

import inspect
import json
import re
import runpy
from pathlib import Path

import pytest
from openai import AsyncOpenAI

from clickpen import ReAct, diagram, load_model
from clickpen.testing import ScriptedModel, calls
from tests.driver import Driver
from tests.fake_openai import FakeOpenAI
from tests.fake_server import Response
from tests.test_api import PUBLIC

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


@pytest.fixture
def default_model(monkeypatch):
    """Stands in for the embedded model, and repeats what the tool said."""
    model = ScriptedModel(calls(("order_status", {"order": 1042})), lambda chain: chain[-1].text)
    monkeypatch.setattr("clickpen.flows.wrapper.load_model", lambda name: model)


def execute(page, folder):
    (script := folder / "page.py").write_text(code_of(page), "utf-8")
    return runpy.run_path(str(script))


def case(page):
    """The explorer takes too many steps to pass each through JSON."""
    return pytest.param(
        page, id=page.name, marks=[pytest.mark.in_memory] * ("explorer" in page.name)
    )


@pytest.mark.parametrize("page", [case(page) for page in PAGES if code_of(page)])
def test_page_runs_as_it_says(page, default_model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in execute(page, tmp_path).items():
        # Those that need the pytest plugin are run in tests/testing/test_plugin.py.
        if name.startswith("test_") and not inspect.iscoroutinefunction(value):
            value()
    promised = re.findall(r"print\(.*\)  # (.*)", code_of(page))
    printed = capsys.readouterr().out.splitlines()
    assert set(promised) <= set(printed)


def test_machines_of_the_manual_behave(tmp_path):
    names = execute(ROOT / "docs/machines.md", tmp_path)
    turnstile, alarm, week = (Driver(names[name]()) for name in ("Turnstile", "Alarm", "Week"))
    turnstile.cast("coin")
    turnstile.advance(30)
    turnstile.call("takings")
    alarm.cast("set")
    alarm.advance(150)
    alarm.cast("hush")
    week.cast("saturday")
    week.cast("alarm")
    assert (turnstile.answers, alarm.snapshot.outcome.value, week.state) == ({1: 1}, 3, "asleep")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:  # as GitHub makes one, without punctuation
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}


def whole(**message):
    """A reply that is not streamed."""
    choice = {"message": {"role": "assistant"} | message, "finish_reason": "stop"}
    return Response(json.dumps({"choices": [choice]}))


@pytest.mark.real_time
@pytest.mark.parametrize("stage", ["own_client", "own_loop", "no_loop"])
async def test_tool_loop_sends_the_same_at_each_stage_of_its_move(stage, tmp_path):
    loop = execute(ROOT / "docs/adopting.md", tmp_path)[stage]
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    call = {"id": "fake_0", "type": "function", "function": function}
    with FakeOpenAI(whole(tool_calls=[call]), whole(content="Take a coat.")) as server:
        async with AsyncOpenAI(base_url=server.url, api_key="none") as client:
            model = load_model("openai-chat:gpt-5", client=client)
            asked = [{"role": "user", "content": "Oslo?"}]
            answer = await loop(client if stage == "own_client" else model, asked)
    assert (answer if stage == "own_client" else answer[-1]["content"]) == "Take a coat."
    result = {"role": "tool", "tool_call_id": "fake_0", "content": "Rain in Oslo."}
    assert server.requests[1]["messages"][2:] == [result]


def test_reference_has_every_public_module():
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    assert set(re.findall(r"^::: (.*)", page, re.M)) >= set(PUBLIC)


def test_diagrams_are_the_real_ones(default_model, tmp_path):
    order = execute(PAGES[0], tmp_path)["Order"]()
    for page, machine in {PAGES[0]: order, ROOT / "docs/react.md": ReAct(ScriptedModel())}.items():
        assert f"```mermaid\n{diagram(machine)}```" in page.read_text("utf-8")


def test_readme_has_the_command_that_ci_runs():
    readme = PAGES[0].read_text("utf-8")
    (command,) = re.findall(r"^.* pytest .*$", readme, re.M)
    assert command in (ROOT / ".ci/run").read_text("utf-8").splitlines()
