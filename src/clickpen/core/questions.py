"""Questions: work that ends when a person answers.

A question waits as an approval does, but an answer can never approve anything. Both classes hold
only plain values, so a process without the machine's code can list questions and check answers.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from clickpen.core.approvals import Approval
from clickpen.core.events import Poll
from clickpen.extras import requires_extra

TEXT = {"type": "string"}
MAX_ANSWER = 1_000_000  # characters
WRONG_FORMAT = "it does not have the required format"

_TYPE_NAMES = {"string": "text", "integer": "a whole number", "number": "a number"}
_TYPE_NAMES |= {"boolean": "true or false", "array": "a list", "object": "an object"}
_REQUIREMENTS = {  # by the keyword of JSON Schema
    "const": "it must be {}",
    "format": "it must be a valid {}",
    "minimum": "it must be at least {}",
    "maximum": "it must be at most {}",
    "exclusiveMinimum": "it must be above {}",
    "exclusiveMaximum": "it must be below {}",
    "multipleOf": "it must be a multiple of {}",
    "minLength": "its length must be at least {}",
    "maxLength": "its length must be at most {}",
    "minItems": "its number of items must be at least {}",
    "maxItems": "its number of items must be at most {}",
    "uniqueItems": "its items must all differ",
}


@dataclass(frozen=True, slots=True)
class Question:
    """A question that waits for a person's answer. Its `id` is stable and unique."""

    id: str
    name: str  # what asks, such as a tool's name
    text: str
    schema: dict[str, Any]  # the JSON schema of an answer
    why: str  # why it is asked again, if an earlier answer was not valid
    key: str  # the work's key; for a tool, the id of the model's call
    path: tuple[str, ...]
    since: float

    @property
    def choices(self) -> list[Any]:
        """The answers to choose from. The list is empty if the answer is free."""
        return choices_in(self.schema)


@dataclass(frozen=True, slots=True)
class UserAnswer:
    """A person's answer to a question, as a JSON value. It is None if the person `declined`."""

    value: Any
    _: KW_ONLY
    by: str = ""
    declined: bool = False
    attachments: tuple[Any, ...] = ()
    id: str = ""  # the question's id, which the engine fills in


@dataclass(frozen=True)
class Waiting(Poll[None]):
    """The engine's report that an approval or a question has begun to wait. Reply with None."""

    request: Approval | Question


Request = TypeVar("Request", Approval, Question)
_WORDING = {Approval: ("nothing", "approval"), Question: ("no question", "an answer")}


def checked_answer(question: Question, answer: object) -> Any:
    """Return the JSON value that an answer stands for, or raise `ValueError` with the reason.

    Text is taken as a person types it: a choice in any case, yes or no, or a value as JSON.
    """
    try:
        text = json.dumps(answer, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError):
        raise ValueError(f"an answer is text or a JSON value, not {answer!r:.60}") from None
    if len(text) > MAX_ANSWER:
        raise ValueError(f"an answer may have {MAX_ANSWER:,} characters")
    if isinstance(answer, str) and not answer.strip():
        raise ValueError("the answer is empty")
    if choices := question.choices:
        return _chosen(choices, answer)
    if question.schema == TEXT:
        return answer if isinstance(answer, str) else text
    readings = [answer.strip() if isinstance(answer, str) else json.loads(text)]
    if isinstance(answer, str):
        with suppress(ValueError, RecursionError):
            json.dumps(parsed := json.loads(answer), allow_nan=False)
            readings.append(parsed)
    problems = [schema_problem(question.schema, reading) for reading in readings]
    if None in problems:
        return readings[problems.index(None)]
    raise ValueError(f"that is not a valid answer: {problems[-1]:.300}")


def choices_in(schema: dict[str, Any]) -> list[Any]:
    return [True, False] if schema.get("type") == "boolean" else list(schema.get("enum", ()))


def choice_label(choice: object) -> str:
    if isinstance(choice, bool):
        return "yes" if choice else "no"
    return choice if isinstance(choice, str) else json.dumps(choice, ensure_ascii=False)


def schema_problem(schema: dict[str, Any], value: object) -> str | None:
    """Return what is wrong with a value, or None. This needs the `jsonschema` extra."""
    with requires_extra("jsonschema", "An answer that is neither text nor a choice"):
        from jsonschema import Draft202012Validator as Validator
        from jsonschema import exceptions
        from referencing import Registry

    # An empty registry fetches no remote $ref.
    validator = Validator(schema, registry=Registry(), format_checker=Validator.FORMAT_CHECKER)
    if (error := exceptions.best_match(validator.iter_errors(value))) is None:
        return None
    return ": ".join([*map(str, error.absolute_path), _requirement(error)])


def _requirement(error: Any) -> str:
    """Say what a value lacks. jsonschema's own messages quote patterns and Python's reprs."""
    wanted = error.validator_value
    match error.validator:
        case "type":
            types = [wanted] if isinstance(wanted, str) else wanted
            return f"it must be {' or '.join(_TYPE_NAMES.get(name, name) for name in types)}"
        case "enum":
            return f"it must be one of: {', '.join(map(choice_label, wanted))}"
        case "required":
            return f"{next(name for name in wanted if name not in error.instance)} is required"
        case "additionalProperties":
            return f"the only fields are: {', '.join(error.schema.get('properties', ()))}"
        case "anyOf" | "oneOf" if error.context:
            return ", or ".join(dict.fromkeys(map(_requirement, error.context)))
    return _REQUIREMENTS.get(error.validator, WRONG_FORMAT).format(choice_label(wanted))


def _chosen(choices: list[Any], answer: object) -> Any:
    for choice in choices:
        if type(choice) is type(answer) and choice == answer:
            return choice
    typed = choice_label(answer).strip().casefold()
    found = [c for c in choices if typed in (choice_label(c).casefold(), json.dumps(c))]
    if len(found) != 1:
        raise ValueError(f"answer with one of: {', '.join(map(choice_label, choices))}")
    return found[0]


def select_request(kind: type[Request], waiting: Sequence[Request], which: str | None) -> Request:
    """Return the approval or question with this id or key, or the only one if `which` is None."""
    found = [item for item in waiting if which in (None, item.id, item.key)]
    if len(found) == 1:
        return found[0]
    subject, awaited = _WORDING[kind]
    if not waiting:
        raise LookupError(f"{subject} waits for {awaited}")
    listed = ", ".join(f"{item.id} ({_label(item)})" for item in waiting)
    problem = "say which you mean" if found else f"{which!r} is not waiting"
    raise LookupError(f"{problem}. These wait for {awaited}: {listed}")


def _label(request: Approval | Question) -> str:
    return request.name if isinstance(request, Approval) else f"{request.text!r:.60}"


def user_answer(question: Question, answer: object, by: str) -> UserAnswer:
    """Return a checked answer. None declines to answer."""
    if not isinstance(by, str):
        raise TypeError(f"by is the person's name, not {by!r:.60}")
    if answer is None:
        return UserAnswer(None, by=by, declined=True)
    return UserAnswer(checked_answer(question, answer), by=by)
