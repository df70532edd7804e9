"""A stored run after one step, as a tree of its flows. All values are the codec's JSON."""

from __future__ import annotations

from dataclasses import dataclass, field

from clickpen.store.records import FrameRecord, Json, SnapshotRecord
from clickpen.store.row_reader import RowReader


@dataclass(slots=True)
class Flow:
    """A frame and its run. `inside` has the flow's delegates and children."""

    snapshot: SnapshotRecord
    frame: FrameRecord
    key: str  # a child's name or key; empty for the root and for a delegate
    inside: list[Flow] = field(default_factory=list)

    @property
    def name(self) -> str:
        """Its machine's place in the blueprint."""
        return self.frame.flow

    @property
    def module(self) -> str:
        """The same, of the module whose state it is in."""
        return self.frame.modules[-1] if self.frame.modules else self.name

    @property
    def down(self) -> Json:
        """How a supervised child has ended, until it is restarted."""
        return self.snapshot.down if self.key else None


Scene = dict[tuple[str, ...], Flow]  # by the ids of the flows down to each; parents come first


def scene(reader: RowReader) -> Scene:
    flows: Scene = {}
    for run, tree in reader.document.get("runs", {}).items():
        snapshot = SnapshotRecord(reader.expand(tree))
        for depth, frame in enumerate(snapshot.frames):
            key = (snapshot.name or frame.path[-1]) if run and not depth else ""
            flows[tuple(frame.via)] = Flow(snapshot, frame, key)
    flows = dict(sorted(flows.items(), key=lambda pair: len(pair[0])))
    for via, flow in flows.items():
        if via and via[:-1] in flows:
            flows[via[:-1]].inside.append(flow)
    return flows


def cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"
