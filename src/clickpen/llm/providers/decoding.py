"""The parts of decoding a reply that all providers share. Nothing here does I/O.

The SDKs validate nothing and compatible servers deviate from the formats, so every field is
checked. A reply that is not understood is refused, never guessed at.
"""

import json
from collections.abc import Sequence, Set
from contextlib import suppress
from typing import Literal, Protocol, TypeAlias, TypeVar

from clickpen.llm.messages import Assistant, Reply, ToolCall
from clickpen.llm.providers.encoding import unused_id

MAX_CALLS = 256

T = TypeVar("T")

Finish: TypeAlias = Literal["stop", "length", "refusal"]


class MalformedReply(Exception):
    """The reply cannot be decoded. The message completes the sentence "The server sent ..."."""


class IncompleteReply(Exception):
    """The reply ended early. The message completes the sentence "The server ..."."""


class InBandError(Exception):
    """A response with the status 200 reported an error. The argument is that error's JSON."""


class ReplyBuilder(Protocol):
    """Builds a reply from chunks. If a server ignores `stream`, its whole reply is one chunk."""

    description: str  # How an error message names a non-streamed reply.
    required_field: str  # Every non-streamed reply has this field.

    def add(self, chunk: object) -> str:
        """Consume a chunk, and return the text that it adds."""

    def reply(self) -> Reply:
        """Return the finished reply."""


def field(source: object, name: str, kind: type[T]) -> T:
    """Return a field of a JSON object, or `kind()` if the field is absent or null."""
    if not isinstance(source, dict):
        raise MalformedReply(f"a {type(source).__name__} in place of an object with {name!r}")
    value = source.get(name)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise MalformedReply(f"a {type(value).__name__} as {name!r}, in place of a {kind.__name__}")
    return value


def model_names(source: object) -> tuple[str, ...]:
    """Return the model that a response names, in the form of `Usage.models`."""
    name = source.get("model") if isinstance(source, dict) else None
    return (join_text([name]),) if name and isinstance(name, str) else ()


def response_id(chunk: object) -> str:
    """Return the id of the response, if this chunk of any protocol has it."""
    match chunk:
        case {"message": {"id": str(id)}} | {"response": {"id": str(id)}} | {"id": str(id)}:
            return id
    return ""


def rejected_reply(body: object) -> Reply | None:
    """Return the reply inside an error from Groq, which checks a model's output itself.

    Our own check then tells the model what was wrong. `Model.complete` gives a call its id.
    """
    match body:
        case {"error": dict(inner)}:
            return rejected_reply(inner)
        case {"code": "json_validate_failed", "failed_generation": str(text)} if text.strip():
            return Reply(Assistant(join_text([text])))
        case {"code": "tool_use_failed", "failed_generation": str(text)}:
            with suppress(ValueError, RecursionError):
                match json.loads(text):
                    case {"name": str(name), "arguments": dict(arguments)} if name:
                        call = ToolCall("", join_text([name]), json.dumps(arguments))
                        return Reply(Assistant(calls=(call,)))
    return None


def join_text(pieces: Sequence[str]) -> str:
    """Join pieces into valid text, even if a surrogate pair was split between two of them."""
    return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def finalize_calls(
    calls: Sequence[ToolCall], finish: Finish, used_ids: Set[str]
) -> tuple[ToolCall, ...]:
    """Validate a reply's calls, and give them ids that are unique and not in `used_ids`."""
    if len(calls) > MAX_CALLS:
        raise MalformedReply(f"more than {MAX_CALLS} tool calls in one reply, our limit")
    result, used = [], set(used_ids)
    for call in calls:
        if not call.name:
            raise MalformedReply("a tool call without a name")
        id = call.id if call.id and call.id not in used else unused_id(used)
        used.add(id)
        no_arguments = finish == "stop" and not call.arguments.strip()
        result.append(ToolCall(id, call.name, "{}" if no_arguments else call.arguments))
    return tuple(result)
