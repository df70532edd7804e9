"""The chain pane of one step: the chains that exist at that step, and one chain's messages."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any, NamedTuple

from clickpen.core.signals import Finished
from clickpen.core.snapshot import Task
from clickpen.flows.conversation import Answered
from clickpen.llm.messages import Assistant, Message, Reply, ToolResult, User
from clickpen.serve.inspector import timeline
from clickpen.serve.inspector.timeline import AppliedStep, FlowTree, truncate
from clickpen.store import records
from clickpen.store.records import Json, fields_in, format_value, view_as

MAX_CHAINS, MAX_FACTS = 50, 200
MAX_CAUSE, MAX_MESSAGE = 10_000, 100_000  # characters

_RECEIVED = "As the model received it"


def chain_pane(
    flows: FlowTree, step: AppliedStep, emitted: list[Json], index: int, limit: int, hooks: bool
) -> dict[str, Any]:
    """Return the titles of the step's chains, and the last `limit` messages of chain `index`."""
    answers = [answer for node in emitted if (answer := view_as(Answered, node))]
    chains = list(islice(_chains(flows, step, hooks), MAX_CHAINS))
    if answers:  # Show the kept chain first, because the last reply may be a critic's.
        chains.sort(key=lambda chain: chain.sent)
    errors = (truncate(format_value(a.error), MAX_CAUSE) for a in answers if a.error)
    return {
        "refusal": next(errors, None),  # The chain does not show why a turn has no answer.
        "chains": [chain.title for chain in chains],
        "chain": chains[index if index < len(chains) else 0].to_json(limit) if chains else None,
    }


class ChainView(NamedTuple):
    title: str
    chain: records.ChainRecord
    sent: bool = False
    reply: Json = None
    facts: tuple[str, ...] = ()  # the request's model, tools and settings, if they are recorded

    def to_json(self, max_messages: int) -> dict[str, Any]:
        return {
            "system": self.chain.system and _message_text(self.chain.system),
            "opening": _message_text(self.chain.opening),
            "earlier": max(0, len(self.chain.messages) - max_messages),
            "messages": list(map(_message_json, self.chain.messages[-max_messages:])),
            "sent": self.sent,
            "facts": list(map(truncate, self.facts[:MAX_FACTS])),
            "reply": self.reply and _message_json(self.reply),
        }


def _chains(flows: FlowTree, step: AppliedStep, hooks: bool) -> Iterator[ChainView]:
    """Yield the chain of a task that just finished, then of pending tasks, then the kept chains."""
    if isinstance(step.signal, Finished) and isinstance(step.work, Task):
        replies = records.find_all(Reply, step.stored_signal)
        reply = fields_in(replies[0])["message"] if replies else None
        if request := records.sent_request(step.stored_signal):
            yield ChainView(_RECEIVED, request.chain, True, reply, tuple(request.facts()))
            yield from _task_chain(step.work, None, True)
        else:
            yield from _task_chain(step.work, reply, hooks)
    for flow in flows.values():
        for work in flow.frame.work:
            if isinstance(work, Task):
                yield from _task_chain(work, None, hooks, flow.key)
    for via, flow in flows.items():
        if (flow.key or not via) and (chain := flow.snapshot.main_chain):
            yield ChainView(f"Kept by {flow.key or 'the run'}", chain)


def _task_chain(task: Task, reply: Json, hooks: bool, key: str = "") -> Iterator[ChainView]:
    for chain in records.chains_in(*task.args)[:1]:
        name = timeline.work_name(task)
        title = _RECEIVED if reply else f"As given to {name}"
        if not reply and name in (timeline.MODEL_TASK, timeline.SUMMARY_TASK):
            # Only the reply records how a hook has changed the request.
            title = "Before any hooks" if hooks else _RECEIVED
        yield ChainView(f"{title} ({key})" if key else title, chain, True, reply)


def _message_json(node: Json) -> dict[str, Any]:
    message: Message = records.view(Message, node)
    body: dict[str, Any] = {"text": _message_text(message.text), "calls": [], "extras": []}
    for file in () if isinstance(message, Assistant) else message.attachments:
        name = file.name or file.url or file.media_type
        body["extras"].append(truncate(f"{type(file).__name__.lower()} {name}"))
    match message:
        case ToolResult(call_id, error=error):
            return body | {"role": "error" if error else "result", "id": call_id}
        case User(note=note):
            return body | {"role": "note" if note else "user"}
        case Assistant(_, calls, native):
            body["calls"] = [asdict(c) | {"arguments": _message_text(c.arguments)} for c in calls]
            if native:
                body["extras"].append(f"blocks that only {native.provider} reads")
            return body | {"role": "assistant"}


def _message_text(text: str) -> str:
    if len(text) <= MAX_MESSAGE:
        return text
    return f"{text[:MAX_MESSAGE]}\n[the page shows {MAX_MESSAGE:,} of {len(text):,} characters]"
