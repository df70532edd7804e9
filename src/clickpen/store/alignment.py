"""Decides which flow of today's machine each stored flow is, when a deploy has changed wrappers.

A stored flow is named by its path of fields, and a wrapper lengthens the paths of all inside it. So
names are resolved from the root down. At each position, a stack of stored flows that are linked by
their field `flow` is matched, in order, with the stack that the machine has there today.
"""

from collections.abc import Iterator
from typing import TypeAlias

from clickpen.core.blueprint import Blueprint, MachineInfo
from clickpen.core.joining import is_wrapper
from clickpen.store.codec import Codec
from clickpen.store.errors import Unreadable
from clickpen.store.layout import joined, was_wrapper
from clickpen.store.records import FrameRecord
from clickpen.store.row_reader import RowReader

# A wrapper that was added has no stored frame, and one that was removed has no machine.
Pair: TypeAlias = tuple[FrameRecord | None, MachineInfo | None]


class Aligner:
    def __init__(self, plan: Blueprint, codec: Codec, reader: RowReader) -> None:
        self._plan, self._codec, self._reader = plan, codec, reader
        self._layout = reader.layout

    def label(self, frame: FrameRecord) -> str:
        return str(self._layout.get("flows", {}).get(frame.flow, f"the flow {frame.flow!r}"))

    def resolve(self, owner: Pair, name: str, key: str = "") -> MachineInfo:
        """Return what is today in the place of the flow `name`, which `owner` ran under `key`."""
        frame, info = owner
        assert frame and info
        found = dict(self._places(frame.flow, info, name))
        if len(set(found.values())) > 1 or not found:  # One machine was in several fields.
            parts = dict(info.parts)
            keyed = [f for f in found or parts if f == key or f.endswith(f"[{key}]")]
            found = {field: (found or parts)[field] for field in keyed} or found
        if len(set(found.values())) > 1:
            raise Unreadable(f"the flow {name!r} may now be any of {sorted(found)}")
        if member := next(iter(found.values()), None) or self._plan.machines.get(name):
            return member
        raise Unreadable(f"it uses the flow {name!r}, which {self._plan.root.label} no longer has")

    def _places(self, path: str, info: MachineInfo, name: str) -> Iterator[tuple[str, MachineInfo]]:
        if name == path:
            yield "", info
            return
        for field, part in info.parts:
            stored = self._layout.get("shared", {}).get(inner := joined(path, field), inner)
            if stored == name:
                yield field, part
            elif name.startswith(f"{inner}."):
                yield from ((joined(field, f), i) for f, i in self._places(inner, part, name))

    def align(self, frames: list[FrameRecord], first: MachineInfo) -> list[Pair]:
        """Pair a run's frames with today's flows, outermost first. `first` is the run's machine."""
        length = 1
        while length < len(frames) and self._is_inner(frames[length - 1], frames[length]):
            length += 1
        stack = [first]
        while inner := dict(stack[-1].parts).get("flow"):
            stack.append(inner)
        pairs = self._best(frames[:length], stack)
        if rest := frames[length:]:
            pairs += self.align(rest, self.resolve(pairs[-1], rest[0].flow, rest[0].path[-1]))
        return pairs

    def _is_inner(self, outer: FrameRecord, inner: FrameRecord) -> bool:
        path = joined(outer.flow, "flow")
        return bool(self._layout.get("shared", {}).get(path, path) == inner.flow) or (
            not self._layout and inner.path[-1] == "flow"
        )

    def _best(self, frames: list[FrameRecord], stack: list[MachineInfo]) -> list[Pair]:
        """Return the alignment that keeps the most flows, and refuse to choose between equals."""

        def score(pairs: list[Pair]) -> tuple[int, int]:
            kept = [(frame, info) for frame, info in pairs if frame and info]
            return sum(self.is_same(*pair) for pair in kept), len(kept)

        found = sorted(self._alignments(frames, stack), key=score, reverse=True)
        stored = " around ".join(map(self.label, frames))
        ours = " around ".join(info.label for info in stack)
        if len(found) > 1 and score(found[0]) == score(found[1]):
            raise Unreadable(
                f"it is stored as {stored}, which fits {ours} in more than one way: "
                "remove a wrapper in one deploy, and add it in a later one"
            )
        if found:
            return found[0]
        if was_wrapper(self._layout, frames[-1]):
            raise Unreadable(
                f"its {self.label(frames[-1])} is gone, but is in {frames[-1].state!r}, where it "
                "works without its inner flow: keep it until the run has left that state"
            )
        if len(frames) == len(stack):  # Loading says what does not fit.
            return list(zip(frames, stack, strict=True))
        raise Unreadable(
            f"it is stored as {stored}, and here is {ours}: only a machine with a field `flow` "
            "and a method join_running can be added or removed"
        )

    def _alignments(
        self, frames: list[FrameRecord], stack: list[MachineInfo]
    ) -> Iterator[list[Pair]]:
        """Yield each way to keep some frames. Between two kept ones, removals come first."""
        for removed, frame in enumerate(frames):
            for added, info in enumerate(stack):
                if self._may_be(frame, info):
                    head: list[Pair] = [(gone, None) for gone in frames[:removed]]
                    head += [*((None, new) for new in stack[:added]), (frame, info)]
                    if frame is frames[-1]:
                        yield head
                    for tail in self._alignments(frames[removed + 1 :], stack[added + 1 :]):
                        yield head + tail
                if not is_wrapper(info.machine):
                    break
            if not was_wrapper(self._layout, frame):
                break

    def is_same(self, frame: FrameRecord, info: MachineInfo) -> bool:
        return self.label(frame) == info.label if self._layout else self._fits(frame, info)

    def _may_be(self, frame: FrameRecord, info: MachineInfo) -> bool:
        """Return True unless the frame is clearly another flow's. A class may have been renamed."""
        wrapped, wraps = was_wrapper(self._layout, frame), is_wrapper(info.machine)
        if self._layout and self.is_same(frame, info):
            return True
        if self._layout and wrapped != wraps:
            return False
        migrates = self._reader.document["versions"].get(frame.flow, 1) < info.machine.data_version
        return not (wrapped or wraps) or migrates or self._fits(frame, info)

    def _fits(self, frame: FrameRecord, info: MachineInfo) -> bool:
        try:
            state, data = self._reader.read(self._codec, [frame.state, frame.data])
        except Unreadable:
            return False
        return (len(frame.modules) > 1 or info.graph.has(state)) and info.fits_data(data)
