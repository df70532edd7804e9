"""`Ending`: one way for a task to end, with its words in a trace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from clickpen.core.errors import OutcomeUnknown
from clickpen.core.events import Done, Failed
from clickpen.core.typecheck import format_type
from clickpen.flows.task_kinds import first_of
from clickpen.flows.toolset import DetailedResult
from clickpen.functions import to_text
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult, Usage
from clickpen.llm.tools import ToolReturn
from clickpen.testing.explorer.precision import Part
from clickpen.testing.explorer.samples import samples
from clickpen.testing.explorer.wording import show

SAMPLE_USAGE = Usage(1, 100, 10, dollars=0.01)
FAILURE = RuntimeError("a sample failure")
UNKNOWN = OutcomeUnknown("a sample failure")


class Ending(NamedTuple):
    """`label` names the step in a replay, and `story` is its line in a trace, if that differs."""

    label: str
    outcome: Done | Failed
    fails: bool = False  # A failure counts against `max_failures`.
    story: str = ""
    needs: Part | None = None  # set if it is possible only because this part is left out
    instant: bool = False  # True if only pure code ran, so that the task cannot be slow


def as_endings(
    name: str, values: Sequence[Any], kind: str | None, args: tuple[Any, ...]
) -> list[Ending]:
    """Make an ending of each value, wrapped as a `ToolResult` or `Reply` if the kind needs that."""
    if isinstance(values, str | bytes) or not isinstance(values, Sequence) or not values:
        raise TypeError(f"the outcomes of {name} are a list of values and exceptions")
    endings = []
    for value in values:
        value = value() if isinstance(value, type) and issubclass(value, Exception) else value
        failed, outcome = isinstance(value, Exception), value
        subject = f"the {'tool' if kind == 'tool' else 'task'} {name}"
        label = f"{'raises' if failed else 'returns'} {show(value)}"
        if failed:
            story = "may or may not have taken effect" if value is UNKNOWN else label
            story = "fails" if value is FAILURE else story
        else:
            story = "succeeds" if value in (None, "ok") else f"returns {show(value, 300)}"
        if kind == "tool" and not isinstance(value, ToolResult | OutcomeUnknown):
            outcome = _tool_result(first_of(ToolCall, args).id, value)
        elif kind == "model" and isinstance(value, str | Assistant):
            message = Assistant(value) if isinstance(value, str) else value
            length = len(first_of(Chain, args))
            calls = [replace(c, id=f"call_{length}_{n}") for n, c in enumerate(message.calls)]
            subject = "the model"
            outcome = Reply(replace(message, calls=tuple(calls)), SAMPLE_USAGE)
            listed = " and ".join(f"{call.name}({call.arguments})" for call in calls)
            story = label = f"calls {show(listed)[1:-1]}" if calls else f"says {show(value)}"
        ending = Failed(outcome) if isinstance(outcome, Exception) else Done(outcome)
        endings.append(Ending(f"{subject} {label}", ending, failed, f"{subject} {story}"))
    return endings


def _tool_result(id: str, value: object) -> ToolResult:
    if isinstance(value, Exception):
        return ToolResult(id, f"{type(value).__name__}: {value}", True, (), "failed")
    if not isinstance(value, ToolReturn):
        return ToolResult(id, to_text(value), False, (), "done")
    changed = value.memory if isinstance(value.memory, tuple) else (value.memory,)
    memory, files = tuple(item for item in changed if item is not None), tuple(value.attachments)
    return DetailedResult(id, to_text(value.value), False, files, "done", memory=memory)


def required_samples(hint: Any, what: str) -> list[Any]:
    if not (found := samples(hint)):
        raise TypeError(
            f"there are no samples of {format_type(hint)}, the type of {what}: give it a more "
            "exact one, or list what may come of it in outcomes={'name': [value, Error()]}"
        )
    return found
