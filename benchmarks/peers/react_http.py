"""The peers' turns at `react_http`, and the floors."""

import asyncio
import json
from functools import partial
from typing import Any

from benchmarks.peers.react import langchain_agent, openai_agents_agent, pydantic_ai_agent
from benchmarks.react.trial import PROMPT, Run, add
from benchmarks.react_http.trial import MODEL

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Add two integers.",
            "parameters": {
                "type": "object",
                "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
                "required": ["a", "b"],
            },
        },
    }
]


def sdk_client(url: str) -> Any:
    from openai import AsyncOpenAI

    return AsyncOpenAI(base_url=url, api_key="unused", max_retries=0)


def langchain(url: str, turns: int) -> Run:
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model=MODEL, base_url=url, api_key="unused", max_retries=0, use_responses_api=False
    )
    return langchain_agent(model, turns)


def pydantic_ai(url: str, turns: int) -> Run:
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=sdk_client(url)))
    return pydantic_ai_agent(model, turns)


def openai_agents(url: str, turns: int) -> Run:
    from agents import OpenAIChatCompletionsModel

    return openai_agents_agent(OpenAIChatCompletionsModel(MODEL, sdk_client(url)), turns)


def floor(url: str, turns: int, how: str) -> Run:
    """A bare loop on the SDK, which validates no arguments and waits for whole replies."""
    from openai.types.chat import ChatCompletion

    client = sdk_client(url)

    async def ask(body: dict[str, Any]) -> Any:
        if how == "post-dict":
            return (await client.post("/chat/completions", cast_to=object, body=body))["choices"][
                0
            ]["message"]
        if how == "post":
            reply = await client.post("/chat/completions", cast_to=ChatCompletion, body=body)
        else:
            reply = await client.chat.completions.create(**body)
        return reply.choices[0].message.to_dict()

    async def run() -> str:
        messages = [{"role": "user", "content": PROMPT}]
        while True:
            message = await ask({"model": MODEL, "messages": messages, "tools": TOOLS})
            if not (calls := message.get("tool_calls")):
                return message["content"]
            results = await asyncio.gather(
                *(add(**json.loads(c["function"]["arguments"])) for c in calls)
            )
            messages.append(message)
            messages += [
                {"role": "tool", "tool_call_id": c["id"], "content": str(r)}
                for c, r in zip(calls, results, strict=True)
            ]

    return run


sdk_create = partial(floor, how="create")
sdk_post = partial(floor, how="post")
sdk_post_dict = partial(floor, how="post-dict")
