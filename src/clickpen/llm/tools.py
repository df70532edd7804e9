"""Tools: functions that a model may call, and the results that go back to it."""

from __future__ import annotations

import dataclasses
import inspect
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack, overload

from clickpen import tracing
from clickpen.functions import TOOL_MARK, Function, InvalidArguments, mark, marks_of, to_text
from clickpen.injection import Hook, Injector, Source, current_memory
from clickpen.json_schemas import without_default_nulls
from clickpen.llm.messages import Document, Image, ToolCall
from clickpen.llm.text import attachment_label
from clickpen.threads import invoke

F = TypeVar("F", bound=Callable[..., Any])

ApprovalRule: TypeAlias = bool | Callable[..., Any]

TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # the strictest provider's rule
_RENAME = "rename one with tool(function, name=...)"


class ToolOptions(TypedDict, total=False):
    name: str | None
    idempotent: bool
    approval: ApprovalRule | None
    when: Callable[..., Any] | None
    timeout: float | timedelta | None
    alone: bool | None


@overload
def tool(function: F, /, **options: Unpack[ToolOptions]) -> F: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
def tool(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    idempotent: bool = False,
    approval: ApprovalRule | None = None,
    when: Callable[..., Any] | None = None,
    timeout: float | timedelta | None = None,
    alone: bool | None = None,
) -> F | Callable[[F], F]:
    """Mark a function or method as a tool. It can still be called as before.

    A tool that is marked again keeps its `approval`, `when`, `timeout` and `alone` by default.

    Args:
        name: The name that the model sees, if not the function's own.
        idempotent: True if running the tool twice is harmless. Otherwise a call that is cut off
            is reported to the model as having an unknown outcome.
        approval: True if a person must approve each call, or a function that decides from some
            of the tool's parameters, by name, as in `lambda amount: amount > 100`. If the function
            returns text, the person sees it.
        when: A function of `Context`, `Live` and `Memory` parameters. While it returns False, the
            model is not shown the tool, and a call of it is refused.
        timeout: The seconds that one call may take, in place of the agent's `tool_timeout`.
        alone: True if a call must wait for the earlier calls of its reply, and the later ones
            for it.
    """
    given: ToolOptions = {"approval": approval, "when": when, "timeout": timeout, "alone": alone}
    if function is None:
        return lambda function: tool(function, **given | {"name": name, "idempotent": idempotent})
    if not callable(function):
        raise TypeError(f"@tool takes its options by name, as in @tool(name={function!r})")
    if not (isinstance(approval, bool | None) or callable(approval)):
        raise TypeError(f"approval is True, False or a function of the arguments, not {approval!r}")
    if not (when is None or callable(when)):
        raise TypeError(f"when is a function that returns True or False, not {when!r}")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not (seconds is None or (isinstance(seconds, int | float) and 0 < seconds <= math.inf)):
        raise ValueError(f"a tool's timeout is a timedelta or seconds above 0, not {timeout!r}")
    options = {
        key: value for key, value in (given | {"timeout": seconds}).items() if value is not None
    }
    options |= {"name": name, "idempotent": idempotent}
    return mark(function, TOOL_MARK, marks_of(function, TOOL_MARK) | options)


@dataclass(frozen=True)
class ToolReturn:
    """What a tool returns to give the model files beside its value, or to change a memory.

    `memory` is the new value of one of the tool's `Memory[...]` parameters, or a tuple of several.
    """

    value: Any
    attachments: Sequence[Image | Document] = ()
    memory: Any = None

    def __post_init__(self) -> None:
        files = tuple(self.attachments) if isinstance(self.attachments, Iterable) else (None,)
        if not all(isinstance(file, Image | Document) for file in files):
            raise TypeError("attachments is a list of Image and Document: attachments=[image]")
        object.__setattr__(self, "attachments", files)


class ToolHidden(Exception):
    """A tool's `when` is false, so the call did not run."""


class Collected:
    """Takes the files of the tool that runs in this task. `Tool.run` returns only the text."""

    __slots__ = ("files", "traced")

    def __init__(self, traced: bool = False) -> None:
        self.files: tuple[Image | Document, ...] = ()
        self.traced = traced  # True if the caller makes the tool's span


COLLECTED: ContextVar[Collected | None] = ContextVar("clickpen tool files", default=None)


def is_tool(value: object) -> bool:
    return inspect.isroutine(value) and hasattr(value, TOOL_MARK)


class Tool(Function):
    """A function as a model sees it: `name`, `description` and `parameters`, a JSON schema."""

    _rename_advice = ""  # The advice for a name clash, if `tool(name=...)` does not apply.
    _is_typed = True  # False if the schema was given, and not made from types

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._set_options(marks_of(function, TOOL_MARK))

    @staticmethod
    def from_schema(
        name: str,
        description: str,
        schema: Mapping[str, Any],
        function: Callable[..., Any],
        *,
        idempotent: bool = False,
        approval: ApprovalRule | None = None,
        when: Callable[..., Any] | None = None,
        timeout: float | timedelta | None = None,
        alone: bool | None = None,
        check_schema: bool = True,
    ) -> Tool:
        """Make a tool whose parameters are a JSON schema. It needs the `jsonschema` extra.

        The options from `idempotent` to `alone` are those of `@tool`. An approval rule takes the
        schema's properties by name, and gets the default, or else None, for one that is left out.

        Args:
            function: Takes the validated arguments as one dict, just as the model gave them, and
                then any `Context`, `Live`, `Memory` and `IdempotencyKey` parameters.
            check_schema: False accepts a schema that is not valid, and then any arguments. Use it
                for the schema of a remote service that validates its own requests.
        """
        if not (isinstance(name, str) and isinstance(description, str) and callable(function)):
            raise TypeError("write Tool.from_schema(name, description, schema, function)")
        options: ToolOptions = {"name": name, "idempotent": idempotent, "approval": approval}
        options |= {"when": when, "timeout": timeout, "alone": alone}
        return _SchemaTool(name, description, schema, tool(function, **options), check_schema)

    def _set_options(self, options: Mapping[str, Any]) -> None:
        self.name = options.get("name") or self.name
        self.idempotent: bool = options.get("idempotent", False)
        if not TOOL_NAME.fullmatch(self.name):
            raise ValueError(
                f"a tool cannot be called {self.name!r}: providers allow up to 64 ASCII letters, "
                "digits, '_' and '-'. Rename it with tool(function, name=...)."
            )
        self.approval: ApprovalRule = options.get("approval", False)
        # These names are private, because a subclass may have its own `timeout`.
        self._timeout: float | None = options.get("timeout")
        self._alone = bool(options.get("alone"))
        self._when = Hook(options["when"], f"{self.name}'s `when`") if "when" in options else None
        self._answer: Any = options.get("answer")  # the `AnswerType` of a question to the user
        self._handoff: str | None = options.get("handoff")  # the agent that it hands over to
        self._changes = self.memory_types  # The functions below only read their memories.
        if self._when:
            self._also_injects(self._when)
        if callable(self.approval):
            own = Injector.of(self.approval)
            self._also_injects(own)
            # An unannotated parameter of the rule may name an injected parameter of the tool.
            both = (self._injector.parameters | own.parameters).items()
            injected = {name: item for name, item in both if item.source is not Source.KEY}
            self._rule_params = self._check_rule(self.approval, list(injected))
            wanted = {name: item for name, item in injected.items() if name in self._rule_params}
            self._rule_injector = Injector(wanted)

    def validate(self, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments that the tool would run with, or raise `InvalidArguments`.

        A null stands for the default of a parameter that cannot be null.
        """
        try:
            return super().validate(arguments)
        except InvalidArguments:
            if (plainer := self._without_nulls(arguments)) is arguments:
                raise
        return super().validate(plainer)

    def _without_nulls(self, arguments: str | Mapping[str, Any]) -> str | Mapping[str, Any]:
        if isinstance(arguments, str) and "null" in arguments:
            with suppress(ValueError):
                given = ToolCall("", "", arguments).args
                if (plainer := self._plainer(given)) != given:
                    return json.dumps(plainer)
        return arguments

    def _plainer(self, arguments: dict[str, Any]) -> Any:
        return without_default_nulls(arguments, self.parameters, factories=self._is_typed)

    def _also_injects(self, other: Injector) -> None:
        self.context_types += other.context_types
        self.live_types += other.live_types
        self.memory_types += other.memory_types

    async def _is_offered(self, context: object) -> bool:
        return self._when is None or bool(await self._when.call(context))

    async def why_ask(
        self, arguments: str, *, context: object = None, in_doubt: Sequence[str] = ()
    ) -> str | None:
        """Return why a person must approve this call, or None if no approval is needed.

        `in_doubt` has the arguments of earlier calls whose outcome is unknown. Raises
        `InvalidArguments` if `arguments` do not fit the tool.
        """
        values, reasons = self.validate(arguments), []
        for earlier in () if self.idempotent else in_doubt:
            with suppress(InvalidArguments):
                if earlier == arguments or self.validate(earlier) == values:
                    reasons = ["it repeats a call that may already have taken effect"]
        verdict: object = self.approval
        if callable(self.approval):
            try:
                values |= self._rule_injector.values(context)
                values |= await self._rule_injector.clients(context)
                verdict = await invoke(self.approval, **{n: values[n] for n in self._rule_params})
            except Exception as error:
                import logging

                logging.getLogger("clickpen").exception("%s's approval rule failed", self.name)
                verdict = f"its approval rule failed: {type(error).__name__}: {error}"
        if verdict:
            reasons.append(verdict if isinstance(verdict, str) else "")
        return "; ".join(filter(None, reasons)) if reasons else None

    def shown(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments for display, with the defaults that it leaves out."""
        from pydantic_core import to_json

        defaults = _defaults_of(self.parameters)
        arguments = self._plainer(arguments)
        rest = {name: value for name, value in defaults.items() if name not in arguments}
        return dict(json.loads(to_json(arguments | rest, inf_nan_mode="strings")))

    async def run(self, arguments: str, *, context: object = None, key: str = "") -> str:
        """Call the function and return its result as text: a string as it is, the rest as JSON.

        An image or a document appears in the text by name.
        """
        if self._when and not await self._is_offered(context):
            raise ToolHidden(f"{self.name} is not available now.")
        if tracing.tracer and not ((collected := COLLECTED.get()) and collected.traced):
            work = partial(self._run, arguments, context, key)
            return await tracing.tracer.tool(self.name, arguments, work)
        return self._unpack(await self.call(arguments, context=context, key=key))

    async def _run(self, arguments: str, context: object, key: str) -> str:
        return self._unpack(await self.call(arguments, context=context, key=key))

    def _unpack(self, value: object) -> str:
        """Return a result's text. Its files go to `COLLECTED`, and its memory to the scope."""
        if isinstance(value, str):
            return value
        files: list[Image | Document] = []
        if isinstance(value, ToolReturn):
            self._remember(value.memory)
            files, value = list(value.attachments), value.value
        text = to_text(value)
        if "media_type" in text:  # This is faster than searching each large result for files.
            inside: list[Image | Document] = []
            if (named := _name_files(value, inside)) and inside:
                files, text = inside + files, to_text(named)
        if files and (collected := COLLECTED.get()):
            collected.files = tuple(files)
        return text

    def _remember(self, memory: object) -> None:
        for value in memory if isinstance(memory, tuple) else () if memory is None else (memory,):
            if (cls := type(value)) not in self._changes:
                raise TypeError(
                    f"{self.name} ran, but it returned a {cls.__name__} as memory and has no "
                    f"Memory[{cls.__name__}] parameter, so parallel calls could lose the update"
                )
            current_memory(cls).set(value)

    def _parameter_names(self) -> list[str]:
        """Return the names of the parameters that the model supplies."""
        return list(self._fields)

    def _check_rule(self, rule: Callable[..., Any], injected: list[str]) -> list[str]:
        """Check an approval rule's signature, and return the names of the parameters it takes."""
        known = [*self._parameter_names(), *injected]
        params = inspect.signature(rule).parameters
        for name, param in params.items():
            by_name = param.kind not in (param.POSITIONAL_ONLY, param.VAR_POSITIONAL)
            optional = param.default is not param.empty or param.kind is param.VAR_KEYWORD
            if not (by_name and (name in known or optional)):
                raise TypeError(
                    f"the approval rule of {self.name} takes {name!r}, but it gets the tool's "
                    f"parameters, by name: {', '.join(known) or 'there are none'}"
                )
        takes_all = any(param.kind is param.VAR_KEYWORD for param in params.values())
        return [name for name in known if takes_all or name in params]

    def __repr__(self) -> str:
        return f"Tool({self.name})"


class _SchemaTool(Tool):
    """The tool of `Tool.from_schema`. A JSON schema takes the place of the pydantic model."""

    _rename_advice = "give one another name"
    _is_typed = False

    def __init__(
        self,
        name: str,
        description: str,
        schema: Mapping[str, Any],
        function: Callable[..., Any],
        strict: bool,
    ) -> None:
        from clickpen.llm.schema_validator import SchemaValidator

        try:
            schema = dict(json.loads(json.dumps({**schema}, allow_nan=not strict)))
        except (TypeError, ValueError) as error:
            raise TypeError(f"the schema of {name} must be a dict of JSON: {error}") from None
        self._validator = SchemaValidator(name, schema, strict)
        given = schema.get("properties") or {}
        properties = {key: _object_schema(value) for key, value in given.items()}
        self.name, self.description = name, description
        # OpenAI requires `properties`, even if it is empty.
        self.parameters = schema | {"type": "object", "properties": properties}
        self._function, self.takes_state = function, False
        self._injector = Hook(function, f"the function of {name}", ["a dict of the arguments"])
        if shared := properties.keys() & self._injector.parameters:
            raise TypeError(
                f"{min(shared)!r} is also in the schema of {name}: rename the parameter"
            )
        self.context_types = self.live_types = self.memory_types = ()
        self._also_injects(self._injector)
        self._set_options(marks_of(function, TOOL_MARK))

    def validate(self, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
        """Return the checked arguments. An omitted argument gets its default, or else None."""
        omitted = dict.fromkeys(self._parameter_names()) | self.defaults
        return omitted | self._validator.check(self._without_nulls(arguments))

    @property
    def defaults(self) -> dict[str, Any]:
        return _defaults_of(self.parameters)

    def bind(
        self,
        arguments: str | Mapping[str, Any],
        *,
        context: object = None,
        key: str = "",
        state: Mapping[str, Any] | None = None,
    ) -> Callable[[], Any]:
        checked = self._validator.check(self._without_nulls(arguments))
        injected = self._injector.values(context, key)

        async def call() -> Any:
            clients = await self._injector.clients(context)
            return await invoke(self._function, checked, **injected, **clients)

        return call if self.live_types else partial(self._function, checked, **injected)

    def _parameter_names(self) -> list[str]:
        return list(self.parameters["properties"])


def _object_schema(schema: object) -> dict[str, Any]:
    """JSON Schema allows `true` and `false` as schemas. Return the equivalent object."""
    if isinstance(schema, dict):
        return schema
    return {} if schema else {"not": {}}


def _defaults_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties", {})
    return {name: prop["default"] for name, prop in properties.items() if "default" in prop}


def _name_files(value: Any, files: list[Image | Document], depth: int = 20) -> Any:
    """Return a value with a label in place of each image and document, and add those to `files`."""
    if isinstance(value, Image | Document):
        files.append(value)
        return attachment_label(value)
    if dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(type(value), "model_fields"):
        fields = type(value).model_fields
        value = {name: getattr(value, name) for name in fields if not fields[name].exclude}
    if depth and isinstance(value, Mapping):
        return {key: _name_files(item, files, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_name_files(item, files, depth - 1) for item in value]
    return value


def toolbox(functions: Iterable[Callable[..., Any] | Tool]) -> dict[str, Tool]:
    """Return the tools by name. Raises `ValueError` if two have the same name."""
    if callable(functions):
        raise TypeError("tools is a list: write tools=[function]")
    tools: dict[str, Tool] = {}
    for function in functions:
        if isinstance(function, Mapping):
            raise TypeError(
                "a tool is a function, not its JSON schema: pass the function itself, "
                "and the schema is made from its annotations and docstring. Or use "
                "Tool.from_schema, or HostedTool for one that the provider runs"
            )
        if isinstance(function, Iterable) and not (callable(function) or isinstance(function, str)):
            raise TypeError(f"{function!r:.60} is several tools: unpack it, as in tools=[*them]")
        new = function if isinstance(function, Tool) else Tool(function)
        if (first := tools.setdefault(new.name, new)) is not new:
            advice = new._rename_advice or first._rename_advice or _RENAME
            raise ValueError(f"two tools are called {new.name!r}: {advice}")
    return tools
