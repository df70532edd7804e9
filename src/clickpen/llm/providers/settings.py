"""Checks the fields that a user adds to requests: a model's options, and one request's settings."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from clickpen.llm.errors import ModelError
from clickpen.llm.hosted import HostedTool
from clickpen.llm.providers.schemas import Json
from clickpen.llm.tools import Tool

ToolChoice: TypeAlias = Tool | Literal["auto", "none", "required"]

_CLIENT_OPTIONS = ("default_headers", "extra_headers", "extra_query", "max_retries", "timeout")


def checked_options(options: Mapping[str, Any], reserved: Collection[str]) -> Json:
    """Return a copy of a model's options, which must be JSON and must not set a reserved field."""
    for name, value in options.items():
        if name in reserved:
            raise ModelError(f"{name!r} cannot be an option of a model: clickpen decides it")
        if name in _CLIENT_OPTIONS:
            raise ModelError(f"{name!r} is no field of a request: set it on your own client=")
        if not _is_json(value):
            raise ModelError(f"the option {name!r} goes into a request, so must be JSON")
    return dict(options)


def _is_json(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def portable_choice(settings: Mapping[str, Any], tools: Sequence[Tool]) -> ToolChoice | None:
    """Return what `tool_choice` asks for, or None if it is absent or in a provider's own form."""
    choice = settings.get("tool_choice")
    if not isinstance(choice, str):
        return None
    if choice in ("auto", "none"):
        return "auto" if choice == "auto" else "none"
    if not tools:
        raise ModelError(f"tool_choice is {choice!r}, but this request offers no tools")
    if choice == "required":
        return "required"
    by_name = {tool.name: tool for tool in tools}
    if choice not in by_name:
        raise ModelError(
            f"tool_choice is {choice!r}, which this request does not offer: "
            f"use auto, none, required or one of {', '.join(by_name)}"
        )
    return by_name[choice]


def cannot_force(label: str) -> ModelError:
    return ModelError(
        f"{label} cannot be forced to call a tool: drop tool_choice, "
        "offer only that tool, and ask for it in words"
    )


def refuse_hosted(tools: Sequence[Tool], label: str) -> None:
    for tool in tools:
        if isinstance(tool, HostedTool):
            raise ModelError(
                f"{label} cannot run the hosted tool {tool.name}: "
                "use a model named openai:NAME or anthropic:NAME, or write the tool as a function"
            )


def advise_raising(option: str, label: str) -> str:
    return f"raise {option}, as in load_model({label!r}, {option}=...)"
