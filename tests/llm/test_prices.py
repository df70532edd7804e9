import pytest
from genai_prices import Usage as Counts
from genai_prices import calc_price

from clickpen import load_model
from clickpen.llm import Assistant, Price, Reply, Usage
from clickpen.llm.prices import format_dollars, priced
from tests.fake_anthropic import USAGE, ending, text
from tests.fake_server import events
from tests.llm.providers import CLAUDE


def cost(model, *counts, **fields):
    return priced(Reply(Assistant(), Usage(1, *counts, **fields)), model).usage.dollars


@pytest.mark.parametrize("size", [5_000, 200_000, 200_001])
@pytest.mark.parametrize(
    "label", ["openai:gpt-4o", "openai:gpt-5-mini", "anthropic:claude-sonnet-4-5"]
)
def test_a_cost_is_what_genai_prices_calculates(label, size):
    provider, name = label.split(":")
    written = 1_000 if provider == "anthropic" else 0
    counts = Counts(
        input_tokens=size, output_tokens=700, cache_read_tokens=2_000, cache_write_tokens=written
    )
    expected = calc_price(counts, name, provider_id=provider).total_price
    assert cost(load_model(label), size, 700, 2_000, written) == pytest.approx(float(expected))


@pytest.mark.real_time
async def test_one_hour_cache_writes_cost_their_own_rate():
    usage = USAGE | {"cache_creation": {"ephemeral_1h_input_tokens": 2}}
    start = {"type": "message_start", "message": {"content": [], "usage": usage}}
    reply = await CLAUDE.reply_to(events(start, *text(0, "Hi"), *ending("end_turn")))
    cached = {"cache_read_tokens": 4, "cache_write_tokens": 3, "cache_write_1h_tokens": 2}
    counts = Counts(input_tokens=10, output_tokens=5, **cached)
    expected = calc_price(counts, "claude-haiku-4-5", provider_id="anthropic").total_price
    assert reply.usage.dollars == pytest.approx(float(expected))


@pytest.mark.parametrize("answered", ["gpt-4o-mini", "openai:gpt-4o-mini"])
def test_the_model_that_answered_sets_the_price(answered):
    mini = cost(load_model("openai:gpt-4o-mini"), 1_000, 10)
    assert cost(load_model("openai:gpt-4o"), 1_000, 10, models=(answered,)) == mini


def test_a_price_of_ones_own_overrides_the_tables():
    model = load_model("openai:gpt-4o", price=Price(1, 10, cached=0.5))
    assert cost(model, 4_000_000, 1_000_000, 2_000_000, 1_000_000) == 1 + 10 + 1 + 1


def test_an_unknown_cost_is_none_and_a_local_one_is_zero():
    assert cost(load_model("openai:mine"), 10, 10) is None
    assert cost(load_model("openai:gpt-4o")) is None
    assert cost(load_model("ollama:qwen3"), 10, 10) == 0


@pytest.mark.parametrize("rate", [-1, "2", None, float("nan"), float("inf")])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(ValueError, match="a Price's output"):
        Price(1, rate)


def test_small_amounts_keep_their_digits():
    shown = list(map(format_dollars, (0, 0.1, 0.000125, 2, 1234.567)))
    assert shown == ["$0.00", "$0.10", "$0.000125", "$2.00", "$1,234.57"]
