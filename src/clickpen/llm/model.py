"""What every model is: `request`, which a provider writes, and all that is built on it.

`complete` makes one attempt. Retrying belongs to whoever calls it, a flow's task or `ask`, so that
it happens in one layer.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from itertools import count
from typing import Any, TypeAlias, TypeVar, overload

from typing_extensions import TypeForm

from clickpen import tracing
from clickpen.core.retry import Retry
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.errors import ModelError, ModelUnavailable
from clickpen.llm.limit import Limit
from clickpen.llm.messages import Assistant, Reply
from clickpen.llm.output import CORRECTION, Schema, shape
from clickpen.llm.reading import fill, transcript
from clickpen.llm.tools import Tool, toolbox

T = TypeVar("T")

OnText: TypeAlias = Callable[[str], None] | None

RETRY = Retry(4, on=ModelUnavailable)
SUMMARY = (
    "Summarise this conversation for someone who must carry it on. Keep names, numbers, "
    "decisions, and what has been done already.\n\n{conversation}"
)
SUMMARY_LEAD = "A summary of the conversation so far:\n{summary}"


class Model:
    """Continues a chain. `load_model` makes one; to write your own, override `request`.

    Args:
        max_concurrent: The most requests at once, among all who share this object.
        fallback: Asked in this one's place when it is unavailable and has said nothing yet.
    """

    fallback: Model | None = None
    _limit: AbstractAsyncContextManager[None] = nullcontext()

    def __init__(self, *, max_concurrent: int | None = None, fallback: Model | None = None) -> None:
        self.fallback = fallback
        if max_concurrent is not None:
            self._limit = Limit(max_concurrent)

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: Schema | None, on_text: OnText
    ) -> Reply:
        """Send a chain that has been checked, once, and raise `ModelError` if that fails.

        If the chain has an `opening`, give only what follows it, or refuse.
        """
        raise ModelError(f"{type(self).__name__} must override request()")

    async def complete(
        self,
        chain: Chain,
        tools: Sequence[Tool | Callable[..., Any]] = (),
        *,
        schema: Schema | None = None,
        on_text: OnText = None,
    ) -> Reply:
        """One attempt at the next message. `on_text` gets each piece of its text as it arrives."""
        if not isinstance(chain, Chain):
            how = "Chain.from_openai(messages)" if isinstance(chain, list) else "Chain().user(text)"
            raise TypeError(f"a model takes a Chain, as in {how}, not {chain!r:.60}")
        tools = _as_tools(tools)
        chain.check()
        if isinstance(chain[-1], Assistant):
            raise UnsendableChain(
                "the chain ends with the model's own message: add one with chain.user(text), "
                "or have the model continue some words with chain.prefill(words)"
            )
        if chain.opening and schema:
            raise ModelError("a reply cannot have both a prefill and a type: drop one")
        begun = False

        def relay(text: str) -> None:
            nonlocal begun
            if on_text:
                on_text(text if begun else chain.opening + text)
                begun = True

        try:
            async with self._limit:
                if tracing.tracer:
                    reply: Reply = await tracing.tracer.request(self, chain, tools, schema, relay)
                else:
                    reply = await self.request(chain, tools, schema, relay)
        except ModelUnavailable:
            if self.fallback is None or begun:  # two models' words must not join into one text
                raise
            return await self.fallback.complete(chain, tools, schema=schema, on_text=on_text)
        said = reply.message
        if chain.opening and reply.finish != "refusal":
            said = replace(said, text=chain.opening + said.text)
        if len({call.id for call in said.calls if call.id}) < len(
            said.calls
        ):  # from your own model
            calls = (replace(c, id=f"call_{len(chain)}_{n}") for n, c in enumerate(said.calls))
            said = replace(said, calls=tuple(calls))
        return reply if said is reply.message else replace(reply, message=said)

    @overload
    async def ask(
        self,
        chain: Chain | str,
        *,
        corrections: int = 2,
        correction: str = CORRECTION,
        retry: Retry = RETRY,
        on_text: OnText = None,
    ) -> tuple[str, Chain]: ...
    @overload
    async def ask(
        self,
        chain: Chain | str,
        output: TypeForm[T],
        *,
        corrections: int = 2,
        correction: str = CORRECTION,
        retry: Retry = RETRY,
        on_text: OnText = None,
    ) -> tuple[T, Chain]: ...
    async def ask(
        self,
        chain: Chain | str,
        output: Any = str,
        *,
        corrections: int = 2,
        correction: str = CORRECTION,
        retry: Retry = RETRY,
        on_text: OnText = None,
    ) -> tuple[Any, Chain]:
        """The model's answer as a value of this type, and the chain that ends with it.

        Args:
            corrections: How often a reply that is invalid, empty or cut off is sent back. After
                that, this raises `InvalidOutput`.
            correction: What the model is told then.
            retry: For requests that fail in a way that may pass.
            on_text: Gets the text of every reply as it arrives, of those that fail too.
        """
        chain, wanted = Chain().user(chain) if isinstance(chain, str) else chain, shape(output)
        while True:
            attempt = wanted.judge(chain, await self._retried(chain, wanted.schema, retry, on_text))
            if attempt.problem is None:
                return attempt.value, attempt.chain
            if error := attempt.final(corrections):
                raise error
            chain, corrections = attempt.corrected(correction), corrections - 1

    async def summarize(
        self,
        chain: Chain,
        *,
        keep: int = 6,
        prompt: str = SUMMARY,
        lead: str = SUMMARY_LEAD,
    ) -> Chain:
        """The chain's `last(keep)` messages, after a summary of the rest as a note."""
        kept = chain.last(keep)
        if len(kept) == len(chain):
            return chain
        # The first that is kept may be a question from further back, so it is summarised too.
        older = chain[: len(chain) - len(kept) + 1]
        older = older[:-1] if older[-1] is kept[0] else older
        summary, asked = await self.ask(fill(prompt, conversation=transcript(None, older)))
        start = Chain(chain.system, usage=chain.usage + asked.usage)
        summarised = start.note(fill(lead, summary=summary)).add(*kept)
        return summarised.prefill(chain.opening)

    async def _retried(
        self, chain: Chain, schema: Schema | None, retry: Retry, on_text: OnText
    ) -> Reply:
        failures = count(1)
        while True:
            try:
                return await self.complete(chain, schema=schema, on_text=on_text)
            except Exception as error:
                if (wait := retry.wait(error, next(failures), os.urandom(4).hex())) is None:
                    raise
            await asyncio.sleep(wait)


def _as_tools(tools: Sequence[Any]) -> Sequence[Tool]:
    """The same sequence if it has only `Tool`s, as a flow's has."""
    if isinstance(tools, dict):  # a toolbox
        return list(tools.values())
    if not callable(tools) and all(isinstance(each, Tool) for each in tools):
        return tools
    return list(toolbox(tools).values())
