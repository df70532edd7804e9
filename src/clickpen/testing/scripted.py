"""A model that gives prepared replies, and is as strict about the chain as a real provider."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeAlias

from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, Reply, ToolCall
from clickpen.llm.model import Model, OnText
from clickpen.llm.output import Schema
from clickpen.llm.tools import Tool
from clickpen.testing.interception import Asking, intercepted
from clickpen.testing.trial import Handouts

Said: TypeAlias = str | Assistant | Reply | Exception
Line: TypeAlias = Said | Callable[[Chain], Said | Awaitable[Said]]


def calls(*wanted: tuple[str, Mapping[str, Any] | str]) -> Assistant:
    """A reply that calls tools: `calls(("add", {"a": 1, "b": 2}))`. Text is sent as it is."""
    if not all(isinstance(c, tuple) and len(c) == 2 and isinstance(c[0], str) for c in wanted):
        raise TypeError('each call is a pair of a name and arguments: calls(("add", {"a": 1}))')
    return Assistant(
        calls=tuple(
            ToolCall("", name, arguments if isinstance(arguments, str) else json.dumps(arguments))
            for name, arguments in wanted
        )
    )


class ScriptedModel(Model):
    """Gives its lines in order, one a request, and raises `UnsendableChain` where a provider would.

    A line is text, `calls(...)`, a whole `Reply`, an exception to raise, or a function (sync or
    async) from the chain to one of those. `chains` and `schemas` have what it was sent.
    """

    def __init__(
        self, *lines: Line, max_concurrent: int | None = None, fallback: Model | None = None
    ) -> None:
        super().__init__(max_concurrent=max_concurrent, fallback=fallback)
        self.chains: list[Chain] = []
        self.schemas: list[Schema | None] = []
        self._lines: list[Line] = []
        self._given = Handouts(self.chains, self.schemas)
        self._overrun = ""
        self.say(*lines)

    def say(self, *lines: Line) -> None:
        """Add lines to the script."""
        if any(isinstance(line, list | tuple) for line in lines):
            raise TypeError("give the lines one by one: ScriptedModel(*lines)")
        for line in lines:
            if not (isinstance(line, Said) or callable(line)):
                raise TypeError(
                    "a line is text, calls(...), a Reply, an exception or a function, not "
                    f"{type(line).__name__}: give a typed answer as its JSON text"
                )
        self._lines += lines

    def standing_in(self) -> AbstractContextManager[None]:
        """In a `with` block, answer for every model that has a name, whenever that was made."""

        async def answer(asking: Asking) -> Reply:
            return await self.request(asking.chain, asking.tools, asking.schema, asking.on_text)

        return intercepted(answer)

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: Schema | None, on_text: OnText
    ) -> Reply:
        number = self._given.take(len) + 1
        self.chains.append(chain)
        self.schemas.append(schema)
        if number > len(self._lines):
            error = AssertionError(
                f"the script has {len(self._lines)} replies, and this is request {number}, "
                f"after {chain[-1]!r}"
            )
            self._overrun = self._overrun or str(error)
            raise error
        line = self._lines[number - 1]
        said = line(chain) if callable(line) else line
        said = await said if inspect.isawaitable(said) else said
        await asyncio.sleep(0)  # a real request lets other work run
        if isinstance(said, Exception):
            raise said
        said = Assistant(said) if isinstance(said, str) else said
        reply = Reply(said) if isinstance(said, Assistant) else said
        if on_text and reply.message.text:
            on_text(reply.message.text)
        named = (
            replace(call, id=call.id or f"call_{number}_{place}")
            for place, call in enumerate(reply.message.calls, 1)
        )
        return replace(reply, message=replace(reply.message, calls=tuple(named)))
