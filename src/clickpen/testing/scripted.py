"""`ScriptedModel` returns prepared replies, and checks the chain as strictly as a real provider.

A crash test runs its scenario many times, and a crash makes a task repeat its requests. Scripts and
recordings therefore pick replies through `ReplyCursor`, which gives a repeat the same reply.
"""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

from clickpen.core.machine import CURRENT_SCOPE, TaskScope
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, Reply, ToolCall
from clickpen.llm.model import Model, OnText, request_settings
from clickpen.llm.output import Schema
from clickpen.llm.prices import Price
from clickpen.llm.providers.settings import portable_choice
from clickpen.llm.tools import Tool
from clickpen.testing.interception import InterceptedRequest, intercepted

FixedLine: TypeAlias = str | Assistant | Reply | Exception
Line: TypeAlias = FixedLine | Callable[[Chain], FixedLine | Awaitable[FixedLine]]


def calls(*wanted: tuple[str, Mapping[str, Any] | str]) -> Assistant:
    """Return a reply that calls tools: `calls(("add", {"a": 1}))`. Text arguments go unchanged."""
    if not all(isinstance(c, tuple) and len(c) == 2 and isinstance(c[0], str) for c in wanted):
        raise TypeError('each call is a pair of a name and arguments: calls(("add", {"a": 1}))')
    texts = [(name, args if isinstance(args, str) else json.dumps(args)) for name, args in wanted]
    return Assistant(calls=tuple(ToolCall("", name, text) for name, text in texts))


class ScriptedModel(Model):
    """Answers each request with its next line, and raises `UnsendableChain` where a provider would.

    A line is text, `calls(...)`, a whole `Reply`, an exception to raise, or a function (sync or
    async) from the chain to one of those. `chains`, `tools`, `schemas` and `settings` record the
    requests. With `schema_with_tools`, an agent's typed answer is the first line with no calls;
    without it, the typed answer is a further line.
    """

    def __init__(
        self,
        *lines: Line,
        max_concurrent: int | None = None,
        fallback: Model | None = None,
        price: Price | None = None,
        schema_with_tools: bool = False,
    ) -> None:
        super().__init__(max_concurrent=max_concurrent, fallback=fallback, price=price)
        self.chains: list[Chain] = []
        self.schemas: list[Schema | None] = []
        self._tool_log: list[list[Tool]] = []
        self._settings_log: list[dict[str, Any]] = []
        self._schema_with_tools = schema_with_tools
        self._lines: list[Line] = []
        self._cursor = ReplyCursor(self.chains, self.schemas, self._tool_log, self._settings_log)
        self._overrun = ""
        self.say(*lines)

    # A subclass's own attribute of the same name takes the place of a cached property.
    @cached_property
    def tools(self) -> list[list[Tool]]:
        """The tools that each request offered."""
        return self._tool_log

    @cached_property
    def settings(self) -> list[dict[str, Any]]:
        """The settings of each request."""
        return self._settings_log

    def say(self, *lines: Line) -> None:
        """Add lines to the script."""
        if any(isinstance(line, list | tuple) for line in lines):
            raise TypeError("give the lines one by one: ScriptedModel(*lines)")
        for line in lines:
            if not (isinstance(line, FixedLine) or callable(line)):
                raise TypeError(
                    "a line is text, calls(...), a Reply, an exception or a function, not "
                    f"{type(line).__name__}: give a typed answer as its JSON text"
                )
        self._lines += lines

    def standing_in(self) -> AbstractContextManager[None]:
        """In a `with` block, answer for every named model, even one that was created earlier."""

        async def answer(caught: InterceptedRequest) -> Reply:
            return await self.request(caught.chain, caught.tools, caught.schema, caught.on_text)

        return intercepted(answer, lambda model, own: self._schema_with_tools)

    def takes_schema_with_tools(self) -> bool:
        return self._schema_with_tools and self._fallback_takes_schema_with_tools()

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: Schema | None, on_text: OnText
    ) -> Reply:
        settings = dict(request_settings())
        portable_choice(settings, tools)
        number = self._cursor.take(len) + 1
        self.chains.append(chain)
        self.schemas.append(schema)
        self._tool_log.append([*tools])
        self._settings_log.append(settings)
        if number > len(self._lines):
            message = f"the script has {len(self._lines)} replies, and this is request {number}"
            message += f", after {chain[-1]!r}"
            self._overrun = self._overrun or message
            raise AssertionError(message)
        line = self._lines[number - 1]
        result = line(chain) if callable(line) else line
        result = await result if inspect.isawaitable(result) else result
        await asyncio.sleep(0)  # A real request lets other work run.
        if isinstance(result, Exception):
            raise result
        result = Assistant(result) if isinstance(result, str) else result
        reply = Reply(result) if isinstance(result, Assistant) else result
        if on_text and reply.message.text:
            on_text(reply.message.text)
        numbered = (
            replace(call, id=call.id or f"call_{number}_{index}")
            for index, call in enumerate(reply.message.calls, 1)
        )
        return replace(reply, message=replace(reply.message, calls=tuple(numbered)))


class CrashAttempt:
    """One run of a crash test's scenario. A crash does not change a task's `try_of`."""

    def __init__(self, try_of: Callable[[TaskScope], Hashable]) -> None:
        self._try_of = try_of
        self._requests: dict[int, tuple[TaskScope, Hashable, int]] = {}  # by the id of each scope

    def request_key(self) -> Hashable:
        """Return a key that the current request shares only with its repeats after a crash."""
        if not isinstance(scope := CURRENT_SCOPE.get(), TaskScope):
            return object()
        _, task_try, number = self._requests.get(id(scope)) or (scope, self._try_of(scope), 0)
        self._requests[id(scope)] = scope, task_try, number + 1
        return scope.idempotency_key, task_try, number


CRASH_ATTEMPT: ContextVar[CrashAttempt | None] = ContextVar("clickpen crash attempt", default=None)


class ReplyCursor:
    """Tracks the used replies. Each crash attempt rewinds them and `logs` to the same start."""

    def __init__(self, *logs: list[Any]) -> None:
        self._logs, self._used = logs, set[int]()
        self._attempt: CrashAttempt | None = None
        self._start: tuple[set[int], list[int]] = set(), []
        self._by_request: dict[Hashable, int] = {}

    def take(self, choose: Callable[[Collection[int]], int]) -> int:
        """Return the index of this request's reply. `choose` picks a new one, given those used."""
        if (attempt := CRASH_ATTEMPT.get()) and attempt is not self._attempt:
            self._rewind()
        self._attempt = attempt
        key = attempt.request_key() if attempt else None
        if (index := self._by_request.get(key)) is None:
            index = choose(self._used)
        if attempt:
            self._by_request[key] = index
        self._used.add(index)
        return index

    def _rewind(self) -> None:
        if self._attempt is None:
            self._start = self._used, [len(log) for log in self._logs]
        self._used, self._by_request = set(self._start[0]), {}
        for log, length in zip(self._logs, self._start[1], strict=True):
            del log[length:]
