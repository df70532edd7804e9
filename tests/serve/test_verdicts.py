"""A rule's verdict, in the events and in the inspector's step."""

import pytest

from clickpen import Guardrail
from tests.flows.shop import Shop
from tests.flows.test_rules import limit
from tests.inspector.fetching import get
from tests.serve.served import events_of, serving, settled, start

pytestmark = pytest.mark.real_time


async def test_a_verdict_shows_in_words(file):
    async with serving([Guardrail(Shop().agent(), rules=[limit()])], file) as client:
        await start(client, input="pay 101")
        await settled(client)
        events = [event async for event in events_of(await client.get("/runs/a/events"))]
        steps = [step for _, kind, step in events if kind == "step"]
        ((number, verdict),) = [
            (step["number"], update)
            for step in steps
            for update in step["updates"]
            if update.get("type") == "Verdict"
        ]
        assert verdict["value"]["rule"] == "within_limit"
        assert verdict["text"] == "the rule within_limit sends back pay: over 100 in all"
        highlights = (await get(client, "step", run="a", step=number))["highlights"]["items"]
        assert verdict["text"] in [highlight["text"] for highlight in highlights]
