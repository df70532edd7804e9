"""The messages of a chain, and what a model's reply adds to one. All are immutable plain data."""

from __future__ import annotations

import mimetypes
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from clickpen.core.values import quick

MAX_ATTACHMENT = 50_000_000  # bytes; no provider takes more


@dataclass(frozen=True, slots=True)
class _Attachment:
    data: bytes = field(default=b"", repr=False)
    media_type: str = ""
    name: str = ""
    url: str = ""

    def __post_init__(self) -> None:
        kind = type(self).__name__
        if not isinstance(self.data, bytes) or bool(self.data) == bool(self.url):
            raise ValueError(
                f"write {kind}.read(path), {kind}(data, media_type) or {kind}(url=...)"
            )
        if self.data and not self.media_type:
            raise ValueError(f"give the {kind}'s media type, such as image/png or application/pdf")
        _check_size(len(self.data), self.name or f"the {kind}")

    @classmethod
    def read(cls, path: str | PathLike[str], media_type: str | None = None) -> Self:
        """From a file, whose name gives the media type unless you do."""
        path = Path(path)
        _check_size(path.stat().st_size, path.name)
        media_type = media_type or _TYPES.get(path.suffix.lower()) or mimetypes.guess_type(path)[0]
        if not media_type:
            raise ValueError(f"the name {path.name} does not tell its type: give media_type=")
        if not (data := path.read_bytes()):
            raise ValueError(f"{path} is empty")
        return cls(data, media_type, path.name)


_TYPES = {".md": "text/markdown", ".webp": "image/webp", ".csv": "text/csv"}  # not on every system


def _check_size(size: int, name: str) -> None:
    if size > MAX_ATTACHMENT:
        raise ValueError(f"{name} has {size:,} bytes, and the limit is {MAX_ATTACHMENT:,}")


@dataclass(frozen=True, slots=True)
class Image(_Attachment):
    """A picture for the model to see: its bytes, or a URL that the provider fetches."""


@dataclass(frozen=True, slots=True)
class Document(_Attachment):
    """A PDF or text file for the model to read: its bytes, or a URL that the provider fetches."""


@dataclass(frozen=True, slots=True)
class User:
    """What the user said, and showed. A `note` goes the same way, but a flow or program said it."""

    text: str
    attachments: tuple[Image | Document, ...] = ()
    note: bool = False


@quick
@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool. `arguments` is its JSON as written, valid or not."""

    id: str
    name: str
    arguments: str = "{}"

    @property
    def args(self) -> dict[str, Any]:
        """The arguments, parsed. Raises `ValueError` unless they are a JSON object."""
        import pydantic_core

        parsed = pydantic_core.from_json(
            self.arguments.encode(errors="replace"), allow_inf_nan=False
        )
        if not isinstance(parsed, dict):
            raise ValueError("expected an object")
        return parsed


@dataclass(frozen=True, slots=True)
class Native:
    """The parts of a reply that only its provider understands, such as signed thinking.

    No operation on a chain touches them. Each provider replays its own, for as long as they are
    still valid for what precedes them, and leaves out everyone else's.
    """

    provider: str
    json: str = field(repr=False)


@quick
@dataclass(frozen=True, slots=True)
class Assistant:
    """What the model said, and the tools that it asked for."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    native: Native | None = None


@quick
@dataclass(frozen=True, slots=True)
class ToolResult:
    """What came of one tool call."""

    call_id: str
    text: str
    error: bool = False


Message: TypeAlias = User | Assistant | ToolResult


@quick
@dataclass(frozen=True, slots=True)
class Usage:
    """What was spent. `input_tokens` includes `cached_tokens`. Usages add up with `+`."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
        )


@quick
@dataclass(frozen=True, slots=True)
class Reply:
    """A model's message, what it cost, and how it ended.

    After `"length"` the message is cut off, and its calls must not run. After `"refusal"` the model
    or a content filter declined, and the text says why if the provider did.
    """

    message: Assistant
    usage: Usage = Usage(requests=1)
    finish: Literal["stop", "length", "refusal"] = "stop"
