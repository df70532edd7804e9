"""The user's messages that a run has received and that no chain has yet."""

import json
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from clickpen.core.events import Call, Cast
from clickpen.flows.client import ClientMessage
from clickpen.flows.conversation import ConversationData
from clickpen.llm.messages import Message, ToolResult, User
from clickpen.serve.inspector.timeline import FlowNode, FlowTree
from clickpen.serve.inspector.turn_log import Anchor
from clickpen.store.inbox import InboxMessage
from clickpen.store.records import Json, chains_in, fields_in, find_all, is_a, view

Status = Literal["joining", "queued", "inbox", "dropped"]


class UnseenMessage(NamedTuple):
    status: Status
    message: User


def waiting_messages(
    before: FlowTree, after: FlowTree, inbox: Sequence[InboxMessage]
) -> Iterator[UnseenMessage]:
    """Yield the messages in the order of their arrival. Those of an ended run are dropped."""
    ended = after[()].snapshot.outcome is not None
    for flow in reversed((before if ended else after).values()):
        for joining in steering_in(flow)[1]:
            yield UnseenMessage("dropped" if ended else "joining", joining)
        held = flow.snapshot.held if flow.key else []
        for message in filter(None, map(_user_message, (*flow.frame.postponed, *held))):
            yield UnseenMessage("dropped" if ended else "queued", message)
    for posted in inbox:
        if posted.body and (unread := _user_message(json.loads(posted.body))):
            yield UnseenMessage("dropped" if ended else "inbox", unread)


def steering_in(flow: FlowNode) -> tuple[list[Anchor], list[User]]:
    """Return the messages that have joined a conversation's running turn.

    Those that are in the chain come as places in it. The others still wait, as for a guard's check.
    A message that has answered a question is in neither list, because a tool's result has it.
    """
    if not is_a(flow.frame.data, ConversationData):
        return [], []
    data = fields_in(flow.frame.data)
    joined = [view(User, fields_in(item)["message"]) for item in data["taken"]["tuple"][1:]]
    if not (joined and (chain := flow.snapshot.main_chain)):
        return [], []
    start, nodes = len(chains_in(data["asked"])[0].messages), chain.messages
    new = enumerate((view(Message, node) for node in nodes[start:]), start + 1)
    said = [Anchor.after(nodes, n) for n, m in new if isinstance(m, User) and not m.note]
    results = find_all(ToolResult, *(frame.data for frame in flow.snapshot.frames))
    answers = {fields_in(result)["text"] for result in results}
    return said, [message for message in joined if message.text not in answers][len(said) :]


def _user_message(event: Json) -> User | None:
    if not is_a(event, Call, Cast):
        return None
    message = view(User | ClientMessage, fields_in(event)["message"])
    if isinstance(message, User):
        return User(message.text, message.attachments)
    return User(message) if isinstance(message, str) else None
