"""The parts of encoding a request that all providers share. Nothing here does I/O.

Any chain can be sent to any provider, whichever models wrote it. A message's encoding depends only
on the messages up to it. So a longer chain is sent as an extension of the shorter one, which keeps
prompt caches and signed thinking valid.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self, TypeVar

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

M = TypeVar("M", User, ToolResult)

EMPTY = "(empty)"  # sent in place of an empty user message, which servers refuse
PDF = ("application/pdf",)
IMAGE_TYPES = ("image/gif", "image/jpeg", "image/png", "image/webp")

# These go as text to a server that does not take a file of any type.
_ALSO_TEXT = ("application/sql", "application/xml", "application/yaml")
_LEGAL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")  # the strictest provider's rule
_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")
_FINITE_ENCODER = json.JSONEncoder(allow_nan=False)
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False)


@dataclass(frozen=True, slots=True)
class MediaSupport:
    """The attachment types that a server accepts. `None` lets the server refuse a type itself."""

    images: Collection[str] | None = ()
    documents: Collection[str] | None = ()
    by_url: tuple[type, ...] = ()

    def check(self, attachment: Image | Document, label: str) -> None:
        kind = type(attachment).__name__
        types = self.images if isinstance(attachment, Image) else self.documents
        if attachment.url and not isinstance(attachment, self.by_url):
            advice = "use another model" if types == () else f"give its bytes, with {kind}.read()"
            raise ModelError(f"{label} takes no {kind.lower()} by URL: {advice}")
        if attachment.data and types is not None and attachment.media_type not in types:
            accepted = [*types, "text/*"] if isinstance(attachment, Document) else list(types)
            advice = f"convert it to {' or '.join(accepted)}" if accepted else "use another model"
            raise ModelError(
                f"{label} takes no {kind.lower()} of type {attachment.media_type}: {advice}"
            )


def normalize(
    chain: Iterable[Message],
    media: MediaSupport,
    label: str,
    is_own: Callable[[Assistant], object] = lambda _: False,
    used: set[str] | None = None,
) -> list[Message]:
    """Return the messages in a form that every server accepts, or raise `ModelError`.

    Calls get unique, legal ids, legal names, and arguments that are a JSON object. An id counts as
    legal if `is_own` says that this server wrote the message. `used` has the ids already sent, and
    the new ids are added to it. `label` names the model in errors.
    """
    messages: list[Message] = []
    used = set() if used is None else used
    ids: dict[str, str] = {}
    for message in chain:
        match message:
            case User():
                message = _inline_documents(message, media, label)
                message = User(
                    message.text or ("" if message.attachments else EMPTY), message.attachments
                )
                if messages and isinstance(last := messages[-1], User) and not last.attachments:
                    # Some chat templates insist that the roles alternate.
                    text = "\n\n".join(filter(None, [messages.pop().text, message.text]))
                    message = replace(message, text=text)
            case Assistant(text, ()) if not text.strip():
                continue
            case Assistant(_, calls):
                trusted = calls and is_own(message)
                for call in calls:
                    legal = call.id not in used and (trusted or _LEGAL_ID.fullmatch(call.id))
                    ids[call.id] = call.id if legal else unused_id(used)
                    used.add(ids[call.id])
                sent = (ToolCall(ids[c.id], valid_name(c), valid_arguments(c)) for c in calls)
                message = Assistant(message.text, tuple(sent), message.native)
            case ToolResult(call_id):
                if message.attachments:
                    message = _inline_documents(message, media, label)
                if ids[call_id] != call_id:
                    message = replace(message, call_id=ids[call_id])
        messages.append(message)
    return messages


def _inline_documents(message: M, media: MediaSupport, label: str) -> M:
    """Move text documents into the message's text, and check the other attachments."""
    texts: list[str] = []
    attachments: list[Image | Document] = []
    for item in message.attachments:
        is_text = item.media_type.startswith(("text/", "application/json"))
        if item.media_type in _ALSO_TEXT and media.documents is not None:
            is_text = True
        if isinstance(item, Document) and item.data and is_text:
            try:
                text = item.data.decode(json.detect_encoding(item.data))  # It reads a BOM.
            except UnicodeDecodeError:
                raise ModelError(f"{item.name or 'a document'} is not UTF-8: convert it") from None
            name = f" name={json.dumps(item.name, ensure_ascii=False)}" if item.name else ""
            texts.append(f"<document{name}>\n{text}\n</document>")
        else:
            media.check(item, label)
            unnamed = item.media_type in PDF and not item.name  # OpenAI needs a file extension.
            attachments.append(replace(item, name="document.pdf") if unnamed else item)
    text = "\n\n".join([*texts, message.text] if message.text.strip() else texts)
    return replace(message, text=text, attachments=tuple(attachments))


def valid_name(call: ToolCall) -> str:
    """Return the call's name made legal, since a model may have invented it."""
    return _ILLEGAL.sub("_", call.name)[:64] or "_"


def valid_arguments(call: ToolCall) -> str:
    """Return the call's arguments if they are a JSON object, or else `{}`.

    Servers parse the arguments of earlier calls, so invalid ones would fail every later request.
    """
    try:
        value = json.loads(call.arguments)
        _FINITE_ENCODER.encode(value)
    except (ValueError, RecursionError):
        return "{}"
    return call.arguments if isinstance(value, dict) else "{}"


def call_ids(chain: Iterable[Message]) -> set[str]:
    return {message.call_id for message in chain if isinstance(message, ToolResult)}


def unused_id(used_ids: Set[str]) -> str:
    return next(id for n in count(len(used_ids) + 1) if (id := f"call_{n}") not in used_ids)


def with_note(chain: Chain, note: str) -> Chain:
    """Add a note to the model. It goes last, so that the messages before it stay cached."""
    return chain.user(note) if note else chain


def native_of(message: Assistant, provider: str) -> dict[str, Any]:
    """Return the native parts that this provider stored with the message, or `{}`."""
    native = message.native
    return dict(json.loads(native.json)) if native and native.provider == provider else {}


def with_native(message: Assistant, provider: str, **parts: Any) -> Assistant:
    return replace(message, native=Native(provider, json.dumps(parts, separators=(",", ":"))))


class Fingerprint:
    """A running hash of JSON values, so that hashing every prefix of a chain takes linear time."""

    def __init__(self, *values: object) -> None:
        self._hash = hashlib.blake2b(digest_size=16)
        self.add(*values)

    def add(self, *values: object) -> None:
        for value in values:
            self._hash.update(json.dumps(value).encode() + b"\n")

    def __str__(self) -> str:
        return self._hash.hexdigest()


def content_hash(message: Assistant) -> str:
    """Hash a reply's text and calls, to detect an edit made after its native parts were stored."""
    calls = ([valid_name(call), valid_arguments(call)] for call in message.calls)
    return str(Fingerprint(message.text, *calls))


class PrefillJoiner:
    """Handles the whitespace between a prefill and its continuation.

    Anthropic refuses a prefill that ends in whitespace, and llama.cpp trims it. So the prefill is
    sent stripped, and the whitespace that the model writes in its place is dropped.
    """

    def __init__(self, chain: Chain, on_text: OnText) -> None:
        self.chain = chain.prefill(chain.opening.rstrip())
        self._gap = self._remaining = len(chain.opening) - len(self.chain.opening)
        self._on_text = on_text

    def relay(self, piece: str) -> None:
        text = _strip_leading(piece, self._remaining)
        self._remaining = 0 if text else self._remaining - len(piece)
        if text and self._on_text:
            self._on_text(text)

    def trim(self, reply: Reply) -> Reply:
        text = _strip_leading(reply.message.text, self._gap)
        return replace(reply, message=replace(reply.message, text=text)) if self._gap else reply


def _strip_leading(text: str, limit: int) -> str:
    return text[:limit].lstrip() + text[limit:]


class EncodedMessages:
    """A chain's messages as JSON, cached so that a tool loop encodes each message only once.

    A reply with tool calls is soon followed by a request for the same chain plus a few messages.
    So the encoding is cached on the chain that was sent, and that request takes it and extends it.
    Any other request starts from nothing and sends the same bytes. An instance has one owner at a
    time, and a chain that ends in an answer holds none.

    `fingerprint` covers `items`, and `used_ids` has the ids of the chain's calls. `hosted_ids` has
    those of the calls to hosted tools in `items`.
    """

    def __init__(self, key: tuple[object, ...], fingerprint: Fingerprint) -> None:
        self.items: list[bytes] = []
        self.fingerprint = fingerprint
        self.used_ids: set[str] = set()
        self.hosted_ids: set[str] = set()
        self._key = key
        self._sent_ids: set[str] = set()

    @classmethod
    def for_chain(
        cls,
        chain: Chain,
        media: MediaSupport,
        label: str,
        fingerprint: Fingerprint,
        origin: str = "",
        is_own: Callable[[Assistant], object] = lambda _: False,
    ) -> tuple[Self, list[Message]]:
        """Return the chain's cached or new encoding, and the normalized messages that it lacks.

        Their encoding may depend only on `media`, `label`, `fingerprint` and `origin`.
        """
        key = media, label, str(fingerprint), origin
        cached, unsent = chain.messages.take_memo()
        # Consecutive user messages are merged, so the cache is valid only if a reply comes next.
        starts_with_calls = unsent and isinstance(unsent[0], Assistant) and unsent[0].calls
        if not (starts_with_calls and isinstance(cached, cls) and cached._key == key):
            cached, unsent = cls(key, fingerprint), list(chain)
        cached.used_ids |= call_ids(unsent)
        return cached, normalize(unsent, media, label, is_own, cached._sent_ids)

    def release(self, chain: Chain, reply: Reply) -> None:
        """Cache this encoding on its chain if the reply has calls. Do not use it afterwards."""
        if reply.message.calls:
            chain.messages.set_memo(self)


def encode_json(value: object) -> bytes:
    """Encode a value as JSON. Bytes are taken to be JSON already."""
    if isinstance(value, bytes):
        return value
    try:
        # Text from a file name or a terminal can hold lone surrogates, which UTF-8 cannot encode.
        return _ENCODER.encode(value).encode(errors="replace")
    except ValueError as error:
        failure = ModelError(f"the request is not JSON ({error}): check the tools' defaults")
    raise failure


def json_array(items: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(items)


def json_object(body: Mapping[str, object]) -> bytes:
    """Encode a JSON object whose values may be encoded already."""
    pairs = (b"%b:%b" % (encode_json(name), encode_json(value)) for name, value in body.items())
    return b"{%b}" % b",".join(pairs)
