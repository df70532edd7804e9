"""What a checkpoint records of the code that wrote it, and whose run that makes it.

Other code compares this layout with its own to tell what a deploy has changed. A run from 0.1 has
no layout. docs/store-format.md lists the keys.
"""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from clickpen.core.blueprint import Blueprint, blueprint
from clickpen.core.joining import is_wrapper, wrapper_stack
from clickpen.core.machine import AnyMachine
from clickpen.store.codec import codec_of, compact_json
from clickpen.store.records import FrameRecord, SnapshotRecord, fields_in
from clickpen.store.row_reader import RowReader

Layout: TypeAlias = dict[str, Any]

_LAYOUTS: WeakKeyDictionary[Blueprint, Layout] = WeakKeyDictionary()


def layout_of(machine: AnyMachine) -> Layout:
    if (plan := blueprint(machine)) not in _LAYOUTS:
        members, codec = plan.machines.items(), codec_of(machine)
        machines = [info.machine for _, info in members]
        parts = ((joined(path, f), part.name) for path, info in members for f, part in info.parts)
        layout = {
            "flows": {path: info.label for path, info in members},
            "wrappers": [path for path, info in members if is_wrapper(info.machine)],
            "shared": {path: name for path, name in parts if path != name},
            "tools": sorted({name for member in machines for name in _tool_names(member)}),
            "prompts": sorted({text for member in machines for text in _prompt_digests(member)}),
            "defaults": codec.optional.own(codec.dumps),
        }
        _LAYOUTS[plan] = {key: value for key, value in layout.items() if value}
    return _LAYOUTS[plan]


def joined(path: str, field: str) -> str:
    return f"{path}.{field}" if path else field


def has_same_flows(stored: Layout, ours: Layout) -> bool:
    return all(stored.get(key) == ours.get(key) for key in ("flows", "shared"))


def was_wrapper(layout: Layout, frame: FrameRecord) -> bool:
    """Return True if a stored flow is a wrapper. In 0.1, those had an `Outcome` as their data."""
    if layout:
        return frame.flow in layout.get("wrappers", ())
    fields = fields_in(frame.data) if isinstance(frame.data, dict) else None
    is_outcome = isinstance(fields, dict) and {"output", "chain", "usage"} <= fields.keys()
    return is_outcome and any(work.key == "flow" for work in frame.work)


class Traits(NamedTuple):
    """What tells two agents of one class apart. Models and limits change too often to count."""

    tools: frozenset[str]
    prompts: frozenset[str]  # digests of the system prompts

    @classmethod
    def of(cls, layout: Layout) -> "Traits":
        return cls(frozenset(layout.get("tools", ())), frozenset(layout.get("prompts", ())))

    def digest(self) -> str:
        return _digest(compact_json([sorted(self.tools), sorted(self.prompts)]))

    def rules_out(self, later: "Traits") -> bool:
        """Return True if no ordinary deploy leads from these traits to the later ones."""
        if self.tools & later.tools or self.prompts & later.prompts:
            return False
        return bool(self.tools) and (bool(later.tools) or self.prompts != later.prompts)

    def points_to(self, later: "Traits") -> bool:
        """Return True if the later traits keep all the prompts, or else all the tools."""
        if self.prompts == later.prompts:
            return not self.rules_out(later)
        return bool(self.tools) and self.tools <= later.tools


def traits_of(machine: AnyMachine) -> Traits:
    return Traits.of(layout_of(machine))


def stored_traits(reader: RowReader) -> Traits:
    """Return a run's traits. Those of a run from 0.1 are what its chain shows of them."""
    if reader.layout:
        return Traits.of(reader.layout)
    chain = SnapshotRecord(reader.expand(reader.document["runs"][""])).main_chain
    prompts = [_digest(chain.system)] if chain and chain.system else []
    return Traits(frozenset(chain.called_tools() if chain else ()), frozenset(prompts))


def differs_in_wrappers(machine: AnyMachine, name: str, reader: RowReader) -> bool:
    """Return True if a run is stored under its class's name, and differs only in wrappers."""
    labels = [type(member).__name__ for member in wrapper_stack(machine)]
    if not (layout := reader.layout):
        like_a_class = name.isidentifier() and name[0].isupper()
        return name in labels or (like_a_class and was_wrapper(layout, reader.root.frames[0]))
    core = ""
    while core in layout.get("wrappers", ()):
        core = layout.get("shared", {}).get(inner := joined(core, "flow"), inner)
    class_names = layout["flows"][""], reader.document.get("was")
    return name in class_names and layout["flows"][core] == labels[-1]


def _tool_names(machine: AnyMachine) -> Iterator[str]:
    tools = vars(machine).get("tools")
    for tool in tools if isinstance(tools, list | tuple) else ():
        if isinstance(name := getattr(tool, "name", None), str):
            yield name


def _prompt_digests(machine: AnyMachine) -> Iterator[str]:
    system = vars(machine).get("system")
    text = getattr(system, "__name__", None) if callable(system) else system
    if text and isinstance(text, str):
        yield _digest(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
