"""What a chat front end sends to a `Conversation` beside the user's words.

A message has an id, so that it can be edited. It may also bring the front end's own tools and a new
value of the shared state. The conversation puts both into the chain's memory, so they reach any
agent inside it and survive a restart.
"""

import json
import zlib
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any

from clickpen.flows.question_tools import AnswerType
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, User
from clickpen.llm.tools import Tool

MAX_RECEIPTS = 200  # the latest messages that can be edited


@dataclass(frozen=True)
class ClientToolSpec:
    name: str
    description: str
    parameters: str  # a JSON schema, as text


@dataclass(frozen=True)
class ClientTools:
    """The memory that holds the tools of the front end that began the turn."""

    specs: tuple[ClientToolSpec, ...] = ()


@dataclass(frozen=True)
class ClientMessage(User):
    """A user's message from a front end. `version` counts its edits, and `digest` detects one."""

    _: KW_ONLY
    id: str
    version: int
    digest: str
    tools: tuple[ClientToolSpec, ...] = ()
    state: Any = None


@dataclass(frozen=True)
class MessageTaken:
    """The receipt for a `ClientMessage`, which the conversation also emits.

    `position` is None if the message joined a running turn. Otherwise it is the number of earlier
    messages in the chain, and `checksum` tells whether a summary has replaced them since.
    """

    id: str
    version: int
    digest: str
    position: int | None = None
    checksum: int = 0

    def __str__(self) -> str:
        return f"took {'an edit of ' if self.version else ''}the message {self.id}"


def receipt_for(message: ClientMessage, before: Chain | None = None) -> MessageTaken:
    place = () if before is None else (len(before), _checksum(before))
    return MessageTaken(message.id, message.version, message.digest, *place)


def before_edit(chain: Chain, receipt: MessageTaken) -> Chain:
    """Cut an edited message and all that followed it from a chain, if that is safe.

    The model must still know of the tools that it has called, or it might call them again.
    """
    if receipt.position is None or receipt.position > len(chain):
        return chain
    has_calls = any(isinstance(m, Assistant) and m.calls for m in chain[receipt.position :])
    earlier = chain.fork(receipt.position)
    return chain if has_calls or _checksum(earlier) != receipt.checksum else earlier


def _checksum(chain: Chain) -> int:
    return zlib.crc32("\0".join(message.text for message in chain).encode(errors="replace"))


class ClientTool(Tool):
    """A tool that the front end runs. Its call waits as a question, whose answer is the result.

    The front end checks the arguments itself, so no pattern from its schema runs on the server.
    """

    def __init__(self, spec: ClientToolSpec) -> None:
        super().__init__(_in_the_front_end)
        self.description, self.parameters = spec.description, json.loads(spec.parameters)
        self._set_options({"name": spec.name, "answer": AnswerType(str)})

    def validate(self, arguments: Any) -> dict[str, Any]:
        return dict(json.loads(arguments) if isinstance(arguments, str) else arguments)


client_tool = lru_cache(maxsize=1024)(ClientTool)


def _in_the_front_end() -> None:
    raise RuntimeError("this tool runs in the front end")
