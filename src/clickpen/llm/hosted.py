"""Tools that the provider runs on its own side, such as web search."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from clickpen.llm.tools import Tool, tool


class HostedTool(Tool):
    """A tool that the provider runs: `HostedTool({"type": "web_search"})`.

    Its calls begin and end inside a request, so no guard, approval, hook or timeout sees them.

    Args:
        definition: The provider's own JSON for the tool, which is sent as it is.
        name: The tool's name here. The default is the definition's `name`, else its `type`.
    """

    _rename_advice = "rename one with HostedTool(definition, name=...)"

    def __init__(self, definition: Mapping[str, Any], *, name: str | None = None) -> None:
        if not (isinstance(definition, Mapping) and isinstance(definition.get("type"), str)):
            raise TypeError(
                "a hosted tool is the provider's JSON, with its type, "
                'as in HostedTool({"type": "web_search"})'
            )
        if definition["type"] in ("function", "custom"):
            raise ValueError(f"no provider runs a {definition['type']} tool: pass a function")
        try:
            self.definition: dict[str, Any] = json.loads(
                json.dumps({**definition}, allow_nan=False)
            )
        except (TypeError, ValueError):
            raise TypeError("a hosted tool goes into a request, so must be JSON") from None
        name = name or definition.get("name") or definition["type"]

        def refuse() -> NoReturn:
            raise RuntimeError(f"{name} is a hosted tool, which only its provider can run")

        super().__init__(tool(refuse, name=name))

    def __repr__(self) -> str:
        return f"HostedTool({self.name})"
