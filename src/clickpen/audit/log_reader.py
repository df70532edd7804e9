"""Splits a log into conversations, with memory for only one of them.

A log is a series of JSON values, on a line each or indented, or one array of them. After damage,
reading goes on at the next line on which a conversation can begin.
"""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic_core import from_json

from clickpen.audit.auditor import Unaudited

MAX_CONVERSATION = 100_000_000  # characters
_CHUNK = 1 << 18
_NEXT = re.compile(r"[^\s,\ufeff]")  # Files that were joined have a BOM in the middle.
_ALONE = re.compile(r"[{\[][ \t\r]*\n")  # the first line of a value that is indented
_decode = json.JSONDecoder().raw_decode


def read_log(file: io.BufferedReader) -> Iterator[tuple[int, Any] | Unaudited]:
    """Yield each conversation's JSON with the number of its first line."""
    stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    scanner = _Scanner(stream)
    yield from scanner.values()
    if scanner.error:
        yield Unaudited(f"the file from line {scanner.line} on", f"it is damaged: {scanner.error}")


def _read_text(stream: io.BufferedReader) -> Iterator[str]:
    encoding = json.detect_encoding(stream.peek(4)[:4])
    yield from codecs.iterdecode(iter(partial(stream.read1, _CHUNK), b""), encoding, "replace")


class _Scanner:
    def __init__(self, stream: io.BufferedReader) -> None:
        self._pieces, self._text, self._at, self.line = _read_text(stream), "", 0, 1
        self.error: Exception | None = None  # why the file ended early

    def values(self) -> Iterator[tuple[int, Any] | Unaudited]:
        in_array = False
        while first := self._skip_space():
            if in_array and first == "]":
                in_array = False
                self._advance(self._at + 1)
            elif not in_array and first == "[" and not self._is_list_of_messages():
                in_array = True
                self._advance(self._at + 1)
            else:
                line = self.line
                try:
                    value, end = self._value(0)
                except (ValueError, RecursionError) as error:
                    yield Unaudited(f"line {line}", _describe(error))
                    self._skip_damage()
                else:
                    self._advance(end)
                    yield line, value

    def _is_list_of_messages(self) -> bool:
        """Tell a conversation that is a bare list from an array of conversations."""
        while not (found := _NEXT.search(self._text, self._at + 1)) and self._read():
            pass
        try:
            first = self._value(found.start() - self._at)[0] if found else None
        except (ValueError, RecursionError):  # An array that has a line for each can go on.
            return bool(found and found[0] != "]") and not _ALONE.match(self._text, self._at)
        return not (isinstance(first, list) or (isinstance(first, dict) and "messages" in first))

    def _value(self, offset: int) -> tuple[Any, int]:
        start = self._at + offset
        if (end := self._text.find("\n", start)) > start + 2:
            try:  # Most values are one whole line, which this parses in half the time.
                return from_json(self._text[start:end]), end
            except ValueError:
                pass
        while True:
            try:
                return _decode(self._text, self._at + offset)
            except json.JSONDecodeError as error:
                # No token spans lines, so only an error on the last line can be for want of text.
                if self._text.find("\n", error.pos) >= 0:
                    raise
                if len(self._text) - self._at > MAX_CONVERSATION:
                    raise ValueError(
                        f"it is not JSON, or has over {MAX_CONVERSATION:,} characters"
                    ) from None
                if not self._read():
                    raise

    def _skip_space(self) -> str:
        """Move to the next value, and return its first character, or "" at the end."""
        while not (found := _NEXT.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read():
                return ""
        self._advance(found.start())
        return found[0]

    def _skip_damage(self) -> None:
        """Move to the next line or, from an indented value, to the next that is indented alike."""
        pattern = re.compile("\n")
        if _ALONE.match(self._text, self._at):
            indent = self._text[self._text.rfind("\n", 0, self._at) + 1 : self._at]
            indent = indent if indent.isspace() else ""
            pattern = re.compile(rf"\n(?={indent}[{{\[]|\])")
        while not (found := pattern.search(self._text, self._at)):
            self._advance(max(self._at, len(self._text) - 100))
            if not self._read():
                return self._advance(len(self._text))
        return self._advance(found.end())

    def _advance(self, to: int) -> None:
        while (newline := self._text.find("\n", self._at, to)) >= 0:  # This is faster than `count`.
            self.line, self._at = self.line + 1, newline + 1
        self._at = to

    def _read(self) -> bool:
        """Read more text, at least as much as is unused. Return False at the end of the file."""
        more, wanted = [], max(_CHUNK, len(self._text) - self._at)
        try:
            while wanted > 0 and (piece := next(self._pieces, "")):
                more.append(piece)
                wanted -= len(piece)
        except (EOFError, OSError, zlib.error) as error:
            self.error = error
        keep = max(0, self._at - 100)  # The text before a value has its indentation.
        self._text, self._at = "".join([self._text[keep:], *more]), self._at - keep
        return bool(more)


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
