"""An agent's tools when some come from a source that changes them, such as an MCP server.

To a run, a change is like a deploy between two of its steps. But a name never leaves the mapping
and never passes to another tool, so a call that has been checked keeps its tool and its approval.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from clickpen.llm.hosted import HostedTool
from clickpen.llm.tools import Tool


class ToolSource(Protocol):
    """What a tool has as its `_tool_source`. Only `_refresh` may do I/O."""

    _asks: bool  # True if its tools may put questions to the user while they run

    def _version(self) -> object:
        """Return an object that is replaced by another whenever the tools change."""

    async def _refresh(self) -> None:
        """Catch up with any change that is known to have happened."""

    def _revised(self, tool: Tool) -> Tool | None:
        """Return one of its tools as it is now, or None if it is gone."""

    def _added(self) -> Iterable[Tool]:
        """Return the later tools that agents are to have."""


def source_of(tool: Tool) -> ToolSource | None:
    return getattr(tool, "_tool_source", None)


class _Listing(NamedTuple):
    versions: list[object]
    runnable: dict[str, Tool]
    offered: dict[str, Tool]


class ChangingTools(Mapping[str, Tool]):
    """The runnable tools by name. `missing` makes a stand-in for a name that it has never had."""

    def __init__(self, tools: dict[str, Tool], missing: Callable[[str], Tool]) -> None:
        self.sources = list(dict.fromkeys(filter(None, map(source_of, tools.values()))))
        self._missing, self._all = missing, tools
        self._listing = _Listing([None] * len(self.sources), {}, {})

    def __getitem__(self, name: str) -> Tool:
        if tool := self._now().runnable.get(name):
            return tool
        # Another process may have this tool already, and must not run the call unchecked.
        (tool := self._missing(name)).approval = True
        return tool

    def __contains__(self, name: object) -> bool:
        return name in self._now().runnable

    def __iter__(self) -> Iterator[str]:
        return iter(self._now().runnable)

    def __len__(self) -> int:
        return len(self._now().runnable)

    async def offered(self) -> tuple[Tool, ...]:
        """Return the tools for a model's request."""
        for source in self.sources:
            await source._refresh()
        return tuple(self._now().offered.values())

    def _now(self) -> _Listing:
        listing, versions = self._listing, [source._version() for source in self.sources]
        if all(new is old for new, old in zip(versions, listing.versions, strict=True)):
            return listing
        tools, offered = dict(self._all), dict[str, Tool]()
        for source in self.sources:
            for tool in source._added():
                if source_of(tools.setdefault(tool.name, tool)) is not source:
                    _log_clash(tool)
        for name, tool in tools.items():
            if revised := origin._revised(tool) if (origin := source_of(tool)) else tool:
                tools[name] = offered[name] = revised
        runnable = {name: tool for name, tool in tools.items() if not isinstance(tool, HostedTool)}
        self._all, self._listing = tools, _Listing(versions, runnable, offered)
        return self._listing


def _log_clash(tool: Tool) -> None:
    import logging  # Importing an agent does not load it.

    why = "the new tool %s of %r is left out: the agent has another tool of that name"
    logging.getLogger("clickpen").warning(why, tool.name, source_of(tool))
