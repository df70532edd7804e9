"""Finds the calls of unknown outcome in a chain, so that any run on that chain knows of them.

A result's `status` decides. A result has none if it was imported or written by hand, or is in a
run that 0.1.0 stored. Only such a result is judged by its text, which errs on the side of doubt.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from clickpen.llm.messages import Assistant, CallStatus, Message, ToolCall, ToolResult

UNKNOWN = "Its outcome is unknown: it may or may not have taken effect."
RAN_WITH = "[ran with the arguments "
NOT_RUN = "Not run: "
MAX_DOUBTS = 20  # calls of unknown outcome that a summary keeps


@dataclass(frozen=True, slots=True)
class InDoubtCall:
    """A call that may or may not have taken effect, and the result that says so."""

    call: ToolCall
    result: ToolResult


def doubts_in(
    messages: Iterable[Message], earlier: Iterable[InDoubtCall] = ()
) -> tuple[InDoubtCall, ...]:
    """Return the calls of unknown outcome that have not since been repeated with success."""
    doubts, calls = list(earlier), tuple[ToolCall, ...]()
    for message in messages:
        if isinstance(message, Assistant):
            calls = message.calls
        elif isinstance(message, ToolResult):
            status = status_of(message)
            if status == "unknown" or (doubts and status == "done"):
                call = next(call for call in calls if call.id == message.call_id)
                if status == "unknown":
                    doubts.append(InDoubtCall(call, message))
                else:
                    ran = as_run(call, message)
                    doubts = [doubt for doubt in doubts if as_run(doubt.call, doubt.result) != ran]
    return tuple(doubts)


def as_run(call: ToolCall, result: ToolResult) -> tuple[str, Any]:
    """Return a call's tool and the parsed arguments that it ran with, even if they were changed."""
    text = result.ran_with or call.arguments
    if result.status is None and result.text.startswith(RAN_WITH):
        text = result.text.removeprefix(RAN_WITH)
    try:
        return call.name, json.JSONDecoder().raw_decode(text.lstrip())[0]
    except ValueError:  # An imported chain may hold any text.
        return call.name, text


def status_of(result: ToolResult) -> CallStatus:
    if result.status:
        return result.status
    if result.text.endswith(UNKNOWN):
        return "unknown"
    if result.text.startswith(NOT_RUN):
        return "not_run"
    return "failed" if result.error else "done"
