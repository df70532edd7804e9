"""The chains of a step: those that went to a model, and the one that the run keeps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from clickpen.core.signals import Finished
from clickpen.core.snapshot import Task
from clickpen.llm.messages import Assistant, Message, Reply, ToolResult, User
from clickpen.serve.inspector.scene import Scene, cut
from clickpen.serve.inspector.timeline import Played, work_name
from clickpen.store.records import ChainRecord, Json, chains_in, every, fields_in, view

MAX_TEXT = 100_000  # characters that are shown of one message
MAX_CHAINS = 50


class Found(NamedTuple):
    title: str
    chain: ChainRecord
    sent: bool = False
    reply: Json = None


def chains(flows: Scene, played: Played) -> list[Found]:
    """That of a reply which has just come, then those of requests, then those that are kept."""
    found: list[Found] = []
    if isinstance(played.signal, Finished) and isinstance(played.work, Task):
        replies = every(Reply, played.stored_signal)
        found += _given(played.work, fields_in(replies[0])["message"] if replies else None)
    for flow in flows.values():
        for work in flow.frame.work:
            if isinstance(work, Task):
                found += _given(work, None, flow.key)
    for via, flow in flows.items():
        if (flow.key or not via) and (chain := flow.snapshot.main_chain):
            found.append(Found(f"Kept by {flow.key or 'the run'}", chain))
    return found[:MAX_CHAINS]


def _given(task: Task, reply: Json, key: str = "") -> Iterator[Found]:
    name = work_name(task)
    title = "As the model received it" if reply or name == "ask_model" else f"As given to {name}"
    for chain in chains_in(*task.args)[:1]:
        yield Found(f"{title} ({key})" if key else title, chain, True, reply)


def shown(found: Found, last: int) -> dict[str, Any]:
    """With only its last messages."""
    messages = found.chain.messages
    return {
        "system": found.chain.system and _text(found.chain.system),
        "opening": _text(found.chain.opening),
        "earlier": max(0, len(messages) - last),
        "messages": list(map(_message, messages[-last:])),
        "sent": found.sent,
        "reply": found.reply and _message(found.reply),
    }


def _message(node: Json) -> dict[str, Any]:
    message: Message = view(Message, node)
    shown: dict[str, Any] = {"text": _text(message.text), "calls": [], "extras": []}
    match message:
        case ToolResult(call_id, error=error):
            return shown | {"role": "error" if error else "result", "id": call_id}
        case User(_, attachments, note):
            for file in attachments:
                name = file.name or file.url or file.media_type
                shown["extras"].append(cut(f"{type(file).__name__.lower()} {name}", 200))
            return shown | {"role": "note" if note else "user"}
        case Assistant(_, calls, native):
            shown["calls"] = [asdict(call) | {"arguments": _text(call.arguments)} for call in calls]
            if native:
                shown["extras"].append(f"blocks that only {native.provider} reads")
            return shown | {"role": "assistant"}


def _text(text: str) -> str:
    if len(text) <= MAX_TEXT:
        return text
    return f"{text[:MAX_TEXT]}\n[the page shows {MAX_TEXT:,} of {len(text):,} characters]"
