"""A machine's own types at the boundary: which values a client may send, and reading them.

A message is built only as a class that `accepts` names, or a subclass that the machine could store.
It then travels inside a `Call` or `Cast`, so nothing that a client sends is an event of its own.
"""

import json
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from enum import EnumType
from typing import Any, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from clickpen.core.blueprint import blueprint
from clickpen.core.events import Caller, Event
from clickpen.core.machine import AnyMachine, HasOutput
from clickpen.core.storable import descendants
from clickpen.core.typecheck import alternatives, format_type, reply_type
from clickpen.flows.answer import Answer
from clickpen.flows.react import ReAct
from clickpen.llm.chain import Chain
from clickpen.serve.problems import Problem, invalid

_CONFIG = ConfigDict(arbitrary_types_allowed=True, val_json_bytes="base64", ser_json_bytes="base64")


class Shape:
    """One type. A type that has its own config takes no other, so it is the item of a tuple."""

    def __init__(self, hint: Any) -> None:
        self.name = format_type(hint)
        # So that a table's events, which are often numbered by auto(), can be sent by name.
        enums: list[Any] = [each for each in alternatives(hint) if isinstance(each, EnumType)]
        self.members = {member.name: member for cls in enums for member in cls}
        self.adapter: TypeAdapter[Any] = TypeAdapter(tuple[hint], config=_CONFIG)

    def read(self, value: Any, what: str) -> Any:
        try:
            (read,) = self.adapter.validate_json(json.dumps([value]), strict=True, extra="forbid")
        except ValidationError as error:
            if isinstance(value, str) and value in self.members:
                return self.members[value]
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"][1:]))
            why = f"{where}: {problem['msg']}" if where else problem["msg"]
            raise invalid(f"{what} is no {self.name}: {why}") from None
        if _has_caller(read):  # with which a reply could be sent to someone else's call
            raise invalid(f"{what} cannot name a caller")
        return read

    def takes(self, value: Any) -> bool:
        try:
            self.read(value, "")
        except Problem:
            return False
        return True


class Served:
    """A machine, under the name that the store knows it by."""

    def __init__(self, name: str, machine: AnyMachine) -> None:
        self.name, self.machine = name, machine
        plan = blueprint(machine)
        takes = alternatives(plan.root.input_type)
        others = [hint for hint in takes if hint is not Chain]  # a chain has the system prompt
        self._as_chain = bool(takes) and not others
        kinds = dict(_messages(machine))
        try:
            self.input = Shape(str if self._as_chain else _union(others))
            self.messages = {name: Shape(hint) for name, hint in kinds.items()}
            self.replies = [Shape(_reply(hint)) for hint in kinds.values()]
            self.output = Shape(_output(machine, plan.root.result_type))
        except PydanticUserError as error:
            raise TypeError(
                f"{name} has a type that cannot go over HTTP: {error.message}"
            ) from None

    def read_input(self, value: Any) -> Any:
        read = self.input.read(value, "the input")
        return Chain().user(read) if self._as_chain else read

    def read_message(self, value: Any, kind: str | None) -> Any:
        """Without a `kind`, the one message that the value fits."""
        names = ", ".join(self.messages) or "nothing"
        if kind is not None and kind not in self.messages:
            raise invalid(f"{self.name} takes no {kind!r:.80}: it accepts {names}")
        fitting = list(self.messages) if kind is None else [kind]
        if len(fitting) > 1:
            fitting = [name for name in fitting if self.messages[name].takes(value)]
        if len(fitting) != 1:
            fits = " and ".join(fitting) or f"none of what {self.name} accepts ({names})"
            raise invalid(f'the message fits {fits}: say which it is with "type"')
        return self.messages[fitting[0]].read(value, "the message")


def _messages(machine: AnyMachine) -> Iterator[tuple[str, Any]]:
    plan = blueprint(machine)
    for name, hint in plan.root.accepted().items():
        if hint in (Any, object) or not isinstance(hint, type):
            yield name, Any if hint is object else hint
        elif hint not in get_args(Event):
            known = plan.storable.knows
            family = [hint, *descendants(hint)] if hint in plan.storable.named else [hint]
            yield from ((format_type(cls), cls) for cls in family if known(cls) or len(family) == 1)


def _union(hints: list[Any]) -> Any:
    return Union[tuple(hints) or (None,)]  # noqa: UP007


def _reply(message: Any) -> Any:
    return reply_type(message)[0] if isinstance(message, type) else Any


def _output(machine: AnyMachine, result: Any) -> Any:
    """The type of what `run` would give."""
    cls = get_origin(result) or result
    if not (isinstance(cls, type) and issubclass(cls, HasOutput)):
        return result
    return machine.output if isinstance(machine, Answer | ReAct) else (*get_args(result), Any)[0]


def _has_caller(value: Any) -> bool:
    if isinstance(value, Caller):
        return True
    if isinstance(value, dict | BaseModel):
        return any(map(_has_caller, dict(value).values()))
    if is_dataclass(value):
        return any(_has_caller(getattr(value, each.name, None)) for each in fields(value))
    return isinstance(value, list | tuple | set | frozenset) and any(map(_has_caller, value))
