"""What reading a reply takes in any protocol. Nothing here does I/O.

The SDKs validate nothing and compatible servers bend the formats, so each field is checked.
A reply is understood or refused, never guessed at.
"""

from collections.abc import Sequence, Set
from typing import Literal, Protocol, TypeAlias, TypeVar

from clickpen.llm.messages import Reply, ToolCall
from clickpen.llm.providers.history import fresh_id

MAX_CALLS = 256
"""The most tool calls that one reply may have."""

T = TypeVar("T")

Finish: TypeAlias = Literal["stop", "length", "refusal"]


class Unreadable(Exception):
    """The reply is not one that we understand. The message follows "the server sent"."""


class Incomplete(Exception):
    """The reply broke off. The message follows "the server"."""


class Reported(Exception):
    """The server reported an error in a response whose status was 200."""

    def __init__(self, body: object) -> None:
        self.body = body


class Assembly(Protocol):
    """A reply so far. A whole reply, from a server that ignored `stream`, counts as one chunk."""

    kind: str  # what a whole reply is called
    mark: str  # a field that every whole reply has

    def add(self, chunk: object) -> str:
        """Take in a chunk, and give the text that it adds."""

    def reply(self) -> Reply:
        """The finished reply."""


def field(source: object, name: str, kind: type[T]) -> T:
    """A field of a JSON object, or the empty value of its kind if it is absent or null."""
    if not isinstance(source, dict):
        raise Unreadable(f"a {type(source).__name__} in place of an object with {name!r}")
    value = source.get(name)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise Unreadable(f"a {type(value).__name__} as {name!r}, in place of a {kind.__name__}")
    return value


def joined(pieces: Sequence[str]) -> str:
    """The pieces as valid text, also where a surrogate pair was split between two of them."""
    return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def finished(calls: Sequence[ToolCall], finish: Finish, taken: Set[str]) -> tuple[ToolCall, ...]:
    """The calls, with ids that differ from each other and from those taken."""
    if len(calls) > MAX_CALLS:
        raise Unreadable(f"more than {MAX_CALLS} tool calls in one reply, our limit")
    done, used = [], set(taken)
    for call in calls:
        if not call.name:
            raise Unreadable("a tool call without a name")
        id = call.id if call.id and call.id not in used else fresh_id(used)
        used.add(id)
        bare = finish == "stop" and not call.arguments.strip()
        done.append(ToolCall(id, call.name, "{}" if bare else call.arguments))
    return tuple(done)
