"""Cost, attachments and the kinds of progress, over HTTP."""

import json

import pytest

from clickpen import Conversation
from clickpen.serve import Access
from tests.serve.served import events_of, listening, ok, serving, settled, start
from tests.streamer import ANSWER, PICTURE_DATA, streamer

pytestmark = pytest.mark.real_time


async def test_each_kind_of_progress_is_an_event_of_its_own(file):
    seen = {}
    async with listening(Conversation(streamer()), file) as client:
        await start(client)
        async with client.stream("GET", "/runs/a/events") as response:
            async for _, kind, data in events_of(response):
                if kind == "status" and kind not in seen:
                    ok(await client.post("/runs/a/cast", json={"message": "Where?"}), 202)
                seen.setdefault(kind, []).append(data.get("value"))
                if "Answered" in json.dumps(data):
                    break
        assert (await settled(client))["usage"]["dollars"] == 0.2
    assert seen["progress"] == [ANSWER] and seen["reasoning"] == ["Let me ", "see."] * 2
    assert seen["partial_output"] == [{"city": "Oslo"}]
    assert seen["tool_progress"] == [{"percent": 50}]


async def test_a_run_has_its_cost_and_its_history_names_attachments(file):
    async with serving(streamer(), file) as client:
        await start(client, input="Where?")
        usage = (await settled(client))["usage"]
        assert (usage["dollars"], usage["cache_write_tokens"]) == (0.2, 80)
        with_machine = (await client.get("/runs/a/history")).text
    async with serving([], file) as client:
        without = (await client.get("/runs/a/history")).text
    for history in (with_machine, without):
        assert "Be brief." in history and PICTURE_DATA not in history
        updates = (update for step in json.loads(history) for update in step["updates"])
        (result,) = (u["value"] for u in updates if u.get("type") == "ToolResult")
        named = {"media_type": "image/png", "name": "screen.png", "url": ""}
        assert result["attachments"] == [named]


async def test_only_a_caller_who_may_inspect_sees_the_cost(file):
    async with serving(streamer(), file, authenticate=lambda request: Access("ada")) as client:
        id = (await start(client, input="Where?"))["id"]
        run = await settled(client, id)
    assert run["output"] == {"city": "Oslo"} and "usage" not in run
