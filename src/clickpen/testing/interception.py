"""Intercepts the requests of models that the code under test has created for itself.

Every named model sends through `HttpModel.request` or `LocalModel.request`. Both are patched on the
class while a handler is installed, so it does not matter when or on which thread a model was made.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from clickpen.llm.chain import Chain
from clickpen.llm.local.model import LocalModel
from clickpen.llm.messages import Reply
from clickpen.llm.model import Model, OnText, model_label
from clickpen.llm.output import Schema
from clickpen.llm.providers.http_model import HttpModel
from clickpen.llm.tools import Tool
from clickpen.testing.clock import real_speed


@dataclass(frozen=True, slots=True)
class InterceptedRequest:
    """A model request, with the original method that would have sent it."""

    model: Model
    method: Callable[..., Awaitable[Reply]]
    chain: Chain
    tools: Sequence[Tool]
    schema: Schema | None
    on_text: OnText

    @property
    def name(self) -> str:
        return model_label(self.model)

    async def send(self) -> Reply:
        with real_speed():
            return await self.method(self.model, self.chain, self.tools, self.schema, self.on_text)


Handler: TypeAlias = Callable[[InterceptedRequest], Awaitable[Reply]]
SchemaRule: TypeAlias = Callable[[Model, bool], bool]
"""Answers `takes_schema_with_tools` for a named model, given the model's own answer."""

_handlers: list[tuple[Handler, SchemaRule]] = []  # The last pair answers.
_patches = ExitStack()


@contextmanager
def intercepted(
    handler: Handler, schema_rule: SchemaRule = lambda model, own: own, *, last_resort: bool = False
) -> Iterator[None]:
    """Route every named model's requests to a handler. Other handlers override a `last_resort`."""
    if not _handlers:
        for cls in (HttpModel, LocalModel):
            _patches.enter_context(diverted(cls, lambda caught: _handlers[-1][0](caught)))
            _patches.enter_context(_following_schema_rule(cls))
    pair = handler, schema_rule
    _handlers.insert(0 if last_resort else len(_handlers), pair)
    try:
        yield
    finally:
        _handlers.remove(pair)
        if not _handlers:
            _patches.close()


@contextmanager
def _following_schema_rule(cls: type[Model]) -> Iterator[None]:
    method = cls.takes_schema_with_tools

    def takes_schema_with_tools(self: Model) -> bool:
        return _handlers[-1][1](self, method(self))

    cls.takes_schema_with_tools = takes_schema_with_tools  # type: ignore[method-assign]
    try:
        yield
    finally:
        cls.takes_schema_with_tools = method  # type: ignore[method-assign]


@contextmanager
def diverted(cls: type[Model], handler: Handler) -> Iterator[None]:
    """Route the requests of a class that defines `request` to a handler."""
    method = vars(cls)["request"]

    async def request(self: Model, *args: Any) -> Reply:
        return await handler(InterceptedRequest(self, method, *args))

    cls.request = request  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        cls.request = method  # type: ignore[method-assign]


class InterceptionError(AssertionError):
    """The pytest plugin shows this error without a traceback, because its message says enough."""


class Interceptor:
    """A `with` block that raises its first error again at the end, in case an agent swallowed it.

    It is not a generator, so that a failure's traceback has no `contextlib` frame.
    """

    def __init__(self, *patches: AbstractContextManager[None]) -> None:
        self._patches, self._stack = patches, ExitStack()
        self._first_error = ""

    def fail(self, message: str) -> InterceptionError:
        self._first_error = self._first_error or message
        return InterceptionError(message)

    def finish(self) -> None:
        """Run the final checks of a block that has ended without an error."""

    def __enter__(self) -> None:
        for patch in self._patches:
            self._stack.enter_context(patch)

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        __tracebackhide__ = True
        self._stack.close()
        if self._first_error and kind is not KeyboardInterrupt:
            raise InterceptionError(self._first_error) from None
        if kind is None:
            self.finish()


class RealModelBlocker(Interceptor):
    """Fails every request that no other handler takes."""

    def __init__(self) -> None:
        super().__init__(intercepted(self._refuse, last_resort=True))

    async def _refuse(self, caught: InterceptedRequest) -> Reply:
        raise self.fail(
            f"this test asked the real model {caught.name}, after {caught.chain[-1]!r:.200}.\n"
            "Nothing was sent. Use the scripted_model fixture, or mark the test `recorded`, "
            "or mark it `real_model` to let it through."
        )
