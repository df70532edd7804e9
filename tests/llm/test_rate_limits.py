import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from clickpen import Chain, ReAct, Retry, Runtime
from clickpen.llm import ModelUnavailable, ModelWrapper
from clickpen.llm.counters import model_counters
from clickpen.testing import ScriptedModel
from tests.fake_openai import error
from tests.fake_server import Response
from tests.llm.limited import Limited, at_random, bucket, now, window
from tests.llm.providers import CHAT, HELLO, KEY, SERVED, each, failure_of


async def backlog(model, size):
    return await asyncio.gather(*(model.complete(HELLO) for _ in range(size)))


async def test_a_backlog_of_runs_finishes_at_close_to_the_providers_rate():
    model = Limited(window(50, retry_after=2))
    agent = ReAct(model, retry=Retry(1))
    async with Runtime() as runtime:
        for ref in [await runtime.spawn(agent, "hi") for _ in range(2_000)]:
            await ref.result()
    assert now() < 1.15 * (2_000 / 50 + 2) and len(model.asked) < 1.1 * 2_000


LIMITS = {  # how it refuses, and the least time in which it serves 1,000 requests
    "each second": (lambda: window(50), 20),
    "no Retry-After": (lambda: window(50, retry_after=0), 20),
    "each minute": (lambda: window(200, 60), 240),
    "20 a minute": (lambda: window(20, 60), 2_940),
    "a bucket": (lambda: bucket(10, 600), 40),
    "a bucket, to the millisecond": (lambda: bucket(50, 50, float), 19),
    "a slow bucket": (lambda: bucket(0.5, 30), 1_940),
    "one in twenty, at any rate": (lambda: at_random(0.05), 5),  # Some are refused thrice.
}


@pytest.mark.parametrize("kind", LIMITS)
async def test_each_kind_of_limit_is_used_well_and_few_requests_are_wasted(kind):
    limit, seconds = LIMITS[kind]
    await backlog(model := Limited(limit()), 1_000)
    assert now() < 1.2 * (seconds + 2) and len(model.asked) < 1_500


async def test_refusals_that_are_read_late_do_not_hide_the_rate_that_was_accepted():
    limit = window(50, retry_after=2)
    await backlog(Limited(lambda: 2 if 0 < now() < 2 else limit(), round_trip=1.2), 2_000)
    assert now() < 1.3 * (2_000 / 50 + 2)


async def test_the_pace_recovers_once_the_limit_is_lifted():
    limit = window(5)
    await backlog(Limited(lambda: limit() if now() < 10 else None), 2_000)
    assert now() < 70


async def test_a_healthy_model_soon_has_all_requests_at_once():
    await backlog(model := Limited(latency=60), 1_000)
    assert model.asked.count(0) == 100 and model.asked[-1] < 2


@pytest.mark.parametrize("retry_after", [0, 2, 60])
async def test_a_provider_that_only_refuses_fails_every_request_and_can_come_back(retry_after):
    model = Limited(lambda: retry_after)
    ends = await asyncio.gather(*(model.ask("hi") for _ in range(300)), return_exceptions=True)
    assert all(isinstance(end, ModelUnavailable) for end in ends)
    assert "has refused every request for" in str(ends[-1]) and "429" in str(ends[-1])
    assert now() < 400 and len(model.asked) < 150
    model.wait, began = lambda: None, now()
    await backlog(model, 300)
    assert now() - began < retry_after + 25


async def test_a_wait_of_hours_fails_the_queue_at_once():
    model = Limited(lambda: 7_200)
    ends = await asyncio.gather(*(model.ask("hi") for _ in range(300)), return_exceptions=True)
    assert {end.retry_after for end in ends} == {7_200} and now() < 1 and len(model.asked) == 100


async def test_a_request_that_is_alone_makes_one_attempt_and_the_next_waits():
    model = Limited(iter([9, None]).__next__, round_trip=0)
    before = model_counters().get("Limited")
    with pytest.raises(ModelUnavailable):
        await model.complete(HELLO)
    await ModelWrapper(model).complete(HELLO)
    assert model.asked == pytest.approx([0, 9], abs=0.01)
    after = model_counters()["Limited"]
    names = "rate_limit_errors", "rate_limit_waits", "rate_limit_wait_seconds"
    added = [getattr(after, name) - getattr(before, name, 0) for name in names]
    assert added == pytest.approx([1, 1, 9], abs=0.01)


async def test_a_fallback_answers_while_the_model_is_paused():
    model = Limited(lambda: 30, fallback=ScriptedModel("B", "B"))
    assert [(await model.ask("hi"))[0] for _ in range(2)] == ["B", "B"]
    assert len(model.asked) == 1 and now() < 1


async def test_a_request_that_has_streamed_is_not_sent_again():
    class Breaking(Limited):
        async def request(self, chain, tools, schema, on_text):
            on_text("Hel")
            return await super().request(chain, tools, schema, on_text)

    model, pieces = Breaking(lambda: 1), []
    asked = (model.complete(HELLO, on_text=pieces.append) for _ in range(2))
    await asyncio.gather(*asked, return_exceptions=True)
    assert pieces == ["Hel", "Hel"]


async def test_requests_a_minute_are_evenly_spaced_and_a_cancelled_one_loses_no_turn():
    model = Limited(requests_per_minute=6)
    asked = [asyncio.create_task(model.complete(HELLO)) for _ in range(5)]
    await asyncio.sleep(5)
    asked.pop(1).cancel()  # It keeps the queue's timer.
    await asyncio.gather(*asked)
    assert model.asked == pytest.approx([0, 10, 20, 30], abs=0.01)


async def test_a_stated_rate_meets_no_refusal():
    await backlog(model := Limited(bucket(50, 2), requests_per_minute=3_000), 1_000)
    assert len(model.asked) == 1_000 and now() < 22.1


@pytest.mark.parametrize("tokens", [100, 1_000])
async def test_tokens_a_minute_hold_in_every_minute(tokens):
    await backlog(model := Limited(tokens=tokens, tokens_per_minute=20 * tokens), 100)
    assert all(
        later - first >= 60 for first, later in zip(model.asked, model.asked[20:], strict=False)
    )
    assert now() < 5 * 60


async def test_a_chain_above_the_limit_on_tokens_goes_alone():
    model, chain = Limited(tokens_per_minute=100), Chain().user("word " * 1_000)
    await asyncio.gather(model.complete(chain), model.complete(chain))
    assert model.asked == pytest.approx([0, 60], abs=0.01)


@pytest.mark.parametrize("name", ["requests_per_minute", "tokens_per_minute"])
@pytest.mark.parametrize("value", [0, -1, "60", True, float("nan")])
def test_a_limit_is_a_positive_number(name, value):
    with pytest.raises(ValueError, match=f"{name} is a number above 0"):
        Limited(**{name: value})


def test_the_pace_is_shared_among_threads_with_loops_of_their_own():
    model, began = Limited(latency=0, requests_per_minute=6_000), time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: asyncio.run(model.complete(HELLO)), range(12)))
    assert max(model.asked) - began >= 0.11


@pytest.mark.real_time
@each(*SERVED)
async def test_models_with_one_url_key_and_name_share_a_pause(provider):
    with provider.fake() as server:
        server.replies.extend([server.error(429, retry_after="3"), "other"])
        await failure_of(provider.model(server, api_key=KEY).complete(HELLO))
        twin = provider.model(server, api_key=KEY, fallback=ScriptedModel("paused"))
        stranger = provider.model(server, api_key="another", fallback=ScriptedModel("paused"))
        assert [(await model.ask("hi"))[0] for model in (twin, stranger)] == ["paused", "other"]


@pytest.mark.real_time
async def test_a_429_with_no_delay_is_sent_again_in_a_crowd():
    with CHAT.fake(error(429), "a", "b") as server:
        await backlog(CHAT.model(server, tokens_per_minute=10**6), 2)
    assert len(server.requests) == 3 and "tokens_per_minute" not in server.requests[0]


OUTSIZE = "Request too large for gpt on tokens per min (TPM): Limit 30000, Requested 37313."


@pytest.mark.real_time
@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        (error(429, code="insufficient_quota"), "billing"),
        (Response(json.dumps({"error": {"message": OUTSIZE}}), 429), "shorten the chain"),
    ],
)
async def test_a_429_that_no_wait_mends_fails_at_once_in_a_crowd(refusal, advice):
    with CHAT.fake(refusal, refusal) as server:
        model = CHAT.model(server)
        failures = await asyncio.gather(*(failure_of(model.complete(HELLO)) for _ in range(2)))
    assert all(advice in str(failure) for failure in failures) and len(server.requests) == 2
