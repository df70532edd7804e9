"""Making any chain fit to send, whichever models wrote it. Nothing here does I/O.

How a message is sent depends only on the messages up to it. So a longer chain is sent as an
extension of the shorter one, which keeps prompt caches and signed thinking valid.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import (
    Assistant,
    Document,
    Image,
    Message,
    Native,
    Reply,
    ToolCall,
    ToolResult,
    User,
)
from clickpen.llm.model import OnText

EMPTY = "(empty)"
"""Stands for a user's message that says nothing, which servers refuse."""

PDF = ("application/pdf",)
PICTURES = ("image/gif", "image/jpeg", "image/png", "image/webp")

_LEGAL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")  # the strictest of the providers' rules
_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")
_FINITE = json.JSONEncoder(allow_nan=False)


@dataclass(frozen=True, slots=True)
class Media:
    """The attachments that a server takes. `None` leaves it to the server to refuse a type."""

    images: Collection[str] | None = ()
    documents: Collection[str] | None = ()
    by_url: tuple[type, ...] = ()

    def check(self, attachment: Image | Document, who: str) -> None:
        kind = type(attachment).__name__
        types = self.images if isinstance(attachment, Image) else self.documents
        if attachment.url and not isinstance(attachment, self.by_url):
            advice = "use another model" if types == () else f"give its bytes, with {kind}.read()"
            raise ModelError(f"{who} takes no {kind.lower()} by URL: {advice}")
        if attachment.data and types is not None and attachment.media_type not in types:
            taken = [*types, *(["text/*"] if isinstance(attachment, Document) else [])]
            advice = f"convert it to {' or '.join(taken)}" if taken else "use another model"
            raise ModelError(
                f"{who} takes no {kind.lower()} of type {attachment.media_type}: {advice}"
            )


def portable(
    chain: Iterable[Message],
    media: Media,
    who: str,
    own: Callable[[Assistant], object] = lambda _: False,
    used: set[str] | None = None,
) -> list[Message]:
    """The chain's messages in a form that every server takes, or a `ModelError` that names `who`.

    Calls get unique, legal ids and names, and arguments that are an object. The ids of a reply
    that is the server's `own` are legal by that fact. `used` has the ids that are sent before these
    messages, and gets theirs.
    """
    messages: list[Message] = []
    used = set() if used is None else used
    ids: dict[str, str] = {}
    for message in chain:
        match message:
            case User():
                message = _inlined(message, media, who)
                if messages and isinstance(last := messages[-1], User) and not last.attachments:
                    # Some chat templates insist that the roles alternate.
                    text = "\n\n".join(filter(None, [messages.pop().text, message.text]))
                    message = replace(message, text=text)
            case Assistant(text, ()) if not text.strip():
                continue
            case Assistant(_, calls):
                trusted = calls and own(message)
                for call in calls:
                    legal = call.id not in used and (trusted or _LEGAL_ID.fullmatch(call.id))
                    ids[call.id] = call.id if legal else fresh_id(used)
                    used.add(ids[call.id])
                sent = tuple(_replayed(call, ids[call.id]) for call in calls)
                message = Assistant(message.text, sent, message.native)
            case ToolResult(call_id) if ids[call_id] != call_id:
                message = replace(message, call_id=ids[call_id])
        messages.append(message)
    return messages


def _inlined(message: User, media: Media, who: str) -> User:
    """The message with its text documents written into it."""
    texts, attachments = [], []
    for each in message.attachments:
        readable = each.media_type.startswith(("text/", "application/json"))
        if isinstance(each, Document) and each.data and readable:
            try:
                text = each.data.decode("utf-8-sig")
            except UnicodeDecodeError:
                raise ModelError(f"{each.name or 'a document'} is not UTF-8: convert it") from None
            name = f" name={json.dumps(each.name, ensure_ascii=False)}" if each.name else ""
            texts.append(f"<document{name}>\n{text}\n</document>")
        else:
            media.check(each, who)
            unnamed = each.media_type in PDF and not each.name  # OpenAI goes by the extension
            attachments.append(replace(each, name="document.pdf") if unnamed else each)
    text = "\n\n".join([*texts, message.text] if message.text.strip() else texts)
    return User(text or ("" if attachments else EMPTY), tuple(attachments))


def _replayed(call: ToolCall, id: str) -> ToolCall:
    return ToolCall(id, replayed_name(call), replayed_arguments(call))


def replayed_name(call: ToolCall) -> str:
    """The call's name, made legal: a model may have made it up."""
    return _ILLEGAL.sub("_", call.name)[:64] or "_"


def replayed_arguments(call: ToolCall) -> str:
    """The call's arguments if they are a JSON object, else `{}`.

    Servers parse the arguments of earlier calls, and would fail every later request.
    """
    try:
        value = json.loads(call.arguments)
        _FINITE.encode(value)
    except (ValueError, RecursionError):
        return "{}"
    return call.arguments if isinstance(value, dict) else "{}"


def call_ids(chain: Iterable[Message]) -> set[str]:
    """The ids that the chain's calls have taken."""
    return {message.call_id for message in chain if isinstance(message, ToolResult)}


def fresh_id(taken: Set[str]) -> str:
    """An id for a call that is not among those taken."""
    return next(id for n in count(len(taken) + 1) if (id := f"call_{n}") not in taken)


def with_note(chain: Chain, note: str) -> Chain:
    """The chain, and a note to the model. It comes last, so that what precedes it stays cached."""
    return chain.user(note) if note else chain


def native_of(message: Assistant, provider: str) -> dict[str, Any]:
    """What this provider kept with the message, if anything."""
    native = message.native
    kept: dict[str, Any] = json.loads(native.json) if native and native.provider == provider else {}
    return kept


def with_native(message: Assistant, provider: str, **kept: Any) -> Assistant:
    return replace(message, native=Native(provider, json.dumps(kept, separators=(",", ":"))))


class Fingerprint:
    """A running digest of JSON values, so that each point of a chain costs only its own length."""

    def __init__(self, *values: object) -> None:
        self._hash = hashlib.blake2b(digest_size=16)
        self.add(*values)

    def add(self, *values: object) -> None:
        for value in values:
            self._hash.update(json.dumps(value).encode() + b"\n")

    def __str__(self) -> str:
        return self._hash.hexdigest()


def seal(message: Assistant) -> str:
    """Tells whether a reply's text and calls are still those that its native parts came with."""
    calls = (_replayed(call, "") for call in message.calls)
    return str(Fingerprint(message.text, *([call.name, call.arguments] for call in calls)))


class Seam:
    """Where a prefill meets its continuation.

    Anthropic refuses a prefill that ends in whitespace and llama.cpp trims it. So it is sent
    without, and the whitespace that the model then writes in its place is dropped.
    """

    def __init__(self, chain: Chain, on_text: OnText) -> None:
        self.chain = chain.prefill(chain.opening.rstrip())
        self._gap = self._left = len(chain.opening) - len(self.chain.opening)
        self._on_text = on_text

    def relay(self, piece: str) -> None:
        text = _trimmed(piece, self._left)
        self._left = 0 if text else self._left - len(piece)
        if text and self._on_text:
            self._on_text(text)

    def closed(self, reply: Reply) -> Reply:
        text = _trimmed(reply.message.text, self._gap)
        return replace(reply, message=replace(reply.message, text=text)) if self._gap else reply


def _trimmed(text: str, most: int) -> str:
    return text[:most].lstrip() + text[most:]
