"""The peers' turns at `react` and `crowd`. `langchain` is `create_agent`."""

import asyncio
import json
from typing import Any

from benchmarks.react.trial import PROMPT, WIDTH, Run, add, calls


def langchain(turns: int, delay: float) -> Run:
    return langchain_agent(langchain_model(turns, delay), turns)


def pydantic_ai(turns: int, delay: float) -> Run:
    return pydantic_ai_agent(pydantic_ai_model(turns, delay), turns)


def openai_agents(turns: int, delay: float) -> Run:
    return openai_agents_agent(openai_agents_model(turns, delay), turns)


def langchain_model(turns: int, delay: float) -> Any:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Scripted(BaseChatModel):
        @property
        def _llm_type(self) -> str:
            return "scripted"

        def bind_tools(self, tools: Any, **kwargs: Any) -> Any:
            return self

        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            raise NotImplementedError

        async def _agenerate(
            self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
        ) -> Any:
            if delay:
                await asyncio.sleep(delay)
            turn = (len(messages) - 1) // (1 + WIDTH)
            usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
            if turn < turns:
                asks = [{"name": "add", "args": args, "id": id} for id, args in calls(turn)]
                reply = AIMessage("", tool_calls=asks, usage_metadata=usage)
            else:
                reply = AIMessage(f"done {messages[-1].content}", usage_metadata=usage)
            return ChatResult(generations=[ChatGeneration(message=reply)])

    return Scripted()


def pydantic_ai_model(turns: int, delay: float) -> Any:
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    async def reply(messages: Any, info: Any) -> Any:
        if delay:
            await asyncio.sleep(delay)
        turn = (len(messages) - 1) // 2
        if turn < turns:
            parts = [ToolCallPart("add", json.dumps(args), id) for id, args in calls(turn)]
        else:
            parts = [TextPart(f"done {messages[-1].parts[-1].content}")]
        # Without usage, FunctionModel would estimate tokens over the whole history on each turn.
        return ModelResponse(parts, usage=RequestUsage(input_tokens=1, output_tokens=1))

    return FunctionModel(reply)


def openai_agents_model(turns: int, delay: float) -> Any:
    from agents import Model, ModelResponse, Usage
    from openai.types.responses import (
        ResponseFunctionToolCall,
        ResponseOutputMessage,
        ResponseOutputText,
    )

    class Scripted(Model):
        async def get_response(
            self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if delay:
                await asyncio.sleep(delay)
            turn = (len(input) - 1) // (2 * WIDTH)
            if turn < turns:
                output: list[Any] = [
                    ResponseFunctionToolCall(
                        type="function_call", name="add", call_id=id, arguments=json.dumps(a)
                    )
                    for id, a in calls(turn)
                ]
            else:
                text = ResponseOutputText(
                    type="output_text", text=f"done {input[-1]['output']}", annotations=[]
                )
                output = [
                    ResponseOutputMessage(
                        type="message", id="m", role="assistant", status="completed", content=[text]
                    )
                ]
            usage = Usage(requests=1, input_tokens=1, output_tokens=1, total_tokens=2)
            return ModelResponse(output=output, usage=usage, response_id=None)

        def stream_response(self, *args: Any, **kwargs: Any) -> Any:
            raise NotImplementedError

    return Scripted()


def langchain_agent(model: Any, turns: int) -> Run:
    from langchain.agents import create_agent
    from langchain.tools import tool

    agent = create_agent(model, [tool(add)])

    async def run() -> str:
        state = {"messages": [{"role": "user", "content": PROMPT}]}
        return (await agent.ainvoke(state, {"recursion_limit": 2 * turns + 10}))["messages"][
            -1
        ].content

    return run


def pydantic_ai_agent(model: Any, turns: int) -> Run:
    from pydantic_ai import Agent, UsageLimits

    agent = Agent(model, name="adder", tools=[add])

    async def run() -> str:
        return (await agent.run(PROMPT, usage_limits=UsageLimits(request_limit=turns + 1))).output

    return run


def openai_agents_agent(model: Any, turns: int) -> Run:
    from agents import Agent, Runner, function_tool

    agent = Agent(name="adder", model=model, tools=[function_tool(add)])

    async def run() -> str:
        return (await Runner.run(agent, PROMPT, max_turns=turns + 1)).final_output

    return run
