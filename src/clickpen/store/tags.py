"""The tag under which each class is stored.

A user's class is stored under its own name. A library class is stored under the tag that `TAGS`
gives it, so a rename or a move changes only the class's home in that table. A tag and its module
never change once they are released. The homes are only compared, and never imported.
"""

SEQ = "@Seq"

# By the module in which a class was first released: its tag, and its current home. The module is
# part of the tag when one machine declares two classes with the same tag.
TAGS: dict[tuple[str, ...], dict[str, str]] = {
    ("core", "approvals"): {
        "@Approval": "clickpen.core.approvals:Approval",
        "@Decision": "clickpen.core.approvals:Decision",
    },
    ("core", "children"): {
        "@AddChild": "clickpen.core.supervisor:AddChild",
        "@Kept": "clickpen.core.supervisor:ChildState",
        "@ListChildren": "clickpen.core.supervisor:ListChildren",
        "@Order": "clickpen.core.supervisor:Order",
        "@RemoveChild": "clickpen.core.supervisor:RemoveChild",
        "@Restarting": "clickpen.core.supervisor:Restarting",
        "@RetryChild": "clickpen.core.supervisor:RetryChild",
        "@TooManyRestarts": "clickpen.core.supervisor:TooManyRestarts",
        "@Tree": "clickpen.core.supervisor:SupervisorData",
    },
    ("core", "errors"): {
        "@Crashed": "clickpen.core.errors:Crashed",
        "@Failure": "clickpen.core.errors:Failure",
        "@InvalidAction": "clickpen.core.errors:InvalidAction",
        "@InvalidMachine": "clickpen.core.errors:InvalidMachine",
        "@InvalidTransition": "clickpen.core.errors:InvalidTransition",
        "@NameTaken": "clickpen.core.errors:NameTaken",
        "@NotRunning": "clickpen.core.errors:NotRunning",
        "@OffEdge": "clickpen.core.errors:OffEdge",
        "@OutcomeUnknown": "clickpen.core.errors:OutcomeUnknown",
        "@Overloaded": "clickpen.core.errors:Overloaded",
        "@Raised": "clickpen.core.errors:Raised",
        "@Stopped": "clickpen.core.errors:Stopped",
        "@Suspended": "clickpen.core.errors:Suspended",
        "@TimedOut": "clickpen.core.errors:TimedOut",
        "@Unhandled": "clickpen.core.errors:Unhandled",
        "@Unstorable": "clickpen.core.errors:Unstorable",
    },
    ("core", "events"): {
        "@Call": "clickpen.core.events:Call",
        "@Caller": "clickpen.core.events:Caller",
        "@Cast": "clickpen.core.events:Cast",
        "@Done": "clickpen.core.events:Done",
        "@Down": "clickpen.core.events:Down",
        "@Dropped": "clickpen.core.events:Dropped",
        "@Enter": "clickpen.core.events:Enter",
        "@Failed": "clickpen.core.events:Failed",
        "@Info": "clickpen.core.events:Info",
        "@Internal": "clickpen.core.events:Internal",
        "@Poll": "clickpen.core.events:Poll",
        "@Request": "clickpen.core.events:Request",
        "@Shutdown": "clickpen.core.events:Shutdown",
        "@Timeout": "clickpen.core.events:Timeout",
        "@Undelivered": "clickpen.core.events:Undelivered",
    },
    ("core", "moves"): {"@Move": "clickpen.core.moves:Move"},
    ("core", "orders"): {
        "@AskPerson": "clickpen.core.orders:RequestApproval",
        "@Cancel": "clickpen.core.orders:Cancel",
        "@Consult": "clickpen.core.orders:Consult",
        "@Emit": "clickpen.core.orders:Emit",
        "@Insert": "clickpen.core.orders:InsertEvent",
        "@Monitor": "clickpen.core.orders:Monitor",
        "@Name": "clickpen.core.orders:Name",
        "@Postpone": "clickpen.core.orders:Postpone",
        "@Release": "clickpen.core.orders:Release",
        "@Send": "clickpen.core.orders:SendMessage",
        "@SetTimer": "clickpen.core.orders:SetTimer",
        "@Steer": "clickpen.core.orders:SignalChildren",
    },
    ("core", "retry"): {"@Retry": "clickpen.core.retry:Retry"},
    ("core", "sequence"): {"@Seq": "clickpen.core.sequence:Seq"},
    ("core", "signals"): {
        "@Begin": "clickpen.core.signals:Begin",
        "@Decide": "clickpen.core.signals:Decide",
        "@Expired": "clickpen.core.signals:Expired",
        "@Finished": "clickpen.core.signals:Finished",
        "@Leave": "clickpen.core.signals:Leave",
        "@Restarted": "clickpen.core.signals:Restarted",
        "@Revive": "clickpen.core.signals:Revive",
        "@Stop": "clickpen.core.signals:Stop",
        "@Withdrawn": "clickpen.core.signals:Withdrawn",
        "@WoundUp": "clickpen.core.signals:WoundUp",
    },
    ("core", "snapshot"): {
        "@Frame": "clickpen.core.snapshot:Frame",
        "@Job": "clickpen.core.snapshot:PendingWork",
        "@Life": "clickpen.core.snapshot:SupervisionState",
        "@Place": "clickpen.core.snapshot:FlowPath",
        "@Routed": "clickpen.core.snapshot:Routed",
        "@Snapshot": "clickpen.core.snapshot:Snapshot",
        "@Task": "clickpen.core.snapshot:Task",
        "@Timer": "clickpen.core.snapshot:Timer",
    },
    ("core", "updates"): {
        "@Emitted": "clickpen.core.updates:Emitted",
        "@Retrying": "clickpen.core.updates:Retrying",
    },
    ("extras",): {"@MissingExtra": "clickpen.extras:MissingExtra"},
    ("flows", "answer"): {"@Asking": "clickpen.flows.answer:AnswerData"},
    ("flows", "budget"): {
        "@BudgetExceeded": "clickpen.flows.budget:BudgetExceeded",
        "@Meter": "clickpen.flows.budget:BudgetData",
    },
    ("flows", "classifiers"): {
        "@ByExamples": "clickpen.flows.classifiers:ByExamples",
        "@ByLength": "clickpen.flows.classifiers:ByLength",
    },
    ("flows", "conversation"): {
        "@Answered": "clickpen.flows.conversation:Answered",
        "@CancelTurn": "clickpen.flows.conversation:CancelTurn",
        "@GetChain": "clickpen.flows.conversation:GetChain",
        "@Said": "clickpen.flows.conversation:UserMessage",
        "@Talk": "clickpen.flows.conversation:ConversationData",
    },
    ("flows", "guardrail"): {
        "@Block": "clickpen.flows.guardrail:Block",
        "@Blocked": "clickpen.flows.guardrail:Blocked",
        "@Guarding": "clickpen.flows.guardrail:GuardrailData",
        "@Rewrite": "clickpen.flows.guardrail:Rewrite",
        "@SendBack": "clickpen.flows.guardrail:SendBack",
    },
    ("flows", "orchestrate"): {
        "@Deeper": "clickpen.flows.orchestrate:SubtaskInput",
        "@Parts": "clickpen.flows.orchestrate:OrchestrateData",
        "@Subtask": "clickpen.flows.orchestrate:Subtask",
    },
    ("flows", "protocol"): {
        "@AfterModel": "clickpen.flows.protocol:AfterModel",
        "@BeforeModel": "clickpen.flows.protocol:BeforeModel",
        "@BeforeTool": "clickpen.flows.protocol:BeforeTool",
        "@GetAnswer": "clickpen.flows.protocol:GetAnswer",
        "@LimitReached": "clickpen.flows.protocol:LimitReached",
        "@Outcome": "clickpen.flows.protocol:Outcome",
        "@Paused": "clickpen.flows.protocol:Paused",
        "@Steering": "clickpen.flows.protocol:Steering",
        "@TurnLimit": "clickpen.flows.protocol:TurnLimit",
    },
    ("flows", "reflect"): {
        "@Critique": "clickpen.flows.reflect:Critique",
        "@Drafts": "clickpen.flows.reflect:ReflectData",
        "@NotAccepted": "clickpen.flows.reflect:NotAccepted",
    },
    ("flows", "router"): {
        "@Chosen": "clickpen.flows.router:Chosen",
        "@Route": "clickpen.flows.router:Route",
        "@Routing": "clickpen.flows.router:RouterData",
    },
    ("flows", "turn"): {
        "@Doubt": "clickpen.flows.turn:InDoubtCall",
        "@Turn": "clickpen.flows.turn:Turn",
    },
    ("functions",): {"@InvalidArguments": "clickpen.functions:InvalidArguments"},
    ("llm", "chain"): {
        "@Chain": "clickpen.llm.chain:Chain",
        "@UnsendableChain": "clickpen.llm.chain:UnsendableChain",
    },
    ("llm", "errors"): {
        "@ChainTooLong": "clickpen.llm.errors:ChainTooLong",
        "@ModelError": "clickpen.llm.errors:ModelError",
        "@ModelRefused": "clickpen.llm.errors:ModelRefused",
        "@ModelUnavailable": "clickpen.llm.errors:ModelUnavailable",
    },
    ("llm", "messages"): {
        "@Assistant": "clickpen.llm.messages:Assistant",
        "@Document": "clickpen.llm.messages:Document",
        "@Image": "clickpen.llm.messages:Image",
        "@Native": "clickpen.llm.messages:Native",
        "@Reply": "clickpen.llm.messages:Reply",
        "@ToolCall": "clickpen.llm.messages:ToolCall",
        "@ToolResult": "clickpen.llm.messages:ToolResult",
        "@Usage": "clickpen.llm.messages:Usage",
        "@User": "clickpen.llm.messages:User",
    },
    ("llm", "output"): {
        "@Attempt": "clickpen.llm.output:Attempt",
        "@InvalidOutput": "clickpen.llm.output:InvalidOutput",
        "@Schema": "clickpen.llm.output:Schema",
    },
    ("llm", "workflow"): {
        "@NoMajority": "clickpen.llm.workflow:NoMajority",
        "@StageFailed": "clickpen.llm.workflow:StageFailed",
    },
    ("stateless", "actions"): {"@Instruction": "clickpen.stateless.actions:Instruction"},
    ("stateless", "agent"): {
        "@Agent": "clickpen.stateless.agent:Agent",
    },
    ("stateless", "directives"): {
        "@Spawn": "clickpen.stateless.directives:Spawn",
        "@Stop": "clickpen.stateless.directives:Stop",
    },
    ("stateless", "errors"): {"@AgentError": "clickpen.stateless.errors:AgentError"},
    ("stateless", "hosting"): {"@Ran": "clickpen.stateless.server:RunResult"},
    ("stateless", "messages"): {
        "@Command": "clickpen.stateless.server:Command",
        "@GetAgent": "clickpen.stateless.server:GetAgent",
        "@Pause": "clickpen.stateless.server:Pause",
        "@Resume": "clickpen.stateless.server:Resume",
    },
    ("stateless", "options"): {"@Settings": "clickpen.stateless.agent:Settings"},
    ("stateless", "server"): {"@Life": "clickpen.stateless.server:ServerData"},
    ("store", "errors"): {
        "@StoreError": "clickpen.store.errors:StoreError",
        "@Unreadable": "clickpen.store.errors:Unreadable",
    },
    ("store", "history"): {
        "@RunInfo": "clickpen.store.history:RunInfo",
        "@Step": "clickpen.store.history:Step",
    },
    ("store", "inbox"): {"@Crowded": "clickpen.store.inbox:NeedsReceipt"},
}

_BY_HOME = {
    home: (module, tag) for module, classes in TAGS.items() for tag, home in classes.items()
}


def is_library_class(cls: type) -> bool:
    return cls.__module__.startswith("clickpen.")


def short_tag(cls: type) -> str:
    """Return the tag without a module: `Cart` for a user's class, `@Chain` for the library's."""
    if not is_library_class(cls):
        return cls.__name__
    entry = _BY_HOME.get(f"{cls.__module__}:{cls.__qualname__}")
    return entry[1] if entry else f"@{cls.__name__}"


def qualified_tag(cls: type) -> str:
    """Return the tag with a module, such as `shop:Cart`, for a class whose short tag may clash."""
    if entry := _BY_HOME.get(f"{cls.__module__}:{cls.__qualname__}"):
        module, tag = entry
        return f"clickpen.{'.'.join(module)}:{class_name(tag)}"
    owner = cls.__qualname__.removesuffix(cls.__name__)
    return ":".join(filter(None, (cls.__module__, owner, cls.__name__)))


def class_name(tag: str) -> str:
    """Return the class name in a tag of any form."""
    return tag.rpartition(":")[2].lstrip("@")
