"""Catching the requests of models that the code under test has made for itself.

Every model that has a name sends through one of two methods. They are replaced while anyone
listens, for all threads, so it does not matter when or where a model was made.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from clickpen.llm.chain import Chain
from clickpen.llm.local.model import DEFAULT_SOURCE, LocalModel
from clickpen.llm.messages import Reply
from clickpen.llm.model import Model, OnText
from clickpen.llm.output import Schema
from clickpen.llm.providers.http_model import HttpModel
from clickpen.llm.tools import Tool
from clickpen.testing.clock import real_speed


@dataclass(frozen=True, slots=True)
class Asking:
    """A request that has been caught, with the method that would have sent it."""

    model: Model
    method: Callable[..., Awaitable[Reply]]
    chain: Chain
    tools: Sequence[Tool]
    schema: Schema | None
    on_text: OnText

    @property
    def name(self) -> str:
        if isinstance(self.model, LocalModel):
            return "local" if self.model.source == DEFAULT_SOURCE else f"local:{self.model.source}"
        return self.model.label if isinstance(self.model, HttpModel) else type(self.model).__name__

    async def send(self) -> Reply:
        """Make the request after all."""
        with real_speed():
            return await self.method(self.model, self.chain, self.tools, self.schema, self.on_text)


Handler: TypeAlias = Callable[[Asking], Awaitable[Reply]]

_handlers: list[Handler] = []  # the last one answers
_patches = ExitStack()


@contextmanager
def intercepted(handler: Handler, *, last_resort: bool = False) -> Iterator[None]:
    """Give this the requests of every named model. A `last_resort` yields to all other handlers."""
    if not _handlers:
        for cls in (HttpModel, LocalModel):
            _patches.enter_context(diverted(cls, lambda asking: _handlers[-1](asking)))
    _handlers.insert(0 if last_resort else len(_handlers), handler)
    try:
        yield
    finally:
        _handlers.remove(handler)
        if not _handlers:
            _patches.close()


@contextmanager
def diverted(cls: type[Model], handler: Handler) -> Iterator[None]:
    """Give this the requests of a class that defines `request`."""
    method = vars(cls)["request"]

    async def request(self: Model, *parts: Any) -> Reply:
        return await handler(Asking(self, method, *parts))

    cls.request = request  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        cls.request = method  # type: ignore[method-assign]


class Watch:
    """A block that fails at its end with its first complaint, which an agent may have swallowed.

    It is no generator, so that a report of the failure shows no frame of `contextlib`.
    """

    def __init__(self, *patches: AbstractContextManager[None]) -> None:
        self._patches, self._undo = patches, ExitStack()
        self._complaint = ""

    def complain(self, why: str) -> Complaint:
        self._complaint = self._complaint or why
        return Complaint(why)

    def finish(self) -> None:
        """The block has ended well."""

    def __enter__(self) -> None:
        for patch in self._patches:
            self._undo.enter_context(patch)

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        __tracebackhide__ = True
        self._undo.close()
        if self._complaint and kind is not KeyboardInterrupt:
            raise Complaint(self._complaint) from None
        if kind is None:
            self.finish()


class Complaint(AssertionError):
    """Its message says all, so it needs no traceback."""


class Guard(Watch):
    """Refuses each request that nobody else takes."""

    def __init__(self) -> None:
        super().__init__(intercepted(self._refuse, last_resort=True))

    async def _refuse(self, asking: Asking) -> Reply:
        raise self.complain(
            f"this test asked the real model {asking.name}, after {asking.chain[-1]!r:.200}.\n"
            "Nothing was sent. Use the scripted_model fixture, or mark the test `recorded`, "
            "or mark it `real_model` to let it through."
        )
