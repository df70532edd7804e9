"""Structured output: builds the JSON schema for a type, and parses a reply into a value of it.

Providers need an object at the root, so any other type is wrapped as `{"value": ...}`. A union of
classes is tagged by name, `{"value": {"Approve": {...}}}`, since two classes can have equal fields.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
import types
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Any, Union, get_args, get_origin

from clickpen.functions import format_validation_errors, to_text
from clickpen.json_schemas import (
    for_pydantic,
    json_schema,
    takes_any_key,
    unquoted,
    without_default_nulls,
)
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError, ModelRefused
from clickpen.llm.messages import Assistant, Reply
from clickpen.llm.slips import read_json
from clickpen.llm.text import fill_prompt

CORRECTION = "That reply cannot be used: {problem}. Give the whole reply again, corrected."
"""The prompt that sends an invalid reply back to the model."""

_CUT_OFF = "it was cut off at the limit on output tokens: raise the model's max_tokens"
# Some chat templates open the tag themselves, so the reply only closes it.
_THINKING_END = re.compile(r"</(?:(?:seed:)?think(?:ing)?|thought|reasoning)>|\[/THINK\]|◁/think▷")
_ANSWER = re.compile(r"<answer>(.*)</answer>", re.DOTALL)


@dataclass(frozen=True)
class Schema:
    """The required form of a reply's text. `json` is a JSON schema whose root is an object."""

    name: str
    json: dict[str, Any]


class InvalidOutput(ModelError):
    """The model gave no valid reply, even after corrections. `chain` has every attempt."""

    def __init__(self, problem: str, chain: Chain) -> None:
        super().__init__(f"the model gave no valid reply: {problem}")
        self.chain = chain


@dataclass(frozen=True, slots=True)
class Attempt:
    """A parsed reply. `chain` ends with the reply, and `problem` is None if `value` is valid."""

    chain: Chain
    reply: Reply
    value: Any = None
    problem: str | None = None

    def final_error(self, corrections: int) -> ModelError | None:
        """Return the error to raise, or None if one of the remaining corrections should be used."""
        if self.reply.finish == "refusal":
            return ModelRefused(f"the model refused to answer. {self.reply.message.text}".strip())
        if corrections > 0:
            return None
        if self.reply.finish == "length":
            return InvalidOutput(_CUT_OFF, self.chain)
        return InvalidOutput(self.problem or "", self.chain)

    def with_correction(self, correction: str) -> Chain:
        return self.chain.note(fill_prompt(correction, problem=self.problem))


class OutputParser:
    """The schema for one output type, and the parser of its replies. `str` has no schema."""

    def __init__(self, hint: Any) -> None:
        self.schema: Schema | None = None
        if hint is str:
            return
        from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model

        hint = for_pydantic(getattr(hint, "__value__", hint))  # `type Verdict = Approve | Reject`
        members = get_args(hint) if get_origin(hint) in (Union, types.UnionType) else ()
        tagged = [member for member in members if _is_record(member)]
        forbid_extra = ConfigDict(extra="forbid")
        try:
            self._tags: tuple[Any, ...] = tuple(
                create_model(
                    f"As{m.__name__}", __config__=forbid_extra, value=(m, Field(alias=m.__name__))
                )
                for m in (tagged if len(tagged) > 1 else ())
            )
            if self._tags:
                hint = Union[(*self._tags, *(m for m in members if m not in tagged))]
            self._adapter: TypeAdapter[Any] = TypeAdapter(hint)
            schema = json_schema(self._adapter)
            self._wrapped = not (_is_record(hint) and "properties" in schema)
            if self._wrapped:
                self._adapter = TypeAdapter(create_model("Reply", value=(hint, ...)))
                schema = json_schema(self._adapter)
        except PydanticUserError as error:
            raise TypeError(f"a model cannot be asked for {hint!r}. {error.message}") from None
        name = "reply" if self._wrapped else re.sub(r"[^A-Za-z0-9_-]", "_", hint.__name__)[:64]
        self.schema = Schema(name, schema)
        _refuse_ambiguity(schema)
        # Unless the type allows extra keys, refuse them: wrong keys would parse as the defaults.
        self._allows_extra = any(
            part.get("additionalProperties") and "properties" in part for part in _walk(schema)
        )

    def parse(self, chain: Chain, reply: Reply) -> Attempt:
        if reply.message.calls:  # No tools were offered, so these calls could never get results.
            reply = dataclasses.replace(reply, message=Assistant(reply.message.text))
        try:
            value = self._parse(reply)
        except _InvalidReply as problem:
            return Attempt(chain.after(reply), reply, problem=str(problem))
        if hasattr(value, "represent"):
            reply = dataclasses.replace(reply, message=Assistant(represent(value)))
        return Attempt(chain.after(reply), reply, value)

    def _parse(self, reply: Reply) -> Any:
        text = reply.message.text
        if reply.finish == "refusal":
            raise _InvalidReply("it was a refusal")
        if reply.finish == "length":
            raise _InvalidReply("it was cut off, so it must be shorter")
        if not text.strip():
            raise _InvalidReply("it was empty")
        if self.schema is None:
            return text
        from pydantic import ValidationError

        try:
            try:
                value = self._validate(text)
            except ValidationError:  # Some servers take the schema only as a hint.
                value = self._validate(self._as_meant(text, self.schema))
        except ValidationError as error:
            raise _InvalidReply(format_validation_errors(error, "the reply")) from None
        value = value.value if self._wrapped else value
        return value.value if isinstance(value, self._tags) else value

    def _validate(self, text: str) -> Any:
        return self._adapter.validate_json(text, extra=None if self._allows_extra else "forbid")

    def _as_meant(self, text: str, schema: Schema) -> str:
        """Undo the slips that leave no doubt about the value."""
        answer = _THINKING_END.split(text, maxsplit=1)[-1].strip()
        if tagged := _ANSWER.fullmatch(answer):
            answer = tagged[1].strip()
        for candidate in text, answer:  # The JSON itself may quote the tag.
            with suppress(ValueError, RecursionError):
                value = self._with_wrapper(read_json(candidate), schema.json)
                value = unquoted(value, schema.json)
                return json.dumps(without_default_nulls(value, schema.json, factories=True))
        if self._wrapped:
            value_schema = schema.json["properties"]["value"]
            parts = _walk([value_schema, schema.json.get("$defs", {})])
            if any(answer in part["enum"] for part in parts if isinstance(part.get("enum"), list)):
                return json.dumps({"value": answer})
            if value_schema.get("type") == "boolean" and answer in ("True", "False"):
                return json.dumps({"value": answer == "True"})
        return answer

    def _with_wrapper(self, value: Any, schema: dict[str, Any]) -> Any:
        """Wrap a bare value, unless it is an object that may be a wrapper with the wrong key."""
        if not self._wrapped:
            return value
        if isinstance(value, dict):
            inner = schema["properties"]["value"]
            if not value or "value" in value or takes_any_key(inner, schema):
                return value
            with suppress(ValueError):  # Otherwise the error should ask for the wrapper.
                self._validate(json.dumps({"value": value}))
                return {"value": value}
            return value
        return {"value": value}


class _InvalidReply(Exception):
    """The message is the problem that the model is told about."""


def _walk(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
    for part in schema.values() if isinstance(schema, dict) else schema:
        if isinstance(part, dict | list):
            yield from _walk(part)


def _refuse_ambiguity(schema: dict[str, Any]) -> None:
    """Raise if a union has two classes with the same fields, since the first would always win."""
    for part in _walk(schema):
        options = part.get("anyOf")
        refs = [o["$ref"] for o in options if "$ref" in o] if isinstance(options, list) else []
        shapes = {n: schema["$defs"][n] for n in (ref.rpartition("/")[2] for ref in refs)}
        records = {n: _field_types(s["properties"]) for n, s in shapes.items() if "properties" in s}
        for first, second in itertools.combinations(records, 2):
            if records[first] == records[second]:
                raise TypeError(
                    f"{first} and {second} have the same fields, so a reply could not tell them "
                    f"apart here: give each a field such as `kind: Literal[{first.lower()!r}]`"
                )


def _field_types(fields: dict[str, Any]) -> dict[str, Any]:
    ignored = ("description", "default", "examples")
    return {name: {k: v for k, v in f.items() if k not in ignored} for name, f in fields.items()}


def _is_record(hint: Any) -> bool:
    cls = get_origin(hint) or hint
    typed_dict = isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__total__")
    return dataclasses.is_dataclass(cls) or hasattr(cls, "model_fields") or typed_dict


def parser_for(hint: Any) -> OutputParser:
    """Return the parser for a type. Parsers are slow to build, so they are cached."""
    try:
        hash(hint)
    except TypeError:
        return OutputParser(hint)
    return _cached_parser(hint, repr(hint))


@lru_cache(maxsize=256)
def _cached_parser(hint: Any, spelling: str) -> OutputParser:
    # `spelling` is in the key because `A | B` equals `B | A` but has another schema.
    return OutputParser(hint)


def represent(value: object) -> str:
    """Return a value as text for a chain: from its own `represent()`, or else as text or JSON."""
    if not hasattr(value, "represent"):
        return to_text(value.value if isinstance(value, Enum) else value)
    text = value.represent()
    if not isinstance(text, str):
        raise TypeError(f"{type(value).__name__}.represent() must return text, not {text!r}")
    return text
