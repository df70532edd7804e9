"""The least that resumable events take with FastAPI: no store, no machine and no guard."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import FastAPI, Header
from fastapi.sse import EventSourceResponse

app = FastAPI()
frames: dict[str, list[str]] = defaultdict(list)
news: dict[str, asyncio.Event] = defaultdict(asyncio.Event)


@app.post("/runs")
async def start() -> None:
    pass


@app.post("/runs/{id}/cast")
async def cast(id: str, body: dict[str, Any]) -> None:
    number = len(frames[id]) + 1
    step = {"number": number, "updates": [{"kind": "emitted", "value": body["message"]}]}
    frames[id].append(f"id: {number}\nevent: step\ndata: {json.dumps(step)}\n\n")
    news.pop(id, asyncio.Event()).set()


@app.get("/runs/{id}/events")
async def events(id: str, last_event_id: Annotated[int, Header()]) -> Any:
    async def after(seen: int) -> AsyncIterator[str]:
        while True:
            if fresh := frames[id][seen:]:
                seen += len(fresh)
                yield "".join(fresh)
            else:
                await news[id].wait()

    return EventSourceResponse(after(last_event_id))
