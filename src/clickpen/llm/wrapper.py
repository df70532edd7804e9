"""The base class of a model that passes its requests on to another."""

from collections.abc import Sequence
from dataclasses import replace

from clickpen.llm.chain import Chain
from clickpen.llm.messages import Reply
from clickpen.llm.model import Model, OnText, length_advice, model_label
from clickpen.llm.names import load_model
from clickpen.llm.output import Schema
from clickpen.llm.tools import Tool


class ModelWrapper(Model):
    """A model around another, `inner`. Override `request`, and call `super().request` from it.

    The wrapper has the inner model's name, price and abilities. The inner model keeps its limit
    and its fallback, and it alone prices and traces a request.
    """

    _passes_requests_on = True

    def __init__(
        self,
        inner: Model | str,
        *,
        max_concurrent: int | None = None,
        fallback: Model | None = None,
    ) -> None:
        super().__init__(max_concurrent=max_concurrent, fallback=fallback)
        self.inner = inner if isinstance(inner, Model) else load_model(inner)

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: Schema | None, on_text: OnText
    ) -> Reply:
        """Ask the inner model. As from any `request`, the text lacks the chain's opening."""
        if not chain.opening:
            return await self.inner.complete(chain, tools, schema=schema, on_text=on_text)
        unstreamed = chain.opening

        def relay(text: str) -> None:
            nonlocal unstreamed
            text, unstreamed = text.removeprefix(unstreamed), ""
            if on_text:
                on_text(text)

        reply = await self.inner.complete(chain, tools, schema=schema, on_text=on_text and relay)
        if reply.finish == "refusal":
            return reply
        text = reply.message.text.removeprefix(chain.opening)
        return replace(reply, message=replace(reply.message, text=text))

    def takes_schema_with_tools(self) -> bool:
        return self.inner.takes_schema_with_tools() and self._fallback_takes_schema_with_tools()

    def _model_label(self) -> str:
        return model_label(self.inner)

    def _length_advice(self) -> str:
        return length_advice(self.inner)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner!r})"
