"""A reply names the model that answered, and has its cost."""

import pytest

from clickpen import Model, load_model
from clickpen.llm import Assistant, ModelError, ModelUnavailable, ModelWrapper, Price, Reply, Usage
from clickpen.llm.prices import require_price
from clickpen.testing import ScriptedModel
from tests import fake_anthropic as claude
from tests import fake_responses as responses
from tests.fake_openai import chunk, stream
from tests.fake_server import events
from tests.llm.providers import CHAT, CLAUDE, HELLO, RESPONSES, each

pytestmark = pytest.mark.real_time

MILLION = Reply(Assistant("Hi"), Usage(1, 1_000_000, 1_000_000))
NAMED = {"model": "m-2026"}
NAMING = {
    CHAT: stream(chunk("stop", content="Hi") | NAMED),
    RESPONSES: events(responses.ending(**NAMED, output=[responses.message("Hi")])),
    CLAUDE: events(
        claude.START | {"message": claude.START["message"] | NAMED}, *claude.ending("end_turn")
    ),
}


@each(*NAMING)
async def test_usage_has_the_name_that_the_server_gives(provider):
    assert (await provider.reply_to(NAMING[provider])).usage.models == ("m-2026",)


@each(*NAMING)
async def test_a_named_model_charges_its_own_price_and_does_not_send_it(provider):
    with provider.fake("Hi") as server:
        usage = (await provider.model(server, price=Price(2, 10)).complete(HELLO)).usage
    assert usage.dollars == pytest.approx((usage.input_tokens * 2 + usage.output_tokens * 10) / 1e6)
    assert usage.dollars > 0 and "price" not in server.requests[0]


async def test_a_listed_model_has_a_cost_and_an_unknown_one_has_none():
    with CLAUDE.fake("Hi", "Hi") as server:
        listed = load_model("anthropic:claude-haiku-4-5", base_url=server.url)
        assert (await listed.complete(HELLO)).usage.dollars > 0
        unknown = load_model("anthropic:mine", base_url=server.url)
        assert (await unknown.complete(HELLO)).usage.dollars is None


class Completing(Model):
    def __init__(self, inner):
        super().__init__(price=Price(100, 100))
        self.inner = inner

    async def request(self, chain, tools, schema, on_text):
        return await self.inner.complete(chain, tools, schema=schema, on_text=on_text)


@pytest.mark.parametrize("wrap", [lambda model: model, ModelWrapper, Completing])
async def test_the_model_that_answers_sets_the_cost(wrap):
    spare = ScriptedModel(MILLION, price=Price(1, 2))
    model = wrap(
        ScriptedModel(MILLION, ModelUnavailable("down"), price=Price(3, 4), fallback=spare)
    )
    assert [(await model.complete(HELLO)).usage.dollars for _ in range(2)] == [7, 3]


def test_a_wrapper_of_a_free_model_needs_a_price_for_its_fallback():
    require_price(ModelWrapper("ollama:m"))
    with pytest.raises(ModelError, match="a price for openai:mine"):
        require_price(ModelWrapper(load_model("ollama:m", fallback="openai:mine")))


def test_a_price_must_be_a_price():
    with pytest.raises(TypeError, match=r"Price\(input=2.5"):
        load_model("local", price=2.5)
