"""What a new user tries first either works, or gets an error that gives the right spelling."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pytest
from openai import OpenAI

from clickpen import (
    Chain,
    Crashed,
    Machine,
    ReAct,
    Request,
    goto,
    load_model,
    state,
    state_timeout,
)
from clickpen.cli.loading import load_file
from clickpen.cli.output import WrongUsage
from clickpen.core import InvalidAction, InvalidMachine
from clickpen.core.effects import Log
from clickpen.llm import ModelError, Tool, toolbox
from clickpen.testing import Driver, ScriptedModel, calls
from tests.fake_openai import FakeOpenAI


def weather(city: str) -> str:
    """The weather now."""
    return "rain"


@dataclass(frozen=True)
class Status(Request[str]):
    pass


class Careless(Machine[None, None, str]):
    accepts = str | Status

    def init(self, input):
        return goto(self.open)

    @state
    def open(self, event, data):
        return {"state": self.open, "result": "paid"}.get(str(event.message))


def too_few_parameters():
    class Short(Machine):
        @state
        def open(self, event):
            return None


@pytest.mark.real_time
@pytest.mark.parametrize("tools", [[weather], [Tool(weather)], toolbox([weather])])
async def test_one_request_takes_tools_as_an_agent_does(tools):
    with FakeOpenAI("Rain.") as server:
        model = load_model("openai-chat:m", base_url=server.url)
        await model.complete(Chain().user("In Oslo?"), tools)
    (sent,) = server.requests[0]["tools"]
    assert sent["function"]["description"] == "The weather now."


async def test_dictionaries_are_pointed_to_their_conversion():
    with pytest.raises(TypeError, match=re.escape("Chain.from_openai(messages)")):
        await ScriptedModel().ask([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    ("mistake", "error", "advice"),
    [
        (lambda: ReAct(system_prompt="Be brief."), TypeError, "no field 'system_prompt'. Did you"),
        (lambda: Careless(size=1), TypeError, "Careless has no field 'size'. Its fields are []"),
        (lambda: ReAct([weather]), TypeError, "pass that as tools=[...]"),
        (lambda: ReAct(OpenAI(api_key="x")), TypeError, "load_model(name, client=...)"),
        (lambda: ReAct(tools=[{"type": "function"}]), TypeError, "pass the function itself"),
        (lambda: load_model(model="openai:m"), ModelError, "the model's name comes first"),
        (lambda: ScriptedModel({"days": 5}), TypeError, "as its JSON text"),
        (lambda: calls((weather, {})), TypeError, "a name and arguments"),
        (too_few_parameters, InvalidMachine, "Short.open must take (self, event, data)"),
        (lambda: state_timeout(datetime.now(UTC)), InvalidAction, "timestamp() - self.now"),
        (lambda: Driver(Careless()).cast(Status), TypeError, "send an instance"),
    ],
)
def test_error_says_what_to_write(mistake, error, advice):
    with pytest.raises(error, match=re.escape(advice)):
        mistake()


@pytest.mark.parametrize(("said", "advice"), [("state", "goto(self.open)"), ("result", "(result)")])
def test_state_that_returns_no_transition_is_told_which(said, advice):
    run = Driver(Careless())
    with pytest.raises(Crashed, match=re.escape(advice)):
        run.cast(said)
        _ = run.result


def test_request_that_was_cast_is_pointed_to_call():
    run = Driver(Careless())
    run.cast(Status())
    (logged,) = [each.message for each in run.effects if isinstance(each, Log)]
    assert logged.endswith("a Request is sent with call")


def test_module_name_is_pointed_to_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/order.py").touch()
    with pytest.raises(WrongUsage, match=r"give its path, shop.order\.py"):
        load_file(Path("shop.order"))
