"""One tool of a server: its name, the check of its arguments, and its result as text."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, validators
from mcp import types
from referencing import Registry
from referencing.exceptions import Unresolvable

from clickpen.functions import InvalidArguments, problems, to_text
from clickpen.llm.messages import ToolCall
from clickpen.llm.tools import Rule, Tool, tool
from clickpen.mcp.link import ToolError

MAX_NAME = 64


class RemoteTool(Tool):
    _renaming = "give one's MCPTools a prefix=..., or leave it out with only=[...]"

    def __init__(
        self,
        listed: types.Tool,
        name: str,
        send: Callable[[str, dict[str, Any]], Awaitable[types.CallToolResult]],
        idempotent: bool,
        approval: Rule,
    ) -> None:
        self._listed, self._send = listed, send
        # A property's schema may be true or false, and OpenAI wants properties even if empty.
        properties = {
            name: each if isinstance(each, dict) else {} if each else {"not": {}}
            for name, each in (listed.input_schema.get("properties") or {}).items()
        }
        self._absent = {name: each.get("default") for name, each in properties.items()}
        super().__init__(tool(lambda: None, name=name, idempotent=idempotent, approval=approval))
        self.description = listed.description or listed.title or ""
        self.parameters = listed.input_schema | {"type": "object", "properties": properties}

    def validate(self, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
        """An argument that is left out has its default here, or else None."""
        return self._absent | self._checked(arguments)

    async def call(self, arguments: str, *, context: object = None, key: str = "") -> str:
        result = await self._send(self._listed.name, self._checked(arguments))
        if result.is_error:
            raise ToolError(text_of(result) or "the server gave no reason")
        return text_of(result)

    def _names(self) -> list[str]:
        return list(self._absent)

    def _checked(self, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
        """The server checks too, but no person should be asked about a call that cannot run."""
        try:
            values = ToolCall("", "", arguments).args if isinstance(arguments, str) else arguments
        except ValueError as error:
            why = f"arguments: Invalid JSON: {error}"
            raise InvalidArguments(f"{self.name} did not run. {why}") from None
        with suppress(SchemaError, Unresolvable, re.error):  # then only the server can judge
            errors = islice(self._validator.iter_errors(values), 20)
            if found := [{"loc": each.absolute_path, "msg": each.message} for each in errors]:
                raise InvalidArguments(f"{self.name} did not run. {problems(found, 'arguments')}")
        return dict(values)

    @cached_property
    def _validator(self) -> Any:
        schema = self._listed.input_schema
        kind = validators.validator_for(schema, default=Draft202012Validator)
        kind.check_schema(schema)
        return kind(schema, registry=Registry())  # which is empty, so that no $ref is fetched


def names_for(listed: Sequence[str], prefix: str) -> dict[str, str]:
    """Names that every provider takes. MCP allows longer ones, with dots in them."""
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name) for name in listed}
    uses = Counter(plain.values())
    for name, each in plain.items():
        if not 0 < len(each) <= MAX_NAME or (uses[each] > 1 and each != prefix + name):
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
            plain[name] = f"{each[: MAX_NAME - 9]}_{digest}"
    return plain


def text_of(result: types.CallToolResult) -> str:
    """A tool's result is text. What is not gets a line that says what it was."""
    parts = list(map(_part, result.content))
    has_text = any(isinstance(each, types.TextContent) for each in result.content)
    if result.structured_content is not None and not has_text:  # else the text repeats it
        parts.append(to_text(result.structured_content))
    return "\n".join(parts)


def _part(content: types.ContentBlock) -> str:
    match content:
        case types.TextContent(text=text):
            return text
        case types.ResourceLink(uri=uri, name=name, description=description):
            return f"[a link to {name}: {uri}]" + f" {description}" * bool(description)
        case types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, text=text)):
            return f"[{uri}]\n{text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
            return _unseen(f"{file.uri}, {file.mime_type or 'a file'}", file.blob)
        case types.ImageContent() | types.AudioContent():
            return _unseen(content.mime_type, content.data)
    return f"[{content.type}: not shown]"


def _unseen(what: str, base64: str) -> str:
    return f"[{what}, {len(base64.rstrip('=')) * 3 // 4:,} bytes: not shown, as it is not text]"
