"""Structured output: the JSON schema for a type, and the way from a reply to a value of it.

Providers want an object at the root, so any other type is asked for as `{"value": ...}`. A union of
classes is asked for by name, `{"value": {"Approve": {...}}}`, since two classes can have one shape.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Any, Union, get_args, get_origin

from clickpen.functions import json_schema, problems, to_text
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError, ModelRefused
from clickpen.llm.messages import Assistant, Reply
from clickpen.llm.reading import fill

CORRECTION = "That reply cannot be used: {problem}. Give the whole reply again, corrected."
"""What a model is told when its reply is not valid."""

_FENCED = re.compile(r"\s*```(?:json)?\n(.*)```\s*", re.DOTALL)


@dataclass(frozen=True)
class Schema:
    """What a reply's text must be: `json` is a JSON schema whose root is an object."""

    name: str
    json: dict[str, Any]


class InvalidOutput(ModelError):
    """The model gave no valid reply, though it was told what was wrong. `chain` has each try."""

    def __init__(self, problem: str, chain: Chain) -> None:
        super().__init__(f"the model gave no valid reply: {problem}")
        self.chain = chain


@dataclass(frozen=True, slots=True)
class Attempt:
    """One reply, judged. `chain` ends with it, and `problem` is None if `value` is good."""

    chain: Chain
    reply: Reply
    value: Any = None
    problem: str | None = None

    def final(self, corrections: int) -> ModelError | None:
        """The error to end with, unless the problem is worth one of the corrections left."""
        if self.reply.finish == "refusal":
            return refusal(self.reply)
        return InvalidOutput(self.problem or "", self.chain) if corrections <= 0 else None

    def corrected(self, correction: str) -> Chain:
        """The chain on which to ask again."""
        return self.chain.note(fill(correction, problem=self.problem))


class Shape:
    """How to ask for one type. Plain text has no schema."""

    def __init__(self, hint: Any) -> None:
        self.schema: Schema | None = None
        if hint is str:
            return
        from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model

        hint = getattr(hint, "__value__", hint)  # `type Verdict = Approve | Reject`
        members = get_args(hint) if get_origin(hint) in (Union, types.UnionType) else ()
        tagged = [member for member in members if _is_record(member)]
        closed = ConfigDict(extra="forbid")
        try:
            self._tags: tuple[Any, ...] = tuple(
                create_model(
                    f"As{m.__name__}", __config__=closed, value=(m, Field(alias=m.__name__))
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
        # Where fields have defaults, an answer under the wrong keys would read as those defaults.
        self._takes_extras = any(
            part.get("additionalProperties") and "properties" in part for part in _parts(schema)
        )

    def judge(self, chain: Chain, reply: Reply) -> Attempt:
        """The value in a reply to this chain, or what is wrong with it."""
        if reply.message.calls:  # it was offered no tools, so these could never get results
            reply = dataclasses.replace(reply, message=Assistant(reply.message.text))
        try:
            value = self._read(reply)
        except _Problem as problem:
            return Attempt(chain.after(reply), reply, problem=str(problem))
        if hasattr(value, "represent"):
            reply = dataclasses.replace(reply, message=Assistant(represent(value)))
        return Attempt(chain.after(reply), reply, value)

    def _read(self, reply: Reply) -> Any:
        text = reply.message.text
        if reply.finish == "refusal":
            raise _Problem("it was a refusal")
        if reply.finish == "length":
            raise _Problem("it was cut off, so it must be shorter")
        if not text.strip():
            raise _Problem("it was empty")
        if self.schema is None:
            return text
        from pydantic import ValidationError

        fenced = _FENCED.fullmatch(text)  # from a server that took the schema as a mere hint
        try:
            value = self._adapter.validate_json(
                fenced[1] if fenced else text, extra=None if self._takes_extras else "forbid"
            )
        except ValidationError as error:
            raise _Problem(problems(error, "the reply")) from None
        value = value.value if self._wrapped else value
        return value.value if isinstance(value, self._tags) else value


class _Problem(Exception):
    pass


def refusal(reply: Reply) -> ModelRefused:
    return ModelRefused(f"the model refused to answer. {reply.message.text}".strip())


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
    for part in schema.values() if isinstance(schema, dict) else schema:
        if isinstance(part, dict | list):
            yield from _parts(part)


def _refuse_ambiguity(schema: dict[str, Any]) -> None:
    """Raise if some union has two classes of one shape, of which the first would always win."""
    for part in _parts(schema):
        options = part.get("anyOf")
        refs = [o["$ref"] for o in options if "$ref" in o] if isinstance(options, list) else []
        shapes = {n: schema["$defs"][n] for n in (ref.rpartition("/")[2] for ref in refs)}
        records = {n: _outline(s["properties"]) for n, s in shapes.items() if "properties" in s}
        for one, other in itertools.combinations(records, 2):
            if records[one] == records[other]:
                raise TypeError(
                    f"{one} and {other} have the same fields, so a reply could not tell them "
                    f"apart here: give each a field such as `kind: Literal[{one.lower()!r}]`"
                )


def _outline(fields: dict[str, Any]) -> dict[str, Any]:
    said = ("description", "default", "examples")
    return {name: {k: v for k, v in f.items() if k not in said} for name, f in fields.items()}


def _is_record(hint: Any) -> bool:
    cls = get_origin(hint) or hint
    typed_dict = isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__total__")
    return dataclasses.is_dataclass(cls) or hasattr(cls, "model_fields") or typed_dict


def shape(hint: Any) -> Shape:
    """The shape of a type, which is costly to work out and so is remembered."""
    try:
        hash(hint)
    except TypeError:
        return Shape(hint)
    return _remembered(hint, repr(hint))


@lru_cache(maxsize=256)
def _remembered(hint: Any, spelling: str) -> Shape:  # A | B equals B | A, but asks differently
    return Shape(hint)


def represent(value: object) -> str:
    """A value as it is written into a chain: by its own `represent()`, else as text or JSON."""
    if not hasattr(value, "represent"):
        return to_text(value.value if isinstance(value, Enum) else value)
    text = value.represent()
    if not isinstance(text, str):
        raise TypeError(f"{type(value).__name__}.represent() must return text, not {text!r}")
    return text
