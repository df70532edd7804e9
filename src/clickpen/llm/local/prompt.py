"""Prompts for the embedded model: output types, and tool calls when its chat template has none.

For tool calls, the chain is rewritten as plain turns, and a JSON schema limits each reply to
`{"tool": NAME, "arguments": {...}}` or `{"tool": "none", "answer": TEXT}`. Both start with the same
key so that the model chooses among names: given a choice of two keys, a small model answers by
guessing. Worked examples teach the pattern.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import Assistant, Message, Reply, ToolCall, ToolResult, User
from clickpen.llm.output import Schema
from clickpen.llm.providers.encoding import unused_id, valid_arguments, with_note
from clickpen.llm.providers.schemas import inlined
from clickpen.llm.tools import Tool

_BOUNDS = {
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "over {}",
    "exclusiveMaximum": "under {}",
    "maxLength": "at most {} characters",
    "format": "as {}",
    "pattern": "matching {}",
}


@dataclass(frozen=True, slots=True)
class Prompt:
    """All the text that is added to a chain. Change it with `dataclasses.replace(PROMPT, ...)`.

    Attributes:
        instructions: The text between the chain's own system prompt and the list of tools.
        example_tools: Lines for the examples' tools, which are listed but cannot be called.
        examples: Messages that precede the chain's own.
        result: The template for a tool's result, with `{}` for its text.
        error: The template for a call that failed.
        output: The text after the chain when a type is asked for, with `{schema}` for an outline
            of the type. A grammar enforces the type, but the model cannot see a grammar.
    """

    instructions: str
    example_tools: tuple[str, ...] = ()
    examples: tuple[Message, ...] = ()
    result: str = "Result: {}"
    error: str = "Error: {}"
    output: str = "Reply in JSON of this form:\n{schema}"

    def asking(self, chain: Chain, schema: Schema) -> Chain:
        """Return the chain with a note that describes the form of the reply."""
        return with_note(chain, self.output.replace("{schema}", outline_schema(schema.json)))

    def render(self, chain: Chain, tools: Sequence[Tool]) -> Chain:
        """Return the chain as the model sees it, with calls and results rewritten as text."""
        if not tools:
            return Chain(chain.system).add(*self._turns(chain, as_json=False))
        names = {tool.name for tool in tools}
        # Example and real tools share a list. With two lists, a small model picks the first tool.
        example_lines = [line for line in self.example_tools if line.partition("(")[0] not in names]
        system = "\n".join([self.instructions, *example_lines, *map(_signature, tools)])
        messages = [*_drop_clashing(self.examples, names), *chain]
        if chain.system:
            system = f"{chain.system}\n\n{system}"
        return Chain(system).add(*self._turns(messages, as_json=True))

    def _turns(self, messages: Iterable[Message], *, as_json: bool) -> Iterator[Message]:
        """Yield alternating turns, in which each call is a turn followed at once by its result."""
        calls: dict[str, ToolCall] = {}
        user_texts: list[str] = []
        for message in messages:
            reply_text = None
            match message:
                case User(text):
                    user_texts.append(text)
                case Assistant(text, ()):
                    reply_text = _json({"tool": "none", "answer": text}) if as_json else text
                case Assistant():
                    calls = {call.id: call for call in message.calls}
                case ToolResult(id):
                    arguments = json.loads(valid_arguments(calls[id]))
                    reply_text = _json({"tool": calls[id].name, "arguments": arguments})
            if reply_text is not None:
                if user_texts:
                    yield User("\n\n".join(user_texts))
                yield Assistant(reply_text)
                user_texts = []
            if isinstance(message, ToolResult):
                template = self.error if message.error else self.result
                user_texts.append(template.format(message.text))
        if user_texts:
            yield User("\n\n".join(user_texts))


def _drop_clashing(examples: Sequence[Message], names: Set[str]) -> list[Message]:
    """Drop the examples whose tool has a real tool's name, since they would teach its wrong use."""
    exchanges: list[list[Message]] = [[]]
    for message in examples:
        if isinstance(message, User):
            exchanges.append([])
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


def reply_schema(tools: Sequence[Tool], *, may_answer: bool = True) -> dict[str, Any]:
    """Return the JSON schema of a reply: a call to one of the tools, or an answer."""
    definitions: dict[str, Any] = {}
    choices = []
    for number, tool in enumerate(tools):
        # References resolve from the root, where two tools' definitions could share a name.
        arguments = _prefix_refs(tool.parameters, f"tool{number}-")
        definitions |= {f"tool{number}-{k}": v for k, v in arguments.pop("$defs", {}).items()}
        choices.append(_closed_object(tool={"const": tool.name}, arguments=arguments))
    if may_answer:
        choices.append(_closed_object(tool={"const": "none"}, answer={"type": "string"}))
    return {"anyOf": choices, "$defs": definitions}


def _closed_object(**properties: Any) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _prefix_refs(schema: Any, prefix: str) -> Any:
    if isinstance(schema, list):
        return [_prefix_refs(item, prefix) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {name: _prefix_refs(value, prefix) for name, value in schema.items()}
    if isinstance(copy.get("$ref"), str):
        copy["$ref"] = copy["$ref"].replace("#/$defs/", f"#/$defs/{prefix}")
    return copy


_ANSWER_START = re.compile(r'\s*\{\s*"tool"\s*:\s*"none"\s*,\s*"answer"\s*:\s*"')
# This matches the complete characters of a JSON string. A high surrogate waits for what follows.
_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\[^u]|\\u(?!d[89ab])\w{4}|\\ud[89ab]\w\w(?:\\u\w{4}|(?=[^\\]|\\[^u])))*+',
    re.IGNORECASE,
)


class JsonReplyParser:
    """Parses a streamed reply that follows `reply_schema`."""

    def __init__(self) -> None:
        self._buffer = ""
        self._answering = False
        self._answer = ""

    def add(self, piece: str) -> str:
        self._buffer += piece
        if not self._answering:
            if not (opening := _ANSWER_START.match(self._buffer)):
                return ""
            self._answering, self._buffer = True, self._buffer[opening.end() :]
        complete = _CHARACTERS.match(self._buffer)
        assert complete
        self._buffer = self._buffer[complete.end() :]
        text: str = json.loads(f'"{complete[0]}"', strict=False).encode(errors="replace").decode()
        self._answer += text
        return text

    def reply(self, raw: Reply, used_ids: Set[str]) -> Reply:
        """Return the reply that the JSON encodes. A call that was cut off is left out."""
        if self._answering or raw.finish != "stop":
            return replace(raw, message=Assistant(self._answer))
        try:
            step = json.loads(raw.message.text, strict=False)
            call = ToolCall(unused_id(used_ids), step["tool"], _json(step["arguments"]))
        except (ValueError, KeyError, TypeError):
            raise ModelError(
                "the local model wrote neither a tool call nor an answer: "
                "remove options that end or shape its reply, or try another model"
            ) from None
        return replace(raw, message=Assistant(calls=(call,)))


def _example(tool: str, result: str, *, error: bool = False, **arguments: Any) -> list[Message]:
    call = ToolCall("example", tool, _json(arguments))
    return [Assistant(calls=(call,)), ToolResult(call.id, result, error)]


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
        *_example("forecast", "snowy", city="Oslo"),
        Assistant("It is snowy."),
        User("Who wrote Hamlet?"),
        Assistant("William Shakespeare wrote Hamlet."),
        User("Track parcel KX-93-07."),
        *_example("parcel", "the tracking service is down", error=True, code="KX-93-07"),
        Assistant("I could not find out: the tracking service is down."),
        User("How many bolts do we have?"),
        *_example("inventory", "80417", item="bolts"),
        Assistant("We have 80417."),
        User("What is Ada Wong's extension?"),
        *_example("extension", "6052", name="Ada Wong"),
        Assistant("It is 6052."),
    ),
)
"""The default prompt."""


def outline_schema(schema: dict[str, Any]) -> str:
    """Outline a schema for a small model, such as `{"title": string, "tags": [string, ...]}`.

    A line for each field's description and bounds follows the outline.
    """
    notes: list[str] = []
    return "\n".join([_outline(inlined(schema), "", notes), *dict.fromkeys(notes)])


def _outline(node: Any, name: str, notes: list[str]) -> str:
    if not isinstance(node, dict):
        return "any"
    bounds = [template.format(node[key]) for key, template in _BOUNDS.items() if key in node]
    limits = [f"({', '.join(bounds)})"] if bounds and "prefixItems" not in node else []
    if note := " ".join([*node.get("description", "").split(), *limits]):
        notes.append(f"{name}: {note}" if name else note)
    match node:
        case {"$ref": str(target)}:  # Only recursive references remain.
            return f"another {target.rpartition('/')[2]}"
        case {"enum": list(values)}:
            return " | ".join(json.dumps(value, ensure_ascii=False) for value in values)
        case {"anyOf": list(choices)}:
            return " | ".join(_outline(choice, name, notes) for choice in choices)
        case {"properties": dict(fields)}:
            pairs = (f'"{key}": {_outline(field, key, notes)}' for key, field in fields.items())
            return f"{{{', '.join(pairs)}}}"
        case {"type": "object"}:
            return f"{{string: {_outline(node.get('additionalProperties'), name, notes)}, ...}}"
        case {"prefixItems": list(items)}:
            return f"[{', '.join(_outline(item, name, notes) for item in items)}]"
        case {"type": "array"}:
            return f"[{_outline(node.get('items'), name, notes)}, ...]"
    return str(node.get("type", "any"))
