"""One model request of an agent: its system prompt, the tools on offer, and the user's hooks.

All of this runs in the request's task, so the user's functions may do I/O, and run again if the
request is repeated. If any of them took part, the reply records what was really sent.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from clickpen.flows.streaming import reasoning_callback, text_callback
from clickpen.injection import Hook, MemoryScope, hooks_of
from clickpen.llm.chain import Chain
from clickpen.llm.hosted import HostedTool
from clickpen.llm.messages import Assistant, Reply, User
from clickpen.llm.model import Model, model_label, request_options
from clickpen.llm.names import load_model
from clickpen.llm.output import OutputParser, Schema
from clickpen.llm.prices import require_price
from clickpen.llm.tools import Tool

SystemPrompt: TypeAlias = str | Callable[..., Any] | None
Purpose: TypeAlias = Literal["reply", "summary"]


@dataclass(frozen=True)
class ModelRequest:
    """What a `before_model` hook gets, and returns with changes. They last for this one request.

    `model` may be set to a model's name. `settings` has fields for the provider, such as
    `temperature` or `tool_choice`.
    """

    chain: Chain
    tools: Sequence[Tool]
    model: Model | str
    settings: Mapping[str, Any] = field(default_factory=dict)
    purpose: Purpose = "reply"

    @property
    def first(self) -> bool:
        """True if this asks for a reply, and the model has not replied since the user spoke."""
        for message in reversed(self.chain.messages):
            if isinstance(message, Assistant):
                return False
            if isinstance(message, User) and not message.note:
                break
        return self.purpose == "reply"


@dataclass(frozen=True)
class SentRequest:
    """A request as the model received it, with the names of its tools, model and output type."""

    chain: Chain
    tools: tuple[str, ...]
    model: str
    settings: dict[str, Any]
    schema: str | None = None


@dataclass(frozen=True)
class TypedReply:
    """A reply read as the agent's output type. `problem` is None if `value` is valid."""

    value: Any = None
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class DetailedReply(Reply):
    """A reply with its request. `system` is the text that a system prompt's function returned."""

    sent: SentRequest | None = None
    system: str | None = None
    typed: TypedReply | None = None


class Requester:
    """Sends an agent's requests, through its `system` function and its hooks."""

    def __init__(self, system: SystemPrompt, before_model: object, after_model: object) -> None:
        if not (isinstance(system, str | None) or callable(system)):
            raise TypeError(f"system is text, or a function that returns text, not {system!r:.60}")
        self._system = Hook(system, "the system prompt's function") if callable(system) else None
        self._before = hooks_of(before_model, "before_model", ["the ModelRequest"])
        self._after = hooks_of(after_model, "after_model", ["the Reply"])
        self.hooks = (*filter(None, [self._system]), *self._before, *self._after)
        self._named_models: dict[str, Model] = {}

    @property
    def may_change_model(self) -> bool:
        return bool(self._before)

    async def send(
        self,
        request: ModelRequest,
        context: object,
        progress: Callable[[object], None] | None,
        *,
        schema: Schema | None = None,
        offer: OutputParser | None = None,
        priced: bool = False,
    ) -> DetailedReply:
        """Prepare a request, send it once, and pass its reply through the hooks.

        Args:
            schema: The form that the reply must have.
            offer: The output type, which is asked for if the model takes a schema beside tools.
            priced: True if a budget in dollars applies, so that the model must have a price.
        """
        with MemoryScope(request.chain.memory):
            request, system = await self.prepare(request, context)
            model, chain = self._model(request.model), request.chain
            if priced:
                require_price(model)
            if offer and (chain.opening or not model.takes_schema_with_tools()):
                offer = None
            schema = offer.schema if offer else schema
            reply = await complete(model, chain, request.tools, schema, progress, request.settings)
            reply = await self.review(reply, context)
        typed = None
        if offer and not reply.message.calls and reply.finish == "stop":
            attempt = offer.parse(chain, reply)  # Validators may be impure, so they run here.
            reply, typed = attempt.reply, TypedReply(attempt.value, attempt.problem)
        names, settings = tuple(tool.name for tool in request.tools), dict(request.settings)
        sent = SentRequest(chain, names, model_label(model), settings, schema and schema.name)  # type: ignore[arg-type]
        return DetailedReply(reply.message, reply.usage, reply.finish, sent, system, typed)

    async def prepare(
        self, request: ModelRequest, context: object
    ) -> tuple[ModelRequest, str | None]:
        """Return a request as it will be sent, and what the system prompt's function returned."""
        system = await self._system_prompt(context) if request.purpose == "reply" else None
        if system is not None:
            request = replace(request, chain=request.chain.with_system(system or None))
        tools = [tool for tool in request.tools if await tool._is_offered(context)]
        return await self._through_hooks(replace(request, tools=tuple(tools)), context), system

    async def _system_prompt(self, context: object) -> str | None:
        if self._system is None:
            return None
        text = await self._system.call(context)
        if not isinstance(text, str):
            raise TypeError(f"the system prompt's function returns text, not {type(text).__name__}")
        return text

    async def _through_hooks(self, request: ModelRequest, context: object) -> ModelRequest:
        offered = {tool.name for tool in request.tools}
        for hook in self._before:
            request = _checked(await hook.call(context, request), request, "before_model")
        if not isinstance(request.chain, Chain):
            raise TypeError(
                f"a ModelRequest's chain is a Chain, not {type(request.chain).__name__}"
            )
        for tool in request.tools:
            if not (isinstance(tool, HostedTool) or getattr(tool, "name", None) in offered):
                raise ValueError(
                    f"a before_model hook added {tool!r:.60}, which the agent could not run: put "
                    "it in the agent's tools, and hide it with @tool(when=...) or with the hook"
                )
        try:
            settings = json.loads(json.dumps({**request.settings}, allow_nan=False))
        except (TypeError, ValueError):
            raise TypeError("a ModelRequest's settings are a dictionary of JSON values") from None
        return replace(request, settings=settings)

    async def review(self, reply: Reply, context: object) -> Reply:
        usage = reply.usage  # No hook can hide a request's cost from a budget.
        for hook in self._after:
            reply = _checked(await hook.call(context, reply), reply, "after_model")
        if not isinstance(reply.message, Assistant):
            raise TypeError(
                f"a Reply's message is an Assistant, not {type(reply.message).__name__}: write "
                "replace(reply, message=replace(reply.message, text=...))"
            )
        return reply if reply.usage is usage else replace(reply, usage=usage)

    def _model(self, model: Model | str) -> Model:
        if isinstance(model, Model):
            return model
        if model not in self._named_models:  # Each model has its own connections, so keep it.
            self._named_models[model] = load_model(model)
        return self._named_models[model]


class SummaryModel(Model):
    """Sends each request of `Model.summarize` through an agent's hooks."""

    def __init__(self, requester: Requester, request: ModelRequest, context: object) -> None:
        self._requester, self._request, self._context = requester, request, context

    async def complete(self, chain: Chain, *args: object, **options: object) -> Reply:
        request = replace(self._request, chain=replace(chain, memory=self._request.chain.memory))
        return plain(await self._requester.send(request, self._context, None))


async def complete(
    model: Model,
    chain: Chain,
    tools: Sequence[Tool],
    schema: Schema | None,
    progress: Callable[[object], None] | None,
    settings: Mapping[str, Any] | None = None,
) -> Reply:
    """Send a request as it is, and publish its text and reasoning as they arrive."""
    on_reasoning = reasoning_callback(progress) if progress else None
    on_text = text_callback(progress, schema) if progress else None
    with request_options(settings=settings, on_reasoning=on_reasoning):
        return await model.complete(chain, tools, schema=schema, on_text=on_text)


def plain(reply: Reply) -> Reply:
    """Return a reply without its request, which only the run's history keeps."""
    if type(reply) is DetailedReply:
        return Reply(reply.message, reply.usage, reply.finish)
    return reply


def _checked(returned: Any, given: Any, hook: str) -> Any:
    """Return a hook's result. None means that it changes nothing."""
    if returned is None:
        return given
    expected = Reply if isinstance(given, Reply) else type(given)
    if not isinstance(returned, expected):
        raise TypeError(
            f"a hook in {hook} returns a {expected.__name__} or None, not "
            f"{type(returned).__name__}: make a changed copy with dataclasses.replace"
        )
    return returned
