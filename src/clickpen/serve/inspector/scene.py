"""A stored run after one step, as a tree of its flows. All values are the codec's JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from clickpen.store.reel import Reel


@dataclass(slots=True)
class Flow:
    """A frame. `run` is what its run's id adds to the root's, and `inside` has children too."""

    run: str
    snapshot: dict[str, Any]
    frame: dict[str, Any]
    inside: list[Flow] = field(default_factory=list)

    @property
    def name(self) -> str:
        """Its machine's place in the blueprint."""
        return str(self.frame["place"]["@Place"]["flow"])

    @property
    def module(self) -> str:
        """The same, of the module whose state it is in."""
        return str([self.name, *self.frame["modules"]["tuple"]][-1])

    @property
    def key(self) -> str:
        """What tells it from others of its kind: a child's name or key. Else it is empty."""
        if not self.run or self.frame is not self.snapshot["frames"]["tuple"][0]["@Frame"]:
            return ""
        return str(self.snapshot["name"] or self.frame["place"]["@Place"]["path"]["tuple"][-1])

    @property
    def down(self) -> Any:
        """How a supervised child has ended, until it is restarted."""
        life = self.key and self.snapshot["life"]
        return life["@Life"]["down"] if life else None


Scene = dict[tuple[str, ...], Flow]  # by the ids of the flows down to each; parents come first


def scene(reel: Reel) -> Scene:
    flows: Scene = {}
    for run, tree in reel.tree.get("runs", {}).items():
        snapshot = reel.expand(tree)["@Snapshot"]
        for each in snapshot["frames"]["tuple"]:
            via = tuple(each["@Frame"]["place"]["@Place"]["via"]["tuple"])
            flows[via] = Flow(run, snapshot, each["@Frame"])
    flows = dict(sorted(flows.items(), key=lambda pair: len(pair[0])))
    for via, flow in flows.items():
        if via and via[:-1] in flows:
            flows[via[:-1]].inside.append(flow)
    return flows


def entries(node: dict[str, Any]) -> list[Any]:
    """The keys and values of a stored dict."""
    contents = node["dict"]
    return list(contents.items() if isinstance(contents, dict) else contents)


def cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"
