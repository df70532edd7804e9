"""LLM agents as state machines, with the semantics of Erlang's gen_statem.

This module has what you need to write and run a machine or an agent. The rest of the public API is
the `__all__` of: `flows`, `rules`, `llm`, `llm.local`, `runtime`, `supervision`, `store`,
`stateless`, `testing`, `serve`, `mcp`, `otel`, `temporal` and `core`. Everything else is private.

PYTEST_DONT_REWRITE: the package has a pytest plugin, so pytest would warn if it is imported first.
"""

from typing import TYPE_CHECKING

from clickpen.core.actions import (
    approval,
    cancel,
    change_module,
    consult,
    delegate,
    emit,
    event_timeout,
    internal,
    next_event,
    pop_module,
    postpone,
    push_module,
    question,
    refuse,
    release,
    reply,
    send,
    spawn,
    state_timeout,
    task,
    timeout,
)
from clickpen.core.approvals import Approval, Decision
from clickpen.core.errors import (
    Crashed,
    Failure,
    InvalidTransition,
    NotRunning,
    OutcomeUnknown,
    Raised,
    Stopped,
    TimedOut,
    Unhandled,
)
from clickpen.core.events import (
    Call,
    Caller,
    Cast,
    Done,
    Dropped,
    Enter,
    Event,
    Failed,
    Info,
    Internal,
    Request,
    Timeout,
)
from clickpen.core.machine import Machine
from clickpen.core.moves import Next, fail, goto, keep, repeat
from clickpen.core.orders import Action
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.retry import Retry
from clickpen.core.states import state
from clickpen.lazy import lazy_exports

if TYPE_CHECKING:
    from clickpen.core.diagram import diagram
    from clickpen.core.table import Table
    from clickpen.flows.answer import Answer
    from clickpen.flows.budget import Budget
    from clickpen.flows.conversation import Conversation
    from clickpen.flows.guardrail import Guardrail
    from clickpen.flows.notify import Notice, Notify
    from clickpen.flows.orchestrate import Orchestrate
    from clickpen.flows.protocol import Outcome
    from clickpen.flows.question_tools import ask_user
    from clickpen.flows.react import ReAct
    from clickpen.flows.reflect import Reflect
    from clickpen.flows.router import Router
    from clickpen.flows.streaming import report_progress
    from clickpen.flows.team import Team
    from clickpen.injection import Context, IdempotencyKey, Live, Memory
    from clickpen.llm.chain import Chain
    from clickpen.llm.model import Model
    from clickpen.llm.names import load_model
    from clickpen.llm.tools import ToolReturn, tool
    from clickpen.runtime.clients import FromContext, get_client
    from clickpen.runtime.ref import Ref
    from clickpen.runtime.runtime import Runtime, run, run_sync
    from clickpen.runtime.schedules import Schedule
else:
    _EXPORTS = {
        ".core.diagram": "diagram",
        ".core.table": "Table",
        ".flows.answer": "Answer",
        ".flows.budget": "Budget",
        ".flows.conversation": "Conversation",
        ".flows.guardrail": "Guardrail",
        ".flows.notify": "Notice Notify",
        ".flows.orchestrate": "Orchestrate",
        ".flows.protocol": "Outcome",
        ".flows.question_tools": "ask_user",
        ".flows.react": "ReAct",
        ".flows.reflect": "Reflect",
        ".flows.router": "Router",
        ".flows.streaming": "report_progress",
        ".flows.team": "Team",
        ".injection": "Context IdempotencyKey Live Memory",
        ".llm.chain": "Chain",
        ".llm.model": "Model",
        ".llm.names": "load_model",
        ".llm.tools": "ToolReturn tool",
        ".runtime.clients": "FromContext get_client",
        ".runtime.ref": "Ref",
        ".runtime.runtime": "Runtime run run_sync",
        ".runtime.schedules": "Schedule",
    }
    __getattr__ = lazy_exports(__name__, _EXPORTS)

__all__ = [
    "Action",
    "Answer",
    "Approval",
    "Budget",
    "Call",
    "Caller",
    "Cast",
    "Chain",
    "Context",
    "Conversation",
    "Crashed",
    "Decision",
    "Done",
    "Dropped",
    "Enter",
    "Event",
    "Failed",
    "Failure",
    "FromContext",
    "Guardrail",
    "IdempotencyKey",
    "Info",
    "Internal",
    "InvalidTransition",
    "Live",
    "Machine",
    "Memory",
    "Model",
    "Next",
    "NotRunning",
    "Notice",
    "Notify",
    "Orchestrate",
    "Outcome",
    "OutcomeUnknown",
    "Question",
    "Raised",
    "ReAct",
    "Ref",
    "Reflect",
    "Request",
    "Retry",
    "Router",
    "Runtime",
    "Schedule",
    "Stopped",
    "Table",
    "Team",
    "TimedOut",
    "Timeout",
    "ToolReturn",
    "Unhandled",
    "UserAnswer",
    "approval",
    "ask_user",
    "cancel",
    "change_module",
    "consult",
    "delegate",
    "diagram",
    "emit",
    "event_timeout",
    "fail",
    "get_client",
    "goto",
    "internal",
    "keep",
    "load_model",
    "next_event",
    "pop_module",
    "postpone",
    "push_module",
    "question",
    "refuse",
    "release",
    "repeat",
    "reply",
    "report_progress",
    "run",
    "run_sync",
    "send",
    "spawn",
    "state",
    "state_timeout",
    "task",
    "timeout",
    "tool",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
