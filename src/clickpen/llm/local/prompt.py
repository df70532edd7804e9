"""Tool calls for a model whose chat template has none: what it is told, and how it is read.

The chain is rewritten as plain turns, and a JSON schema holds each reply to one call or an answer:
`{"tool": NAME, "arguments": {...}}` or `{"tool": "none", "answer": TEXT}`. Both open alike, so that
the model chooses among names: asked to choose between two keys, a small one answers by guessing.
Worked examples teach the pattern.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.local.sketch import sketch
from clickpen.llm.messages import Assistant, Message, Reply, ToolCall, ToolResult, User
from clickpen.llm.output import Schema
from clickpen.llm.providers.history import fresh_id, replayed_arguments, with_note
from clickpen.llm.tools import Tool


@dataclass(frozen=True, slots=True)
class Prompt:
    """All that is added to a chain. Change it with `dataclasses.replace(PROMPT, ...)`.

    Attributes:
        instructions: Follows the chain's own system prompt, and precedes the list of tools.
        example_tools: Lines for the tools of the examples, which are listed but cannot be called.
        examples: Messages that precede the chain's own.
        result: How a tool's result is reported, with `{}` for its text.
        error: The same for a call that failed.
        output: Follows the chain when a type is asked for, with `{schema}` for a sketch of it.
            A grammar holds the reply to the type, but the model cannot see a grammar.
    """

    instructions: str
    example_tools: tuple[str, ...] = ()
    examples: tuple[Message, ...] = ()
    result: str = "Result: {}"
    error: str = "Error: {}"
    output: str = "Reply in JSON of this form:\n{schema}"

    def asking(self, chain: Chain, schema: Schema) -> Chain:
        """The chain, and the form that its reply must take."""
        return with_note(chain, self.output.replace("{schema}", sketch(schema.json)))

    def render(self, chain: Chain, tools: Sequence[Tool]) -> Chain:
        """The chain as the model sees it, with no calls or results left in it."""
        if not tools:
            return Chain(chain.system).add(*self._turns(chain, as_json=False))
        names = {tool.name for tool in tools}
        # One list for examples and question: given a list each, a small model picks the first tool.
        listed = [line for line in self.example_tools if line.partition("(")[0] not in names]
        system = "\n".join([self.instructions, *listed, *map(_signature, tools)])
        messages = [*_without(self.examples, names), *chain]
        system = f"{chain.system}\n\n{system}" if chain.system else system
        return Chain(system).add(*self._turns(messages, as_json=True))

    def _turns(self, messages: Iterable[Message], *, as_json: bool) -> Iterator[Message]:
        """Each call becomes a turn, followed at once by its result. The roles alternate."""
        calls: dict[str, ToolCall] = {}
        heard: list[str] = []
        for message in messages:
            said = None
            match message:
                case User(text):
                    heard.append(text)
                case Assistant(text, ()):
                    said = _json({"tool": "none", "answer": text}) if as_json else text
                case Assistant():
                    calls = {call.id: call for call in message.calls}
                case ToolResult(id):
                    arguments = json.loads(replayed_arguments(calls[id]))
                    said = _json({"tool": calls[id].name, "arguments": arguments})
            if said is not None:
                yield from [User("\n\n".join(heard))] if heard else []
                yield Assistant(said)
                heard = []
            if isinstance(message, ToolResult):
                heard.append((self.error if message.error else self.result).format(message.text))
        yield from [User("\n\n".join(heard))] if heard else []


def _without(examples: Sequence[Message], names: Set[str]) -> list[Message]:
    """The examples, less those whose tool has a real one's name and would teach its wrong use."""
    exchanges: list[list[Message]] = [[]]
    for message in examples:
        exchanges += [[]] if isinstance(message, User) else []
        exchanges[-1].append(message)
    return [
        message
        for exchange in exchanges
        if not any(c.name in names for m in exchange if isinstance(m, Assistant) for c in m.calls)
        for message in exchange
    ]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _signature(tool: Tool) -> str:
    required = tool.parameters.get("required", ())
    parameters = tool.parameters.get("properties", {})
    names = ", ".join(name if name in required else f"{name}?" for name in parameters)
    notes = [f"{name}: {p['description']}" for name, p in parameters.items() if "description" in p]
    return " ".join(" ".join([f"{tool.name}({names}):", tool.description, *notes]).split())


def reply_schema(tools: Sequence[Tool]) -> dict[str, Any]:
    """The JSON schema of a call to one of the tools, or an answer."""
    definitions: dict[str, Any] = {}
    choices = []
    for number, tool in enumerate(tools):
        # References start at the root, where the definitions of two tools could share a name.
        arguments = _rerooted(tool.parameters, f"tool{number}-")
        definitions |= {f"tool{number}-{k}": v for k, v in arguments.pop("$defs", {}).items()}
        choices.append(_exactly(tool={"const": tool.name}, arguments=arguments))
    choices.append(_exactly(tool={"const": "none"}, answer={"type": "string"}))
    return {"anyOf": choices, "$defs": definitions}


def _exactly(**properties: Any) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _rerooted(schema: Any, prefix: str) -> Any:
    if isinstance(schema, list):
        return [_rerooted(item, prefix) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {name: _rerooted(value, prefix) for name, value in schema.items()}
    if isinstance(copy.get("$ref"), str):
        copy["$ref"] = copy["$ref"].replace("#/$defs/", f"#/$defs/{prefix}")
    return copy


_ANSWER = re.compile(r'\s*\{\s*"tool"\s*:\s*"none"\s*,\s*"answer"\s*:\s*"')
# Whole characters of a JSON string. The first half of a surrogate pair waits for what follows.
_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\[^u]|\\u(?!d[89ab])\w{4}|\\ud[89ab]\w\w(?:\\u\w{4}|(?=[^\\]|\\[^u])))*+',
    re.IGNORECASE,
)


class Reading:
    """A reply in the schema's form, as it arrives."""

    def __init__(self) -> None:
        self._unread = ""
        self._answering = False
        self._answer = ""

    def add(self, piece: str) -> str:
        """Take in a piece of JSON, and give what it adds to the answer."""
        self._unread += piece
        if not self._answering:
            if not (opening := _ANSWER.match(self._unread)):
                return ""
            self._answering, self._unread = True, self._unread[opening.end() :]
        whole = _CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False).encode(errors="replace").decode()
        self._answer += text
        return text

    def reply(self, raw: Reply, taken: Set[str]) -> Reply:
        """The reply that the JSON stands for. A call that was cut off is left out."""
        if self._answering or raw.finish != "stop":
            return replace(raw, message=Assistant(self._answer))
        try:
            step = json.loads(raw.message.text, strict=False)
            call = ToolCall(fresh_id(taken), step["tool"], _json(step["arguments"]))
        except (ValueError, KeyError, TypeError):
            raise ModelError(
                "the local model wrote neither a tool call nor an answer: "
                "remove options that end or shape its reply, or try another model"
            ) from None
        return replace(raw, message=Assistant(calls=(call,)))


def _use(tool: str, result: str, *, error: bool = False, **arguments: Any) -> tuple[Message, ...]:
    call = ToolCall("example", tool, _json(arguments))
    return Assistant(calls=(call,)), ToolResult(call.id, result, error)


PROMPT = Prompt(
    instructions=(
        "Reply in JSON. Call the tool that fits the question, then answer with its result, copied "
        'exactly. If no tool fits, the tool is "none".\nTools:'
    ),
    example_tools=(
        "forecast(city): Get the weather in a city.",
        "inventory(item): Count an item in the warehouse.",
        "parcel(code): Track a parcel.",
        "extension(name): Look up a phone extension.",
    ),
    examples=(
        User("Good morning."),
        Assistant("Good morning! How can I help?"),
        User("How is the weather in Oslo?"),
        *_use("forecast", "snowy", city="Oslo"),
        Assistant("It is snowy."),
        User("Who wrote Hamlet?"),
        Assistant("William Shakespeare wrote Hamlet."),
        User("Track parcel KX-93-07."),
        *_use("parcel", "the tracking service is down", error=True, code="KX-93-07"),
        Assistant("I could not find out: the tracking service is down."),
        User("How many bolts do we have?"),
        *_use("inventory", "80417", item="bolts"),
        Assistant("We have 80417."),
        User("What is Ada Wong's extension?"),
        *_use("extension", "6052", name="Ada Wong"),
        Assistant("It is 6052."),
    ),
)
"""The default prompt."""
