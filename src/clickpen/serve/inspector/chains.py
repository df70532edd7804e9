"""The chains of a step: those that went to a model, and the one that the run keeps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from clickpen.serve.inspector.scene import Scene, cut, entries
from clickpen.serve.inspector.timeline import Played, work_name
from clickpen.store.codec import SEQ
from clickpen.store.tagged import every, main_chain

MAX_TEXT = 100_000  # characters that are shown of one message
MAX_CHAINS = 50


class Found(NamedTuple):
    title: str
    chain: dict[str, Any]
    sent: bool = False
    reply: Any = None


def chains(flows: Scene, played: Played) -> list[Found]:
    """That of a reply which has just come, then those of requests, then those that are kept."""
    found: list[Found] = []
    match played.signal, played.work:
        case {"@Finished": {"outcome": outcome}}, {"@Task": task}:
            replies = every("@Reply", {"": outcome})
            found += _given(task, replies[0]["message"] if replies else None)
    for flow in flows.values():
        for _, work in entries(flow.frame["work"]):
            if "@Task" in work:
                found += _given(work["@Task"], None, flow.key)
    for via, flow in flows.items():
        if (flow.key or not via) and (chain := main_chain({"@Snapshot": flow.snapshot})):
            found.append(Found(f"Kept by {flow.key or 'the run'}", chain))
    return found[:MAX_CHAINS]


def _given(task: dict[str, Any], reply: Any, key: str = "") -> Iterator[Found]:
    name = work_name({"@Task": task})
    title = "As the model received it" if reply or name == "ask_model" else f"As given to {name}"
    for chain in every("@Chain", {"": task["args"]})[:1]:
        yield Found(f"{title} ({key})" if key else title, chain, True, reply)


def shown(found: Found, last: int) -> dict[str, Any]:
    """With only its last messages."""
    messages = found.chain["messages"][SEQ]
    return {
        "system": found.chain["system"] and _text(found.chain["system"]),
        "opening": _text(found.chain["opening"]),
        "earlier": max(0, len(messages) - last),
        "messages": list(map(_message, messages[-last:])),
        "sent": found.sent,
        "reply": found.reply and _message(found.reply),
    }


def _message(node: dict[str, Any]) -> dict[str, Any]:
    ((tag, fields),) = node.items()
    told: dict[str, Any] = {"text": _text(fields["text"]), "calls": [], "extras": []}
    if tag == "@ToolResult":
        return told | {"role": "error" if fields["error"] else "result", "id": fields["call_id"]}
    if tag == "@User":
        for attachment in fields["attachments"]["tuple"]:
            ((kind, each),) = attachment.items()
            name = each["name"] or each["url"] or each["media_type"]
            told["extras"].append(cut(f"{kind[1:].lower()} {name}", 200))
        return told | {"role": "note" if fields["note"] else "user"}
    for call in every("@ToolCall", {"": fields["calls"]}):
        told["calls"].append(call | {"arguments": _text(call["arguments"])})
    if fields["native"]:
        told["extras"].append(f"blocks that only {fields['native']['@Native']['provider']} reads")
    return told | {"role": "assistant"}


def _text(text: str) -> str:
    if len(text) <= MAX_TEXT:
        return text
    return f"{text[:MAX_TEXT]}\n[the page shows {MAX_TEXT:,} of {len(text):,} characters]"
