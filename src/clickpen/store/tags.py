"""The tag under which each class is stored.

A user's class is stored under its own name. A library class is stored under `@` and the name with
which it was released. `RELEASED` may only grow: to rename or move a class, add it to `MOVED`.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from clickpen.core.numpy_values import is_numpy
from clickpen.core.storable import COLLECTIONS, FROM_PARTS, FROM_STR

SEQ = "@Seq"

# Class names, by the module in which each was first released. The module becomes part of the tag
# when one machine declares two classes with the same name.
RELEASED = {
    "core.approvals": "Approval Decision",
    "core.children": "AddChild Kept ListChildren Order RemoveChild Restarting RetryChild "
    "TooManyRestarts Tree",
    "core.errors": "Crashed Failure InvalidAction InvalidMachine InvalidTransition NameTaken "
    "NotRunning OffEdge OutcomeUnknown Overloaded Raised Stopped Suspended "
    "TimedOut Unhandled Unstorable",
    "core.events": "Call Caller Cast Done Down Dropped Enter Failed Info Internal Poll Request "
    "Shutdown Timeout Undelivered",
    "core.joining": "RunningFlow",
    "core.moves": "Move",
    "core.orders": "AskPerson AskQuestion Cancel Consult Emit GiveAnswer Insert Monitor Name "
    "Postpone Release Send SetTimer Steer",
    "core.questions": "Question UserAnswer Waiting",
    "core.record": "Grant Record RecordedCall Verdict",
    "core.retry": "Retry",
    "core.sequence": "Seq",
    "core.signals": "Begin Decide Expired Finished Leave Restarted Revive Stop Withdrawn WoundUp",
    "core.snapshot": "Frame Job Life Place Routed Snapshot Task Timer",
    "core.updates": "Emitted Retrying",
    "extras": "MissingExtra",
    "flows.answer": "Asking",
    "flows.budget": "BudgetExceeded Meter",
    "flows.classifiers": "ByExamples ByLength",
    "flows.client": "ClientMessage ClientToolSpec ClientTools MessageTaken",
    "flows.conversation": "Answered CancelTurn GetChain Said Talk",
    "flows.guardrail": "Block Blocked Guarding Rewrite SendBack",
    "flows.notify": "Notice",
    "flows.orchestrate": "Deeper Parts Subtask",
    "flows.protocol": "AfterModel BeforeAnswer BeforeModel BeforeTool GetAnswer Handoff "
    "LimitReached Outcome Paused ReplyCutOff RuleBlocked Steering TurnLimit",
    "flows.question_tools": "ToolQuestion",
    "flows.reflect": "Critique Drafts NotAccepted",
    "flows.request": "DetailedReply SentRequest TypedReply",
    "flows.router": "Chosen Route Routing",
    "flows.summary": "SummaryJob",
    "flows.team": "HandoffLimit Speaker TeamData TeamMemory",
    "flows.toolset": "DetailedResult",
    "flows.turn": "Doubt RequestState Turn",
    "flows.verdicts": "Ask",
    "functions": "InvalidArguments",
    "llm.chain": "Chain UnsendableChain",
    "llm.errors": "ChainTooLong ModelError ModelRefused ModelUnavailable",
    "llm.messages": "Assistant Document Image Native Reply ToolCall ToolResult Usage User",
    "llm.output": "Attempt InvalidOutput Schema",
    "llm.workflow": "NoMajority StageFailed",
    "stateless.actions": "Instruction",
    "stateless.agent": "Agent",
    "stateless.directives": "Spawn Stop",
    "stateless.errors": "AgentError",
    "stateless.hosting": "Ran",
    "stateless.messages": "Command GetAgent Pause Resume",
    "stateless.options": "Settings",
    "stateless.server": "Life",
    "store.errors": "NewerVersion StoreError Unreadable",
    "store.history": "RunInfo Step",
    "store.inbox": "Crowded",
}

# The current home of each class that has been renamed or moved. A home is never imported.
MOVED = {
    "core.children:AddChild": "clickpen.core.supervisor:AddChild",
    "core.children:Kept": "clickpen.core.supervisor:ChildState",
    "core.children:ListChildren": "clickpen.core.supervisor:ListChildren",
    "core.children:Order": "clickpen.core.supervisor:Order",
    "core.children:RemoveChild": "clickpen.core.supervisor:RemoveChild",
    "core.children:Restarting": "clickpen.core.supervisor:Restarting",
    "core.children:RetryChild": "clickpen.core.supervisor:RetryChild",
    "core.children:TooManyRestarts": "clickpen.core.supervisor:TooManyRestarts",
    "core.children:Tree": "clickpen.core.supervisor:SupervisorData",
    "core.orders:AskPerson": "clickpen.core.orders:RequestApproval",
    "core.orders:Insert": "clickpen.core.orders:InsertEvent",
    "core.orders:Send": "clickpen.core.orders:SendMessage",
    "core.orders:Steer": "clickpen.core.orders:SignalChildren",
    "core.snapshot:Job": "clickpen.core.snapshot:PendingWork",
    "core.snapshot:Life": "clickpen.core.snapshot:SupervisionState",
    "core.snapshot:Place": "clickpen.core.snapshot:FlowPath",
    "flows.answer:Asking": "clickpen.flows.answer:AnswerData",
    "flows.budget:Meter": "clickpen.flows.budget:BudgetData",
    "flows.conversation:Said": "clickpen.flows.conversation:UserMessage",
    "flows.conversation:Talk": "clickpen.flows.conversation:ConversationData",
    "flows.guardrail:Block": "clickpen.flows.verdicts:Block",
    "flows.guardrail:Blocked": "clickpen.flows.verdicts:Blocked",
    "flows.guardrail:Guarding": "clickpen.flows.guardrail:GuardrailData",
    "flows.guardrail:Rewrite": "clickpen.flows.verdicts:Rewrite",
    "flows.guardrail:SendBack": "clickpen.flows.verdicts:SendBack",
    "flows.orchestrate:Deeper": "clickpen.flows.orchestrate:SubtaskInput",
    "flows.orchestrate:Parts": "clickpen.flows.orchestrate:OrchestrateData",
    "flows.reflect:Drafts": "clickpen.flows.reflect:ReflectData",
    "flows.router:Routing": "clickpen.flows.router:RouterData",
    "flows.turn:Doubt": "clickpen.flows.doubts:InDoubtCall",
    "stateless.hosting:Ran": "clickpen.stateless.server:RunResult",
    "stateless.messages:Command": "clickpen.stateless.server:Command",
    "stateless.messages:GetAgent": "clickpen.stateless.server:GetAgent",
    "stateless.messages:Pause": "clickpen.stateless.server:Pause",
    "stateless.messages:Resume": "clickpen.stateless.server:Resume",
    "stateless.options:Settings": "clickpen.stateless.agent:Settings",
    "stateless.server:Life": "clickpen.stateless.server:ServerData",
    "store.inbox:Crowded": "clickpen.store.inbox:NeedsReceipt",
}

_BY_HOME = {
    MOVED.get(f"{module}:{name}", f"clickpen.{module}:{name}"): (module, name)
    for module, names in RELEASED.items()
    for name in names.split()
}


def is_library_class(cls: type) -> bool:
    return cls.__module__.startswith("clickpen.")


def short_tag(cls: type) -> str:
    """Return the tag without a module: `Cart` for a user's class, `@Chain` for the library's."""
    # A user's stored class may be called `Counter` or `Pattern` too.
    if cls in COLLECTIONS or cls in FROM_STR or cls in FROM_PARTS or is_numpy(cls):
        return f"{cls.__module__}.{cls.__name__}"
    if not is_library_class(cls):
        return cls.__name__
    entry = _BY_HOME.get(f"{cls.__module__}:{cls.__qualname__}")
    return f"@{entry[1] if entry else cls.__name__}"


TOOL_RESULT, DETAILED_RESULT = "@ToolResult", "@DetailedResult"
cached_tag: Callable[[Any], str] = lru_cache(256)(short_tag)


def is_tagged(value: object, tag: str) -> bool:
    """Recognize a value whose class the store cannot import, such as a tool's result."""
    return cached_tag(type(value)) == tag


def qualified_tag(cls: type) -> str:
    """Return the tag with a module, such as `shop:Cart`, for a class whose short tag may clash."""
    if entry := _BY_HOME.get(f"{cls.__module__}:{cls.__qualname__}"):
        return f"clickpen.{entry[0]}:{entry[1]}"
    owner = cls.__qualname__.removesuffix(cls.__name__)
    return ":".join(filter(None, (cls.__module__, owner, cls.__name__)))


def class_name(tag: str) -> str:
    """Return the class name in a tag of any form."""
    return tag.rpartition(":")[2].lstrip("@")
