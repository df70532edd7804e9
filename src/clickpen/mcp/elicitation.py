"""A server's questions in the course of a call, each as a question of the agent's run.

A server of 2026 ends its request with the questions, and gets the answers in a new request, so all
that is needed to go on is stored with the run. An older server keeps its request open, so only the
process that holds the request can go on.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from mcp import types
from pydantic import ValidationError

from clickpen.core.questions import UserAnswer
from clickpen.flows.question_tools import ToolDialogue
from clickpen.mcp.connection import CallStep, HeldCall, VisitRequired
from clickpen.mcp.session import ToolError

MAX_ROUNDS = 20  # the requests for one call
HELD_TIMEOUT = 3_600  # the default deadline of a question for which a request stays open
POLL_SECONDS = 0.25  # the pause after a round in which the server has asked nothing

_YES_OR_NO = {"type": "boolean"}
_LABELS = "title", "description", "default"
# The protocol's subset of JSON Schema. Any other keyword may be one that cannot be applied here.
_KEYWORDS = {"type", "enum", "oneOf", "items", "format", "minimum", "maximum", *_LABELS}
_KEYWORDS |= {"minLength", "maxLength", "minItems", "maxItems"}


@dataclass
class CallProgress:
    """How far a call has come. Runs store it as JSON, so its fields cannot change."""

    open: dict[str, dict[str, Any]] = field(default_factory=dict)  # the questions, by their keys
    given: dict[str, dict[str, Any]] = field(default_factory=dict)  # the responses to the others
    state: str | None = None  # what a server of 2026 wants back
    ticket: str = ""  # the ticket of a held call
    refusal: str = ""  # the server's error, if it wants a visit to a page and then a new call
    rounds: int = 0

    @property
    def responses(self) -> dict[str, Any] | None:
        if self.refusal or not self.given:
            return None
        return {key: types.ElicitResult(**given) for key, given in self.given.items()}

    def respond(self, answer: UserAnswer | None) -> None:
        key = next(iter(self.open))
        self.given[key] = _response(self.open.pop(key), answer)
        if self.refusal and self.given[key]["action"] != "accept":
            raise ToolError(f"the user did not go to the server's page: {self.refusal}")


async def call_with_questions(
    send: Callable[[CallProgress], Awaitable[CallStep]],
    dialogue: ToolDialogue | None,
    timeout: float,
) -> types.CallToolResult | None:
    """Take a call to its result, or put its next question to `dialogue` and return None.

    Without a dialogue nobody can be asked, and the server is told that its question is cancelled.
    """
    progress = CallProgress()
    if dialogue and dialogue.state:
        progress = CallProgress(**json.loads(dialogue.state))
        progress.respond(dialogue.answer)
    while True:
        if progress.open and dialogue:
            text, schema = _question(next(iter(progress.open.values())))
            limit = timeout or (HELD_TIMEOUT if progress.ticket else None)
            dialogue.ask(text, schema, json.dumps(asdict(progress)), limit)
            return None
        while progress.open:
            progress.respond(None)
        if (rounds := progress.rounds + 1) > MAX_ROUNDS:
            raise ToolError(f"the server still wanted more input after {MAX_ROUNDS} rounds")
        try:
            step = await send(progress)
        except VisitRequired as error:
            progress = CallProgress(_visits(error), refusal=str(error), rounds=rounds)
            continue
        if isinstance(step, types.CallToolResult):
            return step
        if isinstance(step, HeldCall):
            progress = CallProgress({"": _plain(step.question)}, ticket=step.ticket, rounds=rounds)
            continue
        progress = CallProgress(state=step.request_state, rounds=rounds)
        for key, request in (step.input_requests or {}).items():
            if not isinstance(request, types.ElicitRequest):
                raise ToolError(f"the server asked for {request.method}, which is not supported")
            progress.open[key] = _plain(request.params)
        if not progress.open:
            await asyncio.sleep(POLL_SECONDS)


def _visits(error: VisitRequired) -> dict[str, dict[str, Any]]:
    try:
        visits = types.ElicitationRequiredErrorData.model_validate(error.data).elicitations
    except ValidationError:
        visits = []
    if not visits:
        raise ToolError(str(error)) from None
    return {str(index): _plain(visit) for index, visit in enumerate(visits)}


def _plain(params: types.ElicitRequestParams) -> dict[str, Any]:
    if isinstance(params, types.ElicitRequestURLParams):
        return {"message": params.message, "url": params.url, "fields": {}}
    fields = {
        name: {keyword: value for keyword, value in schema.items() if keyword in _KEYWORDS}
        for name, schema in params.requested_schema.get("properties", {}).items()
    }
    required = [name for name in params.requested_schema.get("required") or () if name in fields]
    return {"message": params.message, "fields": fields, "required": required}


def _question(asked: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return a question's text and schema. Nobody has to type JSON for a form with one field."""
    text, fields = asked["message"], asked["fields"]
    if "url" in asked:
        return f"{text} Open {asked['url']} and answer yes when you have finished.", _YES_OR_NO
    if not fields:
        return text, _YES_OR_NO
    if len(fields) > 1:
        form = {"type": "object", "properties": fields, "required": asked["required"]}
        return text, form | {"additionalProperties": False}
    (schema,) = fields.values()
    notes = [schema["description"]] if schema.get("description") else []
    schema = {keyword: value for keyword, value in schema.items() if keyword not in _LABELS}
    if options := schema.pop("oneOf", None):
        schema["enum"] = [option["const"] for option in options]
        notes += [f"{option['const']}: {option['title']}" for option in options]
    return f"{text} ({'; '.join(notes)})" if notes else text, schema


def _response(asked: dict[str, Any], answer: UserAnswer | None) -> dict[str, Any]:
    fields = asked["fields"]
    if answer is None:
        return {"action": "cancel"}
    if answer.declined or not (fields or answer.value):
        return {"action": "decline"}
    if "url" in asked:
        return {"action": "accept"}
    if len(fields) < 2:
        return {"action": "accept", "content": dict.fromkeys(fields, answer.value)}
    defaults = {name: schema["default"] for name, schema in fields.items() if "default" in schema}
    return {"action": "accept", "content": defaults | answer.value}
