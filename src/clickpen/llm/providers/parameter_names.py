"""Renames the parameters that Claude refuses, such as `$filter`, and restores them in its calls.

One such name, in any tool, would fail every request. The rule applies to the top level only.
"""

import copy
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from clickpen.llm.messages import Reply, ToolCall
from clickpen.llm.providers.encoding import Fingerprint
from clickpen.llm.providers.schemas import for_tool
from clickpen.llm.tools import Tool

Renames: TypeAlias = dict[str, dict[str, str]]  # by tool, the real name for each name as sent

_LEGAL = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_ILLEGAL = re.compile(r"[^A-Za-z0-9_.-]+")


def with_legal_names(tools: Sequence[Tool]) -> tuple[list[Tool], Renames]:
    """Return the tools as they are to be shown, and what was renamed."""
    shown, renames = list(tools), Renames()
    for index, tool in enumerate(tools):
        schema = tool.parameters
        if "oneOf" in schema or "anyOf" in schema or "allOf" in schema:
            schema = for_tool(schema)  # This brings the branches' names to the top.
        properties = schema.get("properties", {})
        if all(map(_LEGAL.fullmatch, properties)):
            continue
        sent = {name: _legal_name(name) for name in properties}
        renamed = {sent[name]: _described(part, name, sent) for name, part in properties.items()}
        schema = schema | {"properties": renamed}
        if isinstance(required := schema.get("required"), list):
            schema["required"] = [sent.get(name, name) for name in required]
        shown[index] = copy.copy(tool)
        shown[index].parameters = schema
        renames[tool.name] = {new: old for old, new in sent.items()}
    return shown, renames


def _legal_name(name: str) -> str:
    if _LEGAL.fullmatch(name):
        return name
    return f"{_ILLEGAL.sub('_', name).strip('_')[:56]}_{str(Fingerprint(name))[:6]}"


def _described(schema: object, name: str, sent: dict[str, str]) -> object:
    """Keep the real name in the description, since its meaning may be in what was removed."""
    if sent[name] == name or not isinstance(schema, dict):
        return schema
    return schema | {"description": f"({name}) {schema.get('description', '')}".strip()}


def with_real_names(reply: Reply, renames: Renames) -> Reply:
    def restored(call: ToolCall) -> ToolCall:
        with suppress(ValueError):
            names, given = renames.get(call.name, {}), call.args
            if (real := {names.get(key, key): item for key, item in given.items()}) != given:
                return replace(call, arguments=json.dumps(real, ensure_ascii=False))
        return call

    calls = tuple(map(restored, reply.message.calls))
    return replace(reply, message=replace(reply.message, calls=calls))
