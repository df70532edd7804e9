"""Undoes the slips in a model's JSON that leave no doubt about what it meant.

A call is mended in the reply, so guards, rules, approvals and the tool all see one form of it.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from clickpen.json_schemas import unquoted
from clickpen.llm.messages import Assistant, ToolCall
from clickpen.llm.tools import Tool

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_LEAD_IN = re.compile(r"[^\n`{\[]*:(?:\s*(?=```)|[ \t\r]*\n\s*)")
# The first branch skips a string. Its last quote is optional, so that no text is scanned twice.
_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|(?<=[^\s,\[{])\s*+,(?=\s*[}\]])', re.DOTALL)
_QUOTED_JSON = re.compile(r'[:,\[]\s*"\s*(?:[-\d\[{]|null|true|false)')


def read_json(text: str) -> Any:
    """Parse JSON that may be in a code fence, with trailing commas or line breaks in its strings.

    One line that ends in a colon may come first. Raises `ValueError` for anything else.
    """
    text = text.strip().removeprefix("\ufeff")
    if (lead_in := _LEAD_IN.match(text)) and not text.startswith('"'):
        text = text[lead_in.end() :]
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    try:
        value = json.loads(_TRAILING_COMMA.sub(lambda match: match[1] or "", text), strict=False)
        json.dumps(value, allow_nan=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def with_calls_as_meant(message: Assistant, tools: Sequence[Tool]) -> Assistant:
    """Mend each call that its tool refuses as it is written, but accepts as it was meant."""
    calls = tuple(_as_meant(call, tools) if _is_suspect(call) else call for call in message.calls)
    return message if calls == message.calls else replace(message, calls=calls)


def _is_suspect(call: ToolCall) -> bool:
    try:
        _ = call.args
    except ValueError:
        return True
    return bool(_QUOTED_JSON.search(call.arguments))


def _as_meant(call: ToolCall, tools: Sequence[Tool]) -> ToolCall:
    if (tool := next((tool for tool in tools if tool.name == call.name), None)) is None:
        return call
    with suppress(ValueError, RecursionError):
        given = read_json(call.arguments)
        meant = unquoted(given, tool.parameters)
        if given is None and not tool.parameters.get("properties"):
            meant = {}
        with suppress(ValueError):
            if meant == call.args:
                return call
        arguments = json.dumps(meant, ensure_ascii=False, allow_nan=False)
        if _accepts(tool, arguments) and not _accepts(tool, call.arguments):
            return replace(call, arguments=arguments)
    return call


def _accepts(tool: Tool, arguments: str) -> bool:
    try:
        tool.validate(arguments)
    except Exception:  # A user's validator may raise anything, and the call itself reports that.
        return False
    return True
