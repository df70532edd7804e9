"""Reads an AG-UI request: its latest messages, tool results, resume entries, tools and state.

A client sends its whole history with each request. So nothing in an earlier message may be a reason
to refuse a request, or every later request of that thread would be refused too.
"""

import base64
import contextlib
import json
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

from ag_ui import core as ag
from pydantic import TypeAdapter, ValidationError

from clickpen.core.approvals import Decision
from clickpen.core.events import Call, Cast
from clickpen.core.questions import TEXT, Question
from clickpen.flows.client import ClientMessage, ClientToolSpec, MessageTaken
from clickpen.flows.conversation import ConversationData
from clickpen.functions import format_validation_errors
from clickpen.llm.messages import Document, Image, User
from clickpen.llm.tools import TOOL_NAME
from clickpen.serve.auth import digest
from clickpen.serve.context import RequestContext, check_answer
from clickpen.serve.errors import invalid_request
from clickpen.serve.schemas import jsonable
from clickpen.store.records import FrameRecord, view, view_as

MAX_TOOLS = 128  # the most that OpenAI takes in one request
MAX_SCHEMA_NODES = 20_000  # in all the tools' schemas, with their references expanded
MAX_SCHEMA_DEPTH = 64
NO_RESULT = (
    "(no result)"  # An answer cannot be empty, but a front end's tool often returns nothing.
)

_ATTACHMENTS: dict[str, type[Image | Document]] = {"image": Image, "document": Document}


class Incoming(NamedTuple):
    """One of a request's latest user messages. It is not new if the run has taken it before."""

    message: ClientMessage
    is_new: bool

    @property
    def key(self) -> str:
        """The idempotency key. That of a first version is also in stored runs, so it is fixed."""
        message = self.message
        edit = f" {message.version} {message.digest}" if message.version else ""
        return f"ag-ui {message.id}{edit}"


def latest_messages(messages: list[Any], frames: Sequence[FrameRecord]) -> list[Incoming]:
    """Return the last unbroken sequence of user messages. `frames` are the run's, as of now."""
    earlier = dropwhile(lambda message: message.role != "user", reversed(messages))
    latest = list(takewhile(lambda message: message.role == "user", earlier))[::-1]
    known = {item.id: item for item in sorted(_received(frames), key=lambda item: item.version)}
    found = []
    for message in latest:
        user = _to_user(message.content)
        content = digest(json.dumps(message.model_dump(mode="json")["content"], sort_keys=True))
        last = known.get(message.id)
        version = last.version + (last.digest != content) if last else 0
        sent = ClientMessage(
            user.text, user.attachments, id=message.id, version=version, digest=content
        )
        is_taken = isinstance(last, MessageTaken) and last.digest == content
        found.append(Incoming(sent, not is_taken))
    return found


def has_receipts(frames: Sequence[FrameRecord]) -> bool:
    return any(isinstance(item, MessageTaken) for item in _received(frames))


def _received(frames: Sequence[FrameRecord]) -> Iterator[MessageTaken | ClientMessage]:
    """Yield the messages that wait for their turn, and the receipts of those that are taken."""
    for frame in frames:
        if data := view_as(ConversationData, frame.data):
            events = (view(Call | Cast, event) for event in frame.postponed)
            waiting = (getattr(event, "message", None) for event in events)
            yield from filter(None, (view_as(ClientMessage, message) for message in waiting))
            yield from data.receipts
            return


def _to_user(content: str | list[Any]) -> User:
    """Return a message's text and files. A line of text stands for each part that is unusable."""
    if isinstance(content, str):
        return User(content)
    texts, files = [], []
    for part in content:
        if isinstance(part, ag.TextPart):
            texts.append(part.text)
        elif file := _to_attachment(part):
            files.append(file)
        else:
            texts.append(f"[The {part.type} that was attached here cannot be read.]")
    return User("\n".join(texts), tuple(files))


def _to_attachment(part: Any) -> Image | Document | None:
    with contextlib.suppress(KeyError, ValueError):
        if isinstance(part.source, ag.DataSource):
            data = base64.b64decode(part.source.value)
            return _ATTACHMENTS[part.type](data, part.source.mime_type)
        if isinstance(part.source, ag.UrlSource):
            media_type = part.source.mime_type or ""
            return _ATTACHMENTS[part.type](url=part.source.value, media_type=media_type)
    return None


def tool_results(messages: list[Any], questions: Sequence[Question]) -> dict[str, str]:
    """Return the answer by question id, for each waiting call that the client has a result for."""
    results: dict[str, ag.ToolMessage] = {}
    for message in messages:
        if isinstance(message, ag.ToolMessage):
            results[message.tool_call_id] = message
        elif isinstance(message, ag.AssistantMessage):
            for call in message.tool_calls or ():  # Some servers use a call's id again.
                results.pop(call.id, None)
    waiting = (q for q in questions if q.key in results and q.schema == TEXT)
    return {question.id: _result_text(results[question.key]) for question in waiting}


def _result_text(message: ag.ToolMessage) -> str:
    user = _to_user(message.content)
    left_out = (f"[A file of type {file.media_type} is left out.]" for file in user.attachments)
    error = message.error and f"Error: {message.error}"
    return "\n".join(filter(None, (error, user.text.strip(), *left_out))) or NO_RESULT


def to_decision(entry: ag.ResumeEntry, ctx: RequestContext) -> Decision:
    ctx.require(ctx.access.may_decide, "approve or deny")
    payload: Any = {"approved": False} if entry.status == "cancelled" else entry.payload
    with contextlib.suppress(TypeError, KeyError):
        approved, why = payload["approved"], payload.get("why", "")
        return Decision(approved, by=ctx.access.user, why=why, arguments=payload.get("editedArgs"))
    raise invalid_request('the payload that resumes an approval is {"approved": true} or false')


def to_answer(entry: ag.ResumeEntry, question: Question) -> Any:
    """Return the answer, or None to decline."""
    if entry.status == "cancelled":
        return None
    if entry.payload is None:
        raise invalid_request("the payload that resumes a question is its answer")
    check_answer(question, entry.payload)
    return entry.payload


def client_tools(tools: Sequence[ag.Tool], reserved: Container[str]) -> tuple[ClientToolSpec, ...]:
    """Return the client's tools, except any with the name of one of the machine's own.

    A call under such a name would pass for a call of the real tool in the record that rules read.
    """
    if len(tools) > MAX_TOOLS:
        raise invalid_request(f"a request may have {MAX_TOOLS} tools, not {len(tools):,}")
    specs, nodes = {}, 0
    for tool in tools:
        if not TOOL_NAME.fullmatch(tool.name):
            allowed = "up to 64 ASCII letters, digits, '_' and '-'"
            raise invalid_request(f"a tool cannot be called {tool.name!r:.80}: use {allowed}")
        if not isinstance(schema := tool.parameters or {}, dict):
            raise invalid_request(f"the parameters of {tool.name} are not a JSON schema's object")
        for depth in _node_depths(schema, schema, 0, ()):
            if (nodes := nodes + 1) > MAX_SCHEMA_NODES or depth > MAX_SCHEMA_DEPTH:
                raise invalid_request(
                    f"the schema of {tool.name} is too large: the tools' schemas may have "
                    f"{MAX_SCHEMA_NODES:,} values in all, nested {MAX_SCHEMA_DEPTH} deep"
                )
        if tool.name not in reserved:
            parameters = json.dumps({"properties": {}} | schema | {"type": "object"})
            specs[tool.name] = ClientToolSpec(tool.name, tool.description, parameters)
    return tuple(specs.values())


def _node_depths(node: Any, root: Any, depth: int, within: tuple[str, ...]) -> Iterator[int]:
    """Yield the depth of each value in a schema. References are followed, as for some providers."""
    yield depth
    if isinstance(node, dict):
        if isinstance(reference := node.get("$ref"), str) and reference not in within:
            section, _, name = reference.removeprefix("#/").partition("/")
            if isinstance(definitions := root.get(section), dict):
                target = definitions.get(name)
                yield from _node_depths(target, root, depth + 1, (*within, reference))
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _node_depths(child, root, depth + 1, within)


def with_state(message: ClientMessage, state: object, current: Any) -> ClientMessage:
    """Add the shared state, if the client has changed it. Fields that it leaves out stay."""
    if current is None or not isinstance(state, dict):
        return message
    fields = jsonable(current)
    if (changed := {name: state.get(name, value) for name, value in fields.items()}) == fields:
        return message
    try:
        return replace(message, state=TypeAdapter(type(current)).validate_json(json.dumps(changed)))
    except ValidationError as error:
        problem = format_validation_errors(error, "state")
        raise invalid_request(f"the state is no {type(current).__name__}: {problem}") from None
