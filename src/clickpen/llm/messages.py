"""The messages of a chain, and a model's reply. All of them are immutable plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Literal, Self, TypeAlias

from clickpen.core.fast_init import fast_init

CallStatus: TypeAlias = Literal["done", "failed", "not_run", "unknown"]

# Marks a field that follows from a run's events, and that older saved runs lack. A replay skips it.
DERIVED = {"clickpen.derived": True}

MAX_ATTACHMENT = 50_000_000  # No provider accepts more bytes than this.
# `mimetypes` does not know these on every system.
_MEDIA_TYPES = {".md": "text/markdown", ".webp": "image/webp", ".csv": "text/csv"}
_MEDIA_TYPES |= dict.fromkeys((".ini", ".jsonl", ".log", ".toml", ".yaml", ".yml"), "text/plain")


@dataclass(frozen=True, slots=True)
class _Attachment:
    data: bytes = field(default=b"", repr=False)
    media_type: str = ""
    name: str = ""
    url: str = ""
    # In a tool's result, True sends a line of text to a model that cannot take the file.
    optional: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        kind = type(self).__name__
        if not isinstance(self.data, bytes) or bool(self.data) == bool(self.url):
            forms = f"{kind}.read(path), {kind}(data, media_type) or {kind}(url=...)"
            raise ValueError(f"write {forms}")
        if self.data and not self.media_type:
            raise ValueError(f"give the {kind}'s media type, such as image/png or application/pdf")
        _check_size(len(self.data), self.name or f"the {kind}")

    @classmethod
    def read(cls, path: str | PathLike[str], media_type: str | None = None) -> Self:
        """Read a file. Without `media_type`, the type is guessed from the file's name."""
        import mimetypes
        from pathlib import Path

        path = Path(path)
        _check_size(path.stat().st_size, path.name)
        guess = _MEDIA_TYPES.get(path.suffix.lower())
        if not (media_type := media_type or guess or mimetypes.guess_type(path)[0]):
            raise ValueError(f"the name {path.name} does not tell its type: give media_type=")
        if not (data := path.read_bytes()):
            raise ValueError(f"{path} is empty")
        return cls(data, media_type, path.name)


def _check_size(size: int, name: str) -> None:
    if size > MAX_ATTACHMENT:
        raise ValueError(f"{name} has {size:,} bytes, and the limit is {MAX_ATTACHMENT:,}")


@fast_init
@dataclass(frozen=True, slots=True)
class Image(_Attachment):
    """A picture for the model to see: its bytes, or a URL that the provider fetches."""


@fast_init
@dataclass(frozen=True, slots=True)
class Document(_Attachment):
    """A PDF or text file for the model to read: its bytes, or a URL that the provider fetches."""


@dataclass(frozen=True, slots=True)
class User:
    """A user's message. A `note` is sent the same way, but a flow or program wrote it."""

    text: str
    attachments: tuple[Image | Document, ...] = ()
    note: bool = False


@fast_init
@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool. `arguments` is its JSON, which may not be valid."""

    id: str
    name: str
    arguments: str = "{}"

    @property
    def args(self) -> dict[str, Any]:
        """The parsed arguments. Raises `ValueError` unless they are a JSON object."""
        import pydantic_core

        encoded = self.arguments.encode(errors="replace")
        parsed = pydantic_core.from_json(encoded, allow_inf_nan=False)
        if not isinstance(parsed, dict):
            raise ValueError("expected an object")
        return parsed


@dataclass(frozen=True, slots=True)
class Native:
    """The parts of a reply that only its provider understands, such as signed thinking.

    No chain operation changes them. A provider sends its own parts back while they are still valid
    for the messages before them, and leaves out the parts of other providers.
    """

    provider: str
    json: str = field(repr=False)


@fast_init
@dataclass(frozen=True, slots=True)
class Assistant:
    """A model's message: its text and its tool calls."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    native: Native | None = None


@fast_init
@dataclass(frozen=True, slots=True)
class ToolResult:
    """The result or error of one tool call, with any images and documents for the model.

    The agent sets the last two fields, and no model sees them. `status` is None in a result that
    was made elsewhere. `ran_with` has the arguments if a guard or a person changed them.
    """

    call_id: str
    text: str
    error: bool = False
    attachments: tuple[Image | Document, ...] = ()
    status: CallStatus | None = field(default=None, repr=False, compare=False, metadata=DERIVED)
    ran_with: str | None = field(default=None, repr=False, compare=False, metadata=DERIVED)


Message: TypeAlias = User | Assistant | ToolResult


@fast_init
@dataclass(frozen=True, slots=True)
class Usage:
    """Request and token counts, and their cost. They add up with `+`.

    `input_tokens` includes `cached_tokens` and `cache_write_tokens`. `models` names each model that
    answered. `dollars` is None if any of the tokens has no price. `==` compares the first four.
    """

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = field(default=0, compare=False)
    dollars: float | None = field(default=None, compare=False)
    models: tuple[str, ...] = field(default=(), compare=False)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        dollars, models = self.dollars, self.models
        if dollars is None:
            dollars = None if other.dollars is None or self.tokens else other.dollars
        elif other.dollars is not None:
            dollars += other.dollars
        elif other.tokens:
            dollars = None
        if other.models != models:
            models = tuple(dict.fromkeys(models + other.models))
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            dollars,
            models,
        )


@fast_init
@dataclass(frozen=True, slots=True)
class Reply:
    """A model's message, with its usage and finish reason.

    With `"length"` the message is cut off, and its calls must not run. With `"refusal"` the model
    or a content filter declined, and the text has the provider's reason, if it gave one.
    """

    message: Assistant
    usage: Usage = Usage(requests=1)
    finish: Literal["stop", "length", "refusal"] = "stop"
