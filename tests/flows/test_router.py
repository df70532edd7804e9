import os
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import pytest

from clickpen import Answer, Chain, Context, Machine, ReAct, Router, run, state
from clickpen.flows import ByExamples, ByLength, ByModel, ByPattern, Chosen, Route
from clickpen.llm import ModelError
from clickpen.testing import ScriptedModel
from tests.flows.watching import Shout, watch


class Kind(Enum):
    CHAT = "chat"


async def by_tenant(question, tenant: Context[str]):
    return tenant


def router(classify):
    routes = {"chat": Answer(ScriptedModel("Hi!")), "agent": ReAct(ScriptedModel("Worked."))}
    return Router(routes, classify, fallback="agent")


@pytest.mark.parametrize(
    "classify",
    [
        ByPattern({"chat": r"^(hello|hi)\b"}),
        ByLength({"agent": 900, "chat": 10}),
        lambda question: "chat" if question == "Hello" else None,
        lambda question: Kind.CHAT if question == "Hello" else "agent",
    ],
)
async def test_hello_gets_a_simple_answer_and_never_enters_react(classify):
    desk = router(classify)
    assert (await watch(desk, "Hello")).said == [Route("chat"), "Hi!"]
    assert desk.routes["agent"].model.chains == []
    assert await run(desk, "Where is order 1042?") == "Worked."


async def test_function_can_read_the_context():
    assert await run(router(by_tenant), "Anything", context="chat") == "Hi!"


async def test_model_chooses_unheard_and_its_cost_is_counted():
    model = ScriptedModel('{"value": "chat"}')
    seen = await watch(router(ByModel(model, {"chat": "small talk", "agent": "work"})), "Hello")
    assert (seen.said, seen.outcome.usage.requests) == ([Route("chat"), "Hi!"], 2)
    assert seen.outcome.chain == Chain().user("Hello").assistant("Hi!")
    assert model.chains[0].system.endswith("- chat: small talk\n- agent: work")


async def test_model_that_cannot_choose_falls_back_but_a_bad_key_does_not():
    assert await run(router(ByModel(ScriptedModel(*["?"] * 3), {"chat": "x"})), "Hi") == "Worked."
    with pytest.raises(ModelError, match="bad key"):
        await run(router(ByModel(ScriptedModel(ModelError("bad key")), {"chat": "x"})), "Hi")


@dataclass(frozen=True)
class Topic:
    route: Literal["own", "agent"]
    terms: list[str]


class Search(Machine[Chosen[Topic], None, list[str]]):
    def init(self, input):
        return self.stop([input.chain.question, *input.choice.terms])

    @state
    def never(self, event, data): ...


async def test_extra_fields_reach_the_route_as_a_note_or_as_its_input():
    def desk(route):
        model = ScriptedModel(f'{{"route": "{route}", "terms": ["tides"]}}')
        routes = {"own": Search(), "agent": Answer(ScriptedModel(lambda chain: chain[-1].text))}
        return Router(
            routes, ByModel(model, {"own": "x", "agent": "y"}, output=Topic), fallback="agent"
        )

    assert await run(desk("own"), "Why?") == ["Why?", "tides"]
    assert await run(desk("agent"), "Why?") == 'Notes on this request: {"terms": ["tides"]}'
    for wrong in (Topic, str, list[str]):
        with pytest.raises(TypeError, match=r"route: Literal\['own'\]"):
            ByModel(ScriptedModel(), {"own": "x"}, output=wrong)


async def test_prefill_is_for_the_route_and_not_for_the_classifier():
    desk = router(ByModel(ScriptedModel('{"value": "chat"}'), {"chat": "x"}))
    assert await run(desk, Chain().user("Hello").prefill("Oh. ")) == "Oh. Hi!"


async def test_routes_own_system_prompt_does_not_outlast_its_turn():
    model = ScriptedModel("Arr.")
    desk = Router({"a": Answer(model, system="A pirate.")}, lambda q: None, fallback="a")
    outcome = await run(desk, Chain("Mine.").user("Hi"), full=True)
    assert (model.chains[0].system, outcome.chain.system) == ("A pirate.", "Mine.")


async def test_wrong_route_is_an_error_and_never_a_quiet_fallback():
    with pytest.raises(ValueError, match="there is no route 'caht'"):
        router(ByPattern({"caht": "hi"}))
    with pytest.raises(ValueError, match="classify gave 'caht'"):
        await run(router(lambda question: "caht"), "Hi")
    with pytest.raises(TypeError, match="must be a machine"):
        Router({"a": Shout}, lambda question: "a", fallback="a")


@pytest.mark.timeout(3600)  # the first run downloads
def test_embedding_model_routes_by_meaning():
    classify = ByExamples(
        {
            "billing": ["I was charged twice", "How do I get an invoice?"],
            "shipping": ["Where is my parcel?", "The delivery is late"],
        }
    )
    try:
        assert classify("My package has not arrived yet") == "shipping"
    except ModelError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    assert classify("There is a wrong payment on my card") == "billing"
    assert classify("Photosynthesis in ferns") is None
    assert classify("Has my parcel been sent? " * 5000) == "shipping"
