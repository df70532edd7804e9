"""The base class of models. A provider implements `request`, and the rest is built on it.

`complete` makes one attempt. Its caller, a flow's task or `ask`, does the retrying, so that retries
happen in one layer only. The exception is a backlog that meets a rate limit: see `rate_limit`.
"""

from __future__ import annotations

import math
import os
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from itertools import count
from types import MappingProxyType
from typing import Any, TypeAlias

from typing_extensions import TypeForm, TypeVar

from clickpen import tracing
from clickpen.core.retry import Retry
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.counters import count_reply
from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import Assistant, Reply, Usage
from clickpen.llm.optional_files import with_fewer_files
from clickpen.llm.output import CORRECTION, Schema, parser_for
from clickpen.llm.prices import Price, priced
from clickpen.llm.slips import with_calls_as_meant
from clickpen.llm.text import estimate_tokens, fill_prompt, message_tokens, transcript
from clickpen.llm.tools import Tool, toolbox

T = TypeVar("T", default=str)

OnText: TypeAlias = Callable[[str], None] | None

RETRY = Retry(4, on=ModelUnavailable)
SUMMARY = (
    "Summarise this conversation for someone who must carry it on. Keep names, numbers, "
    "decisions, and what has been done already.\n\n{conversation}"
)
SUMMARY_LEAD = "A summary of the conversation so far:\n{summary}"

# These are not arguments of `request`, so that they pass through wrappers that do not know them.
_OPTIONS: ContextVar[tuple[Mapping[str, Any], OnText]] = ContextVar(
    "clickpen request options", default=(MappingProxyType({}), None)
)


def request_options(
    *, settings: Mapping[str, Any] | None = None, on_reasoning: OnText = None
) -> AbstractContextManager[None]:
    """Apply options to the requests in a `with` block. One left out keeps an outer block's value.

    Args:
        settings: Fields to merge over the model's options; `None` removes a field. `tool_choice`
            may be a tool's name, `"required"`, `"auto"` or `"none"` on any provider.
        on_reasoning: Receives the model's reasoning as it streams in.
    """
    if not (settings is None or isinstance(settings, Mapping)):
        raise TypeError(f"settings is a dictionary of fields, not {type(settings).__name__}")
    return _OptionsBlock(settings, on_reasoning)


def request_settings() -> Mapping[str, Any]:
    """Return the settings of the current request. A model's `request` method calls this."""
    return _OPTIONS.get()[0]


def stream_reasoning(text: str) -> None:
    """Pass a piece of reasoning to the current request's `on_reasoning`, if it has one."""
    if text and (on_reasoning := _OPTIONS.get()[1]):
        on_reasoning(text)


class _OptionsBlock:
    __slots__ = ("_on_reasoning", "_settings", "_token")

    def __init__(self, settings: Mapping[str, Any] | None, on_reasoning: OnText) -> None:
        self._settings, self._on_reasoning = settings, on_reasoning

    def __enter__(self) -> None:
        settings, on_reasoning = _OPTIONS.get()
        if self._settings is not None:
            settings = self._settings
        self._token = _OPTIONS.set((settings, self._on_reasoning or on_reasoning))

    def __exit__(self, *exception: object) -> None:
        _OPTIONS.reset(self._token)


class Model:
    """A language model. `load_model` makes one; to write your own, override `request`.

    Args:
        max_concurrent: The most requests in flight at once, across all users of this object.
        requests_per_minute: Requests are evenly spaced to keep within this.
        tokens_per_minute: The most input and output tokens in any minute.
        fallback: The model to ask when this one is unavailable and has not streamed any text.
        price: What the model charges, from which each reply gets its `usage.dollars`.
    """

    fallback: Model | None = None
    _limit: AbstractAsyncContextManager[None] = nullcontext()
    _requests_per_minute: float | None = None
    _tokens_per_minute: float | None = None
    _max_in_flight = math.inf
    _price: Price | None = None
    _passes_requests_on = False  # If it does, another model paces, traces and prices them.

    def __init__(
        self,
        *,
        max_concurrent: int | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        fallback: Model | None = None,
        price: Price | None = None,
    ) -> None:
        self.fallback = fallback
        if requests_per_minute is not None:
            self._requests_per_minute = _checked_rate("requests_per_minute", requests_per_minute)
        if tokens_per_minute is not None:
            self._tokens_per_minute = _checked_rate("tokens_per_minute", tokens_per_minute)
        if price is not None:
            if not isinstance(price, Price):
                raise TypeError(
                    "price is a clickpen.llm.Price, as in Price(input=2.5, output=10) in dollars "
                    f"per million tokens, not {price!r:.60}"
                )
            self._price = price
        if max_concurrent is not None:
            from clickpen.llm.concurrency import ConcurrencyLimit

            self._limit = ConcurrencyLimit(max_concurrent)

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: Schema | None, on_text: OnText
    ) -> Reply:
        """Send a checked chain once, and raise `ModelError` if that fails.

        If the chain has an `opening`, return only the text that follows it, or raise.
        """
        raise ModelError(f"{type(self).__name__} must override request()")

    def takes_schema_with_tools(self) -> bool:
        """Return True if a request with a schema and tools may end in calls or a typed answer.

        If not, an agent asks for its typed answer in a further request, with no tools.
        """
        return False

    def _fallback_takes_schema_with_tools(self) -> bool:
        return self.fallback is None or self.fallback.takes_schema_with_tools()

    def _model_label(self) -> str:
        return type(self).__name__

    def _rate_limit_key(self) -> Hashable | None:
        """Return what this model has in common with others that share its provider's limit."""
        return None

    def _length_advice(self) -> str:
        return "raise the model's limit on output tokens, which is usually called max_tokens"

    async def complete(
        self,
        chain: Chain,
        tools: Sequence[Tool | Callable[..., Any]] = (),
        *,
        schema: Schema | None = None,
        on_text: OnText = None,
    ) -> Reply:
        """Make one attempt at the next message. `on_text` gets its text as it streams in."""
        if not isinstance(chain, Chain):
            fix = "Chain.from_openai(messages)" if isinstance(chain, list) else "Chain().user(text)"
            raise TypeError(f"a model takes a Chain, as in {fix}, not {chain!r:.60}")
        tools = _as_tools(tools)
        chain.check()
        if isinstance(chain[-1], Assistant):
            raise UnsendableChain(
                "the chain ends with the model's own message: add one with chain.user(text), "
                "or have the model continue some words with chain.prefill(words)"
            )
        if chain.opening and schema:
            raise ModelError("a reply cannot have both a prefill and a type: drop one")
        current, tracer = _OpenRequest(chain, on_text), tracing.tracer
        token = None
        if not self._passes_requests_on:
            token = _OPEN_REQUEST.set(current)
            current.tell_outer()

        def request() -> Awaitable[Reply]:
            if tracer and not current.is_passed_on():
                return tracer.request(self, chain, tools, schema, current.relay)
            return self.request(chain, tools, schema, current.relay)

        try:
            try:
                async with self._limit:
                    if self._passes_requests_on:
                        reply = await self.request(chain, tools, schema, current.relay)
                    else:
                        reply = await self._paced(chain, request, current)
            finally:
                if token:
                    _OPEN_REQUEST.reset(token)
        except ModelUnavailable:
            # Never join two models' text in one stream.
            if self.fallback is None or current.streamed:
                raise
            return await self.fallback.complete(chain, tools, schema=schema, on_text=on_text)
        except ModelError as error:
            # Servers have no common code for a file that they cannot take.
            is_final = current.streamed or isinstance(error, ChainTooLong)
            if is_final or (plainer := with_fewer_files(chain)) is None:
                raise
            return await Model.complete(self, plainer, tools, schema=schema, on_text=on_text)
        if not reply.usage.models:
            reply = answered_by(self._model_label(), reply)
        if not self._passes_requests_on:
            reply = priced(reply, self)
            if not current.has_passed_on:
                count_reply(self._model_label(), reply.usage)
        message = reply.message
        if chain.opening and reply.finish != "refusal":
            message = replace(message, text=current.with_opening(message.text))
        # A user's own model may leave call ids empty, or repeat them.
        if len({call.id for call in message.calls if call.id}) < len(message.calls):
            calls = (replace(c, id=f"call_{len(chain)}_{n}") for n, c in enumerate(message.calls))
            message = replace(message, calls=tuple(calls))
        if message.calls and reply.finish == "stop":
            message = with_calls_as_meant(message, tools)
        return reply if message is reply.message else replace(reply, message=message)

    def _paced(
        self, chain: Chain, request: Callable[[], Awaitable[Reply]], current: _OpenRequest
    ) -> Awaitable[Reply]:
        import clickpen.llm.rate_limit as rate_limit  # It imports asyncio, which is slow.

        tokens = 0
        if self._tokens_per_minute:
            tokens = estimate_tokens(chain.system or "")
            tokens += sum(message_tokens(message, estimate_tokens) for message in chain)
        ticket = rate_limit.Ticket(
            self._model_label(),
            self._requests_per_minute,
            self._tokens_per_minute,
            tokens,
            self._max_in_flight,
            has_fallback=self.fallback is not None,
        )
        limiter = rate_limit.limiter_for(self, self._rate_limit_key())
        return limiter.send(ticket, request, may_resend=lambda: not current.streamed)

    async def ask(
        self,
        chain: Chain | str,
        output: TypeForm[T] = str,  # type: ignore[assignment]
        *,
        corrections: int = 2,
        correction: str = CORRECTION,
        retry: Retry = RETRY,
        on_text: OnText = None,
    ) -> tuple[T, Chain]:
        """Return the model's answer as a value of type `output`, and the chain that ends with it.

        Args:
            corrections: How many times an invalid, empty or cut-off reply is sent back before
                `InvalidOutput` is raised.
            correction: The prompt that sends such a reply back.
            retry: The retry policy for failed requests.
            on_text: Receives the text of every reply as it streams in, including invalid replies.
        """
        if isinstance(chain, str):
            chain = Chain().user(chain)
        parser = parser_for(output)
        while True:
            reply = await self._complete_with_retry(chain, parser.schema, retry, on_text)
            attempt = parser.parse(chain, reply)
            if attempt.problem is None:
                return attempt.value, attempt.chain
            if error := attempt.final_error(corrections):
                raise error
            chain, corrections = attempt.with_correction(correction), corrections - 1

    async def summarize(
        self, chain: Chain, *, keep: int = 6, prompt: str = SUMMARY, lead: str = SUMMARY_LEAD
    ) -> Chain:
        """Return `chain.last(keep)`, preceded by a note that summarises the other messages."""
        kept = chain.last(keep)
        if len(kept) == len(chain):
            return chain
        # The first kept message may be a question from further back, so it is summarised too.
        older = chain[: len(chain) - len(kept) + 1]
        if older[-1] is kept[0]:
            older.pop()
        request = fill_prompt(prompt, conversation=transcript(None, older))
        summary, summary_chain = await self.ask(request)
        start = Chain(chain.system, usage=chain.usage + summary_chain.usage, memory=chain.memory)
        summarised = start.note(fill_prompt(lead, summary=summary)).add(*kept)
        return summarised.prefill(chain.opening)

    async def _complete_with_retry(
        self, chain: Chain, schema: Schema | None, retry: Retry, on_text: OnText
    ) -> Reply:
        import asyncio

        failures = count(1)
        while True:
            try:
                return await self.complete(chain, schema=schema, on_text=on_text)
            except Exception as error:
                if (wait := retry.wait(error, next(failures), os.urandom(4).hex())) is None:
                    raise
            await asyncio.sleep(wait)


def model_label(model: Model) -> str:
    """Return the name that `load_model` was given, or else the name of the model's class."""
    return model._model_label()


def answered_by(name: str, reply: Reply) -> Reply:
    """Return the reply with this model's name in its usage."""
    old = reply.usage
    counts = old.input_tokens, old.output_tokens, old.cached_tokens, old.cache_write_tokens
    usage = Usage(old.requests, *counts, old.dollars, (name,))
    if type(reply) is Reply:  # This is faster than `replace`.
        return Reply(reply.message, usage, reply.finish)
    return replace(reply, usage=usage)


def length_advice(model: Model) -> str:
    """Return what to do about replies that end at this model's token limit."""
    return model._length_advice()


def _checked_rate(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} is a number above 0, not {value!r:.60}")
    return value


def _as_tools(tools: Sequence[Any]) -> Sequence[Tool]:
    """Convert functions to `Tool`s. A sequence of `Tool`s, as flows pass, is returned as it is."""
    if isinstance(tools, dict):  # a toolbox
        return list(tools.values())
    if not callable(tools) and all(isinstance(item, Tool) for item in tools):
        return tools
    return list(toolbox(tools).values())


class _OpenRequest:
    """One call of `complete`: it streams the text, and puts the prefill before it.

    A model's `request` may call another model's `complete`, which then adds the prefill itself. The
    inner call tells the outer one, so that there is one prefill, one span and one count.
    """

    __slots__ = ("_chain", "_inner_texts", "_on_text", "_outer", "has_passed_on", "streamed")

    def __init__(self, chain: Chain, on_text: OnText) -> None:
        self._chain, self._on_text, self.streamed = chain, on_text, False
        self._outer = _OPEN_REQUEST.get()
        self.has_passed_on = False  # If so, an inner call counts the usage.
        self._inner_texts: tuple[str, ...] = ()  # what inner calls have put this prefill on

    def is_passed_on(self) -> bool:
        """Return True if this call does an outer request's work, and is no question on the side."""
        outer = self._outer
        return outer is not None and (
            self._on_text == outer.relay or self._chain[-1] == outer._chain[-1]
        )

    def tell_outer(self) -> None:
        if self._outer and self.is_passed_on():
            self._outer.has_passed_on = True

    def relay(self, text: str) -> None:
        if self._on_text:
            self._on_text(text if self.streamed else self.with_opening(text))
            self.streamed = True

    def with_opening(self, text: str) -> str:
        if not (opening := self._chain.opening):
            return text
        # A wrapper may have removed the inner call's prefill, changed its case or split it up.
        start = text[: len(opening)].casefold()
        has_opening = self._inner_texts and start and opening.casefold().startswith(start)
        if not has_opening or opening + text in self._inner_texts:
            text = opening + text
        if self._outer and self._outer._chain.opening == opening:
            self._outer._inner_texts += (text,)
        return text


_OPEN_REQUEST: ContextVar[_OpenRequest | None] = ContextVar("clickpen open request", default=None)
