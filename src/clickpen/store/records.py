"""Typed views of stored JSON, for readers that do not have the run's machine.

The engine's structure (snapshots, frames, steps, signals, work) is read through the views here. A
machine's own values stay `Json`, because their classes are unknown. A view copies no more than it
is asked for, so it is cheap on a large run. It does not resolve shared values: a caller that needs
long texts or sequences passes the node through `RowReader.expand` first.
"""

from __future__ import annotations

import dataclasses
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

from clickpen.core.events import Done, Failed
from clickpen.core.record import Verdict
from clickpen.core.snapshot import PendingWork, Task, Timer
from clickpen.core.typecheck import alternatives
from clickpen.core.updates import Emitted
from clickpen.store.codec import compact_json, strip_metadata
from clickpen.store.problems import Problem
from clickpen.store.tags import DETAILED_RESULT, SEQ, TOOL_RESULT, cached_tag

T = TypeVar("T")

Json: TypeAlias = Any  # a value as the codec writes it

CHAIN, STEERING = "@Chain", "@Steering"
LIST_TAGS = ("tuple", "set", "frozenset", SEQ)


# A task returns these library subclasses, and a reader takes each for its base class as well.
_SUBCLASS_TAGS = {"@Reply": ("@DetailedReply",), TOOL_RESULT: (DETAILED_RESULT,)}
_FILE_TAGS = ("@Image", "@Document")


@cache
def tags_of(cls: Any) -> tuple[str, ...]:
    """Return the tags under which a value of this library class may be stored."""
    return cached_tag(cls), *_SUBCLASS_TAGS.get(cached_tag(cls), ())


class SnapshotRecord:
    def __init__(self, node: Json) -> None:
        self._fields = fields = node["@Snapshot"]
        self.name: Json = fields["name"]
        self.context: Json = fields["context"]
        self.outcome: Json = fields["outcome"]

    @property
    def frames(self) -> list[FrameRecord]:
        return [FrameRecord(node) for node in self._fields["frames"]["tuple"]]

    @property
    def result(self) -> Json:
        """The value that the run ended with, or None if it has failed or is still running."""
        outcome = view(Done | Failed, self.outcome)
        return outcome.value if isinstance(outcome, Done) else None

    @property
    def usage(self) -> Json:
        """The `Usage` in the run's result, or else in its outermost flow's data, or None."""
        for node in (self.result, *(frame.data for frame in self.frames[:1])):
            match fields_in(node) if isinstance(node, dict) else None:
                case {"usage": {"@Usage": _} as usage}:
                    return usage
        return None

    @property
    def down(self) -> Json:
        """The outcome of a supervised run that waits for its restart, or None."""
        life = self._fields["life"]
        return life and life["@Life"]["down"]

    @property
    def held(self) -> list[Json]:
        """The signals that came while a supervised run was down."""
        life = self._fields["life"]
        return life["@Life"]["held"][SEQ] if life else []

    @property
    def queues(self) -> list[Json]:
        """The sequences of each flow's postponed events and of the held signals, as stored."""
        life = self._fields["life"]
        held = [life["@Life"]["held"]] if life else []
        return [*(frame._fields["postponed"] for frame in self.frames), *held]

    @property
    def main_chain(self) -> ChainRecord | None:
        """The chain of the run's outcome, or else the longest chain in the data of its flows."""
        data = [frame.data for frame in reversed(self.frames)]
        chains = chains_in(self.outcome) or chains_in(*data)
        return max(chains, key=lambda chain: len(chain.messages), default=None)


class FrameRecord:
    """A stored `Frame`, with the fields of its `FlowPath`."""

    def __init__(self, node: Json) -> None:
        self.node, self._fields = node, node["@Frame"]
        place = self._fields["place"]["@Place"]
        self.flow: str = place["flow"]
        self.path: list[str] = place["path"]["tuple"]
        self.via: list[str] = place["via"]["tuple"]
        self.modules: list[str] = self._fields["modules"]["tuple"]
        self.state: Json = self._fields["state"]
        self.data: Json = self._fields["data"]

    @property
    def stored_work(self) -> dict[int, Json]:
        return dict(self._fields["work"]["dict"])

    @property
    def work(self) -> list[Task | PendingWork]:
        return [view(Task | PendingWork, node) for node in self.stored_work.values()]

    @property
    def timers(self) -> dict[str, Timer]:
        return {slot: view(Timer, node) for slot, node in self._fields["timers"]["dict"].items()}

    @property
    def postponed(self) -> list[Json]:
        """The postponed events, without the `Routed` that may wrap them."""
        return list(map(unrouted, self._fields["postponed"][SEQ]))


def unrouted(event: Json) -> Json:
    return event["@Routed"]["event"] if "@Routed" in event else event


class ChainRecord(NamedTuple):
    """A stored `Chain`. Its messages stay JSON, because a reader seldom needs them all."""

    system: str | None
    opening: str
    messages: list[Json]
    node: Json

    @property
    def memory(self) -> Json:
        return fields_in(self.node).get("memory", [])

    def called_tools(self) -> set[str]:
        return {fields_in(call)["name"] for call in _find_tagged(("@ToolCall",), (self.messages,))}


class TransitionRecord(NamedTuple):
    """A stored `Transition`. `event` is None for `init`."""

    run: str
    source: Json
    target: Json
    machine: str
    path: list[str]
    event: str | None


class UpdateRecord(NamedTuple):
    """A stored update that is not a transition, such as an `Emitted`."""

    run: str
    value: Json


class StepRecord:
    """The body of a step's row. Each `run` in it is the suffix that a run adds to the root's id."""

    def __init__(self, body: dict[str, Any]) -> None:
        self.run, self.signal = body.get("event", ("", None))  # not every step takes a signal
        self.note: str = body.get("note", "")
        self._updates: list[list[Any]] = body["updates"]
        self.withheld = [UpdateRecord(*parts) for parts in body.get("withheld", ())]
        self.problems = [Problem(*parts) for parts in body.get("problems", ())]
        self.has_change = "patch" in body or "all" in body

    @property
    def updates(self) -> list[TransitionRecord | UpdateRecord]:
        return [
            TransitionRecord(*parts) if len(parts) > 2 else UpdateRecord(*parts)
            for parts in self._updates
        ]

    @property
    def transitions(self) -> list[TransitionRecord]:
        return [update for update in self.updates if isinstance(update, TransitionRecord)]


def view(hint: Any, node: Json) -> Any:
    """Return the node as the library dataclass in `hint` that it is tagged as, or else unchanged.

    Fields are read by their annotations in the same way, and so are tuples and floats. Everything
    else stays JSON: chains, dicts, errors, and the machine's values in fields of type `Any`.
    A user's subclass is read as the class in `hint` with which it shares the most fields. A field
    that was added after the value was stored gets its default.
    """
    if not isinstance(node, dict):
        return node
    ((tag, contents),) = node.items()
    hints = _hints_by_tag(hint)
    if (found := hints.get(tag) or _matching_base(tag, contents, hints)) is None:
        return node
    if tag == "float":
        return float(contents)
    if tag == "tuple":
        return tuple(view(get_args(found)[0], item) for item in contents)
    value = object.__new__(found)
    for name, field_hint in _field_hints(found).items():
        item = view(field_hint, contents[name]) if name in contents else _defaults(found)[name]
        object.__setattr__(value, name, item)
    return value


def _matching_base(tag: str, contents: Json, hints: dict[str, Any]) -> Any:
    if tag.startswith("@") or not isinstance(contents, dict):
        return None
    classes = (cls for name, cls in hints.items() if name.startswith("@"))
    fitting = (c for c in classes if _field_hints(c).keys() <= contents.keys() | _defaults(c))
    return max(fitting, key=lambda c: len(_field_hints(c).keys() & contents.keys()), default=None)


@cache
def _defaults(cls: Any) -> dict[str, Any]:
    fields = dataclasses.fields(cls)
    return {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}


@cache
def _hints_by_tag(hint: Any) -> dict[str, Any]:
    found = {}
    for member in alternatives(hint):
        cls: Any = get_origin(member) or member
        if cls is tuple:
            found["tuple"] = member
        elif (cls is float or dataclasses.is_dataclass(cls)) and cached_tag(cls) != CHAIN:
            found |= dict.fromkeys(tags_of(get_origin(member) or member), cls)
    return found


@cache
def _field_hints(cls: Any) -> dict[str, Any]:
    hints = get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def view_as(cls: type[T], node: Json) -> T | None:
    """Return the `view` of a node that is tagged as this class, or else None."""
    return view(cls, node) if is_a(node, cls) else None


def is_a(node: Json, *classes: type) -> bool:
    """Return True if the node is tagged as one of these library classes."""
    return isinstance(node, dict) and any(tag in node for cls in classes for tag in tags_of(cls))


def may_contain(text: str, *classes: type) -> bool:
    """Return False if this JSON text has no value of these library classes. Nothing is parsed."""
    return any(f'{{"{tag}":' in text for cls in classes for tag in tags_of(cls))


def tag_of(node: Json) -> str:
    return str(next(iter(node)))


def fields_in(node: Json) -> dict[str, Json]:
    """Return the stored fields of an object of any class."""
    fields: dict[str, Json] = node[tag_of(node)]
    return fields


def blank_fields(node: Json, *names: str) -> Json:
    """Return a copy of a stored object in which these fields are None."""
    return {tag_of(node): fields_in(node) | dict.fromkeys(names)}


def find_all(cls: type, *nodes: Json) -> list[Json]:
    """Return each outermost value of this library class in these nodes."""
    return _find_tagged(tags_of(cls), nodes)


def chains_in(*nodes: Json) -> list[ChainRecord]:
    return [
        ChainRecord(fields["system"], fields["opening"], fields["messages"][SEQ], {CHAIN: fields})
        for fields in map(fields_in, _find_tagged((CHAIN,), nodes))
    ]


def _find_tagged(tags: tuple[str, ...], nodes: tuple[Json, ...]) -> list[Json]:
    found, pending = [], list(nodes)
    for node in pending:
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            ((name, contents),) = node.items()
            if name in tags:
                found.append(node)
            else:
                pending += contents.values() if isinstance(contents, dict) else [contents]
    return found


class RequestRecord(NamedTuple):
    """A stored `SentRequest`: what a model received after the hooks had run."""

    chain: ChainRecord
    model: str
    tools: list[str]
    settings: dict[str, Any]
    schema: str | None

    def facts(self) -> list[str]:
        """Return all but the chain, as phrases for a person."""
        facts = [f"model {self.model}", f"tools: {', '.join(self.tools) or 'none'}"]
        facts += [f"{name}={compact_json(value)}" for name, value in self.settings.items()]
        return [*facts, f"output type {self.schema}"] if self.schema else facts


def sent_request(signal: Json) -> RequestRecord | None:
    """Return the request that a task's reply records. It has none if no hook took part."""
    for reply in _find_tagged(_SUBCLASS_TAGS["@Reply"], (signal,)):
        if sent := fields_in(reply)["sent"]:
            fields = fields_in(sent)
            rest = (untagged(fields[name]) for name in RequestRecord._fields[1:])
            return RequestRecord(chains_in(fields["chain"])[0], *rest)
    return None


def verdict_in(update: Json) -> Verdict | None:
    """Return the verdict that an update emits, if it is one."""
    emitted = view_as(Emitted, update)
    return view_as(Verdict, emitted.value) if emitted else None


def without_file_data(node: Json, in_result: bool = False) -> Json:
    """Return a copy in which the attachments of tool results have no `data`, and no `optional`."""
    if isinstance(node, list):
        return [without_file_data(item, in_result) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, contents),) = node.items()
    if not isinstance(contents, dict):
        return {tag: without_file_data(contents, in_result)}
    if in_result and tag in _FILE_TAGS:
        return {tag: {k: item for k, item in contents.items() if k not in ("data", "optional")}}
    in_result = in_result or tag == "@ToolResult" or tag in _SUBCLASS_TAGS["@ToolResult"]
    return {tag: {name: without_file_data(item, in_result) for name, item in contents.items()}}


def output_of(result: Json) -> Json:
    """Return the output of a flow's `Outcome`. Any other result is its own output."""
    match result:
        case {"@Outcome": {"output": output}}:
            return output
    return result


def stored_state(state: Any) -> str:
    """Return the name of a stored state."""
    if not isinstance(state, dict):
        return str(state)
    ((tag, contents),) = state.items()
    return contents if isinstance(contents, str) else f"{tag}({compact_json(contents)[1:-1]})"


def untagged(node: Any) -> Any:
    """Return a stored value as ordinary JSON, without its tags."""
    if isinstance(node, list):
        return [untagged(item) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, contents),) = node.items()
    if tag in ("date", "time", "datetime") and isinstance(contents, list):
        return contents[0]
    if not isinstance(contents, dict):
        return untagged(contents)
    fields = {name: untagged(item) for name, item in contents.items()}
    return fields if tag == "dict" else strip_metadata(fields)


def format_value(node: Any) -> str:
    """Format a stored value like `repr`, but omit chains, files' data and empty library fields."""
    if isinstance(node, list):
        return f"[{', '.join(map(format_value, node))}]"
    if not isinstance(node, dict):
        return repr(node)
    ((tag, contents),) = node.items()
    if tag == CHAIN:
        return f"<{len(contents['messages'][SEQ])} messages>"
    if tag in LIST_TAGS:
        return format_value(contents)
    if not isinstance(contents, dict):
        return f"{tag.lstrip('@')}({format_value(contents)})"
    if tag == "dict":
        return (
            f"{{{', '.join(f'{key!r}: {format_value(item)}' for key, item in contents.items())}}}"
        )
    if tag in _FILE_TAGS:
        contents = contents | {"data": None}
    empty: tuple[Any, ...] = (None, "", {"tuple": []}) if tag[0] == "@" else ()
    fields = [
        f"{k}={format_value(v)}" for k, v in contents.items() if v not in empty and k[0] != "$"
    ]
    return (
        f"{tag.lstrip('@')}({', '.join([*map(format_value, contents.get('$args', ())), *fields])})"
    )
