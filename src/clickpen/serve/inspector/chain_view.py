"""The chain pane of one step: the chains that exist at that step, and one of them as a chat."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Stopped
from clickpen.core.events import Failed
from clickpen.core.machine import AnyMachine
from clickpen.core.signals import Finished
from clickpen.core.snapshot import Task, lineage
from clickpen.core.updates import Emitted
from clickpen.flows.answer import Answer
from clickpen.flows.conversation import Answered, Conversation
from clickpen.flows.model_loop import ModelLoop
from clickpen.flows.team import Team, TeamData, TeamMemory
from clickpen.flows.turn import Turn
from clickpen.llm.messages import Assistant, Document, Image, Message, Reply, ToolCall, ToolResult
from clickpen.llm.model import SUMMARY_LEAD, Model, model_label
from clickpen.serve.inspector import timeline
from clickpen.serve.inspector.highlights import error_text
from clickpen.serve.inspector.message_view import Entry, MessageView, memory_entry, message_text
from clickpen.serve.inspector.timeline import AppliedStep, CachingReader, FlowTree, truncate
from clickpen.serve.inspector.turn_log import (
    Places,
    Speakers,
    TurnLog,
    Unanswered,
    reply_key,
)
from clickpen.serve.inspector.waiting import steering_in, waiting_messages
from clickpen.store import records
from clickpen.store.codec import as_unreadable
from clickpen.store.inbox import InboxMessage
from clickpen.store.records import ChainRecord, Json, fields_in, is_a, untagged, view, view_as
from clickpen.store.row_reader import Row

MAX_CHAINS, MAX_FACTS = 50, 200
MAX_CAUSE = 10_000  # characters

_RECEIVED = "As the model received it"
_NO_TEXT = "(no text)"


@dataclass(frozen=True)
class MachineTraits:
    """What a machine's code says about its chains. The defaults are for an unknown machine."""

    has_hooks: bool = True
    has_turns: bool = True
    summary_leads: frozenset[str] = frozenset([SUMMARY_LEAD])
    own_models: frozenset[str] = frozenset()  # its models' labels, if none is a provider's

    @classmethod
    def of(cls, machine: AnyMachine) -> "MachineTraits":
        flows = [info.machine for info in blueprint(machine).machines.values()]
        models = (getattr(flow, "model", None) for flow in flows)
        labels = frozenset(model_label(model) for model in models if isinstance(model, Model))
        leads = (getattr(flow, "summary_lead", None) for flow in flows)
        return cls(
            any(f._requester.hooks for f in flows if isinstance(f, Answer | ModelLoop)),
            any(isinstance(flow, Conversation | Team) for flow in flows),
            cls.summary_leads | {lead for lead in leads if isinstance(lead, str)},
            frozenset() if any(":" in label or label == "local" for label in labels) else labels,
        )


class ChainView(NamedTuple):
    run: str
    title: str
    chain: ChainRecord
    task: str = ""  # the task that was given the chain; a kept chain has none
    reply: Json = None  # the `Reply` that the task returned
    facts: tuple[str, ...] = ()  # the request's model, tools and settings, if they are recorded


@dataclass(frozen=True)
class ChainPane:
    traits: MachineTraits
    log: TurnLog
    inbox: Sequence[InboxMessage]  # the unread messages, if the step is the run's latest
    wanted: str  # the id of a chain; if it is gone, another chain of the same child is shown
    max_messages: int

    def render(
        self, reader: CachingReader, step: AppliedStep, before: FlowTree, after: FlowTree
    ) -> tuple[dict[str, Any], list[Image | Document]]:
        """Return the pane's JSON, and the files that it refers to by number."""
        chains = list(islice(_chains(after, step, self.traits.has_hooks), MAX_CHAINS))
        if any(is_a(e.value, Answered) for _, u in step.updates if (e := view_as(Emitted, u))):
            chains.sort(key=lambda chain: bool(chain.task))  # The last reply may be a critic's.
        names = {c.run: step.child_names.get(c.run) or _child_name(reader, c.run) for c in chains}
        ids, titles = _ids_and_titles(chains, names)
        same_run = [
            id for id, c in zip(ids, chains, strict=True) if self.wanted.startswith(f"{c.run} ")
        ]
        id = self.wanted if self.wanted in ids else next(iter(same_run or ids), "")
        shown = chains[ids.index(id)] if id else None
        chat = _Chat(self, step.row.number, after, shown.run if shown else "")
        body = shown and chat.chain_json(shown) | {"id": id, "child": names[shown.run]}
        pane = {"chains": titles, "chain_ids": ids, "chain": body, "outside": chat.outside(before)}
        streams = _streaming_flows(reader, after, shown.run if shown else "")
        return pane | {"streams": streams}, chat.messages.files

    def files(self, reader: CachingReader, row: Row) -> list[Image | Document]:
        """Apply the reader's next row, and return the files of that step's pane."""
        with as_unreadable():
            before = timeline.flow_tree(reader)
            step = timeline.apply_step(reader, row)
            return self.render(reader, step, before, timeline.flow_tree(reader))[1]


def _chains(flows: FlowTree, step: AppliedStep, hooks: bool) -> Iterator[ChainView]:
    """Yield the chain of a task that just finished, then of pending tasks, then the kept chains."""
    if isinstance(step.signal, Finished) and isinstance(step.work, Task):
        run, task = step.record.run, timeline.work_name(step.work)
        reply = next(iter(records.find_all(Reply, step.stored_signal)), None)
        if request := records.sent_request(step.stored_signal):
            yield ChainView(run, _RECEIVED, request.chain, task, reply, tuple(request.facts()))
            yield from _task_chain(run, step.work, None, True)
        else:
            yield from _task_chain(run, step.work, reply, hooks)
    for flow in flows.values():
        for work in flow.frame.work:
            if isinstance(work, Task):
                yield from _task_chain(flow.run, work, None, hooks)
    for via, flow in flows.items():
        if (flow.key or not via) and (chain := flow.snapshot.main_chain):
            yield ChainView(flow.run, "Kept by the child" if via else "Kept by the run", chain)


def _task_chain(run: str, task: Task, reply: Json, hooks: bool) -> Iterator[ChainView]:
    for chain in records.chains_in(*task.args)[:1]:
        name = timeline.work_name(task)
        title = _RECEIVED if reply else f"As given to {name}"
        if not reply and name in (timeline.MODEL_TASK, timeline.SUMMARY_TASK):
            # Only the reply records how a hook has changed the request.
            title = "Before any hooks" if hooks else _RECEIVED
        yield ChainView(run, title, chain, name, reply)


def _child_name(reader: CachingReader, run: str) -> str:
    return truncate(timeline.child_name(reader, run))


def _ids_and_titles(chains: list[ChainView], names: dict[str, str]) -> tuple[list[str], list[str]]:
    """A chain's id lasts from step to step. A child's name leads, since a menu cuts the end."""
    ids, titles, seen = [], [], Counter[tuple[str, str]]()
    for run, title, *_ in chains:
        seen[run, title] += 1
        title += f" ({seen[run, title]})" if seen[run, title] > 1 else ""
        ids.append(f"{run} {title}")
        titles.append(f"{names[run]}: {title[0].lower()}{title[1:]}" if run else title)
    return ids, titles


def _streaming_flows(reader: CachingReader, flows: FlowTree, run: str) -> list[dict[str, Any]]:
    """Return the flows whose streams go under this run's chain: its own, and those with none."""
    shown = []
    for flow in flows.values():
        tasks = [work for work in flow.frame.work if isinstance(work, Task)]
        if tasks and (flow.run == run or not flow.snapshot.main_chain):
            tools = [(task.key, timeline.work_name(task)) for task in tasks]
            child = _child_name(reader, flow.run)
            shown.append({"path": flow.frame.path, "child": child, "tools": tools})
    return shown


class _Chat:
    """Puts one run's chain together with what the history and the queues add to it."""

    def __init__(self, pane: ChainPane, step: int, flows: FlowTree, run: str) -> None:
        self.pane, self.step, self.flows, self.run = pane, step, flows, run
        self.messages = MessageView(pane.traits.summary_leads)
        self._runs = lineage(run)
        self._speakers = pane.log.speakers.get(run) or Speakers()
        self._unplaced = [u for u in pane.log.unanswered if u.step <= step and u.run in self._runs]

    def chain_json(self, shown: ChainView) -> dict[str, Any]:
        chain, reply = shown.chain, shown.reply and fields_in(shown.reply)["message"]
        results, open_calls = ([], []) if shown.task else self._calls_under_way(chain)
        nodes = [*chain.messages, *results]
        start = max(0, len(nodes) - self.pane.max_messages)
        messages: list[Message] = [view(Message, node) for node in nodes[start:]]
        entries = self.messages.entries(messages, open_calls)
        for index, entry in enumerate(entries, start):
            entry["speaker"] = self._speaker(nodes, index)
        self._mark_steered(nodes, entries, start)
        if shown.title == _RECEIVED and self._is_encoded(shown.reply):
            entries = self.messages.as_sent(messages, entries)
        elif not shown.task:
            entries = self._with_unanswered(nodes, entries, start)
        if reply:
            speaker = self._speaker([*nodes[-1:], reply], len(nodes[-1:]))
            reply = self.messages.entry(view(Message, reply)) | {"speaker": speaker}
            reply |= {"role": "summary"} if shown.task == timeline.SUMMARY_TASK else {}
        return {
            "system": chain.system and message_text(chain.system),
            "opening": message_text(chain.opening),
            "earlier": start,
            "messages": entries,
            "sent": bool(shown.task),
            "facts": list(map(truncate, shown.facts[:MAX_FACTS])),
            "reply": reply,
            "memory": list(map(memory_entry, _memory(chain)[:MAX_FACTS])),
            "holder": truncate(self._holder(chain)),
        }

    def outside(self, before: FlowTree) -> list[Entry]:
        """Return what follows the chain and is no part of it. Call this after `chain_json`."""
        current = [u for u in self._unplaced if u.during in self.flows or u.step == self.step]
        entries = [entry for item in current for entry in _unanswered_entries(item)]
        waiting = list(waiting_messages(before, self.flows, self.pane.inbox))
        for status, message in waiting[: self.pane.max_messages]:
            entries.append(self.messages.entry(message) | {"status": status})
        if (more := len(waiting) - self.pane.max_messages) > 0:
            entries.append({"role": "note", "text": f"{more:,} more messages are not shown."})
        failed = view_as(Failed, self.flows[()].snapshot.outcome)
        if failed and not is_a(failed.error, Stopped):
            cause = truncate(error_text(failed.error), MAX_CAUSE)
            entries.append({"role": "ending", "status": "run_failed", "text": cause})
        return entries

    def _is_encoded(self, reply: Json) -> bool:
        """Return False if a model of the user's own has got the chain, just as it is."""
        own = self.pane.traits.own_models
        return not (own and own.issuperset(view(Reply, reply).usage.models if reply else ()))

    def _calls_under_way(self, chain: ChainRecord) -> tuple[list[Json], list[ToolCall]]:
        """Return the last reply's results that the chain lacks, and its calls as they will run."""
        for flow in self.flows.values():
            if flow.run == self.run and is_a(flow.frame.data, Turn):
                turn = fields_in(flow.frame.data)
                if chain.messages[-1:] == [fields_in(turn["reply"])["message"]]:
                    nodes = (turn[name] for name in ("pending", "allowed", "running"))
                    calls = [view(ToolCall, call) for call in records.find_all(ToolCall, *nodes)]
                    return records.find_all(ToolResult, turn["results"]), calls
        return [], []

    def _speaker(self, nodes: Sequence[Json], index: int) -> str:
        if not (self._speakers.names and is_a(nodes[index], Assistant)):
            return ""
        known = self._speakers.of_reply.get(reply_key(nodes, index))
        return self._speakers.holder(self.step) if known is None else known

    def _holder(self, chain: ChainRecord) -> str:
        """Between turns the memory decides, since a turn that failed may have lost a handoff."""
        for flow in reversed(self.flows.values()):
            if flow.run == self.run and is_a(flow.frame.data, TeamData):
                return str(fields_in(flow.frame.data)["speaker"])
        teams = (untagged(node)["holders"] for node in _memory(chain) if is_a(node, TeamMemory))
        holders = [name for team in teams for name in team.values()]
        return str(next(iter(holders or self._speakers.names[:1]), ""))

    def _mark_steered(self, nodes: list[Json], entries: list[Entry], start: int) -> None:
        steered = (item for item in self.pane.log.steered if item.step <= self.step)
        anchors = [item.anchor for item in steered if item.run == self.run]
        anchors += (a for f in self.flows.values() if f.run == self.run for a in steering_in(f)[0])
        places = Places(nodes if anchors else [])
        for anchor in anchors:
            index = (places.find(anchor) or 0) - start - 1
            if index >= 0 and entries[index]["role"] == "user":
                entries[index]["status"] = "steered"

    def _with_unanswered(self, nodes: list[Json], entries: list[Entry], start: int) -> list[Entry]:
        """Put each refusal and failure after the message that it followed, or else at the top."""
        own = [item for item in self._unplaced if item.run == self.run]
        self._unplaced = [item for item in self._unplaced if item.run != self.run]
        places, added = Places(nodes if own else []), dict[int, list[Entry]]()
        for item in own[-self.pane.max_messages :]:
            is_current = item.during in self.flows
            found = map(places.find, item.anchors[:1] if is_current else item.anchors)
            length = next((n for n in found if n is not None), len(nodes) if is_current else 0)
            added.setdefault(length, []).extend(_unanswered_entries(item))
        merged = added.get(start, [])
        for length, entry in enumerate(entries, start + 1):
            merged += [entry, *added.get(length, ())]
        return merged


def _unanswered_entries(item: Unanswered) -> list[Entry]:
    lost = (message_text(text if text.strip() else _NO_TEXT) for text in item.lost)
    entries = [{"role": "user", "text": text, "status": item.ending} for text in lost]
    cause = truncate(item.cause, MAX_CAUSE)
    return [*entries, {"role": "ending", "status": item.ending, "text": cause}]


def _memory(chain: ChainRecord) -> list[Json]:
    values: list[Json] = chain.memory["tuple"] if chain.memory else []  # 0.1.0 stored none.
    return values
