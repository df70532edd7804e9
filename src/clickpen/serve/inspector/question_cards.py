"""What a question's card shows: its JSON schema as the controls of a form.

A control's `kind` is text, number, choice, several, object or json. Its values go as JSON text, so
that a browser cannot round a number.
"""

import json
from contextlib import suppress
from typing import Any

from clickpen.core.questions import TEXT, Question, choice_label, choices_in
from clickpen.serve.inspector.approval_cards import arguments_text

_FORMATS = {
    "date": "A date, such as 2030-01-31",
    "date-time": "A date and time, such as 2030-01-31T09:00:00Z",
    "time": "A time, such as 09:00:00Z",
    "email": "An email address",
    "uri": "A URL",
}
_TYPES = {"integer": "A whole number", "number": "A number"}
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
}


def question_card(question: Question) -> dict[str, Any]:
    card = {name: getattr(question, name) for name in ("id", "name", "text", "why", "since")}
    control = _control(question.schema, question.schema.get("$defs", {}), is_field=False)
    return card | {"control": control, "call": _front_end_call(question)}


def _front_end_call(question: Question) -> str | None:
    """Return the arguments if this is a call of a front end's tool, which waits as a question."""
    name, _, rest = question.text.partition(" ")
    if name == question.name and question.schema == TEXT:
        with suppress(ValueError, RecursionError):
            if isinstance(arguments := json.loads(rest), dict):
                return arguments_text(arguments)
    return None


def _control(schema: Any, definitions: dict[str, Any], is_field: bool) -> dict[str, Any]:
    schema = _simplified(schema, definitions)
    type, about = str(schema.get("type")), schema.get("description", "")
    if choices := _choices(schema):
        control: dict[str, Any] = {"kind": "choice", "choices": choices}
    elif type == "array" and (choices := _choices(_simplified(schema.get("items"), definitions))):
        control = {"kind": "several", "choices": choices}
    elif type == "string":
        control = {"kind": "text", "hint": _FORMATS.get(schema.get("format", ""), "")}
    elif type in _TYPES:
        bounds = [words.format(schema[key]) for key, words in _BOUNDS.items() if key in schema]
        control = {"kind": "number", "hint": ", ".join([_TYPES[type], *bounds])}
    elif type == "object" and schema.get("properties") and not is_field:
        fields = [
            _control(field, definitions, is_field=True)
            | {"name": name, "required": name in schema.get("required", ())}
            for name, field in schema["properties"].items()
        ]
        control = {"kind": "object", "fields": fields}
    else:
        example = ', such as ["a", "b"]' if schema.get("items") == TEXT else ""
        hint = f"A list, as JSON{example}" if type == "array" else "A value, as JSON"
        control = {"kind": "json", "hint": hint, "schema": "" if example else json.dumps(schema)}
    initial = _initial(control["kind"], schema.get("default"))
    return control | {"title": schema.get("title", ""), "about": about, "initial": initial}


def _simplified(schema: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    """Leave out the null of an optional value, and follow a reference."""
    if not isinstance(schema, dict):
        return {}
    others = [option for option in schema.get("anyOf", ()) if option != {"type": "null"}]
    if len(others) == 1 and isinstance(others[0], dict):
        schema = others[0] | {key: value for key, value in schema.items() if key != "anyOf"}
    target = definitions.get(schema.get("$ref", "").removeprefix("#/$defs/"))
    return {**target, "title": "", **schema} if isinstance(target, dict) else dict(schema)


def _choices(schema: dict[str, Any]) -> list[tuple[str, str]]:
    """Return each choice's label and JSON. MCP gives titled choices as `oneOf` or `anyOf`."""
    options = schema.get("oneOf") or schema.get("anyOf") or ()
    if options and all(isinstance(option, dict) and "const" in option for option in options):
        return [
            (o.get("title") or choice_label(o["const"]), json.dumps(o["const"])) for o in options
        ]
    return [(choice_label(choice), json.dumps(choice)) for choice in choices_in(schema)]


def _initial(kind: str, default: Any) -> str | list[str]:
    """Return what a control holds before the person changes it."""
    if kind == "several":
        return list(map(json.dumps, default)) if isinstance(default, list) else []
    if default is None:
        return ""
    return str(default) if kind == "text" else json.dumps(default)
