"""Changes a loaded run tree to have the wrappers of today's machine.

All work keeps its id, so approvals, results and idempotency keys are as they were. A new wrapper's
delegate and timers take new ids from the run's counter. What waited for a wrapper that is gone is
queued in the tree's `pending`.
"""

from dataclasses import dataclass, replace
from typing import Any

from clickpen.core import orders
from clickpen.core.blueprint import MachineInfo, blueprint
from clickpen.core.errors import format_error
from clickpen.core.events import Call, Caller, Done
from clickpen.core.joining import RunningFlow
from clickpen.core.machine import CURRENT_SCOPE, StepScope
from clickpen.core.moves import SAME
from clickpen.core.run_tree import Envelope, RunTree
from clickpen.core.sequence import Seq
from clickpen.core.signals import Finished
from clickpen.core.snapshot import (
    SEPARATOR,
    FlowPath,
    Frame,
    PendingWork,
    Routed,
    Snapshot,
    Task,
    Timer,
    parent_of,
)
from clickpen.core.step_state import work_id_of
from clickpen.store.errors import Unreadable
from clickpen.store.records import STEERING
from clickpen.store.tags import short_tag


@dataclass(frozen=True)
class Removed:
    """A wrapper that is gone. Its frame has no state or data, and its tasks have no arguments."""

    label: str
    frame: Frame


Flows = list[Frame | MachineInfo | Removed]  # a `MachineInfo` is a wrapper that is new


class Rewrapper:
    def __init__(self, tree: RunTree, flows: dict[str, Flows], now: float) -> None:
        """`flows` has the flows of each run, outermost first. A parent precedes its children."""
        self._tree, self._flows, self._now = tree, flows, now
        self._members = blueprint(tree.machine).machines
        self._waiting: dict[tuple[str, int], list[Any]] = {}  # by each run and work above them
        for items in flows.values():
            for work in (w for f in items if isinstance(f, Frame) for w in f.work.values()):
                if isinstance(work, PendingWork) and work.approval:
                    name = work.approval.id
                    while id := parent_of(name):
                        self._waiting.setdefault((id, work_id_of(name)), []).append(work.approval)
                        name = id
        self._owners: dict[str, tuple[Frame, tuple[str, ...]]] = {}  # each child's, and enclosing
        self._resent: list[Envelope] = []

    def apply(self) -> None:
        for id, flows in self._flows.items():
            run = self._tree.runs[id]
            run.frames = self._frames(run, flows)
            self._place(run)
            for depth, item in enumerate(flows):
                if isinstance(item, Removed):
                    self._release(run, item, sum(type(f) is not Removed for f in flows[:depth]))
        self._tree.pending.extendleft(reversed(self._resent))

    def _frames(self, run: Snapshot, flows: Flows) -> tuple[Frame, ...]:
        """Return the run's frames, with each new wrapper joined to those inside it."""
        present = [item for item in flows if not isinstance(item, Removed)]
        frames: list[Frame] = []
        for depth, item in reversed(list(enumerate(present))):
            if isinstance(item, MachineInfo):
                outer = next((f.data for f in present[:depth][::-1] if isinstance(f, Frame)), None)
                item = self._join(run, item, frames, outer)
            frames.insert(0, item)
        floors, depth = [0], 0  # the new depth that follows each stored flow
        for flow in flows:
            depth += not isinstance(flow, Removed)
            if not isinstance(flow, MachineInfo):
                floors.append(depth)
        new = [depth for depth, item in enumerate(present) if isinstance(item, MachineInfo)]
        for depth, frame in enumerate(frames):
            if frame.postponed and (new or len(flows) > len(present)):
                self._reroute(run, frame, floors, [frames[d] for d in new if d < depth])
        return tuple(frames)

    def _reroute(self, run: Snapshot, frame: Frame, floors: list[int], new: list[Frame]) -> None:
        """Correct each postponed message's floor, or resend it if a new wrapper intercepts it."""
        postponed = []
        for item in frame.postponed:
            if isinstance(item, Routed):
                event, intercepts = item.event, (self._info(f).intercepts for f in new)
                if not item.floor and any(check(event.message) for check in intercepts):
                    self._resent.append((run.id, event))
                    if isinstance(event, Call):
                        frame.owed.pop(event.caller, None)
                    continue
                item = Routed(event, floors[item.floor])
            postponed.append(item)
        frame.postponed = Seq(postponed)

    def _join(self, run: Snapshot, info: MachineInfo, inner: list[Frame], outer: Any) -> Frame:
        waiting = (r for f in inner for id in f.work for r in self._waiting.get((run.id, id), ()))
        token = CURRENT_SCOPE.set(StepScope(run.id, run.context, self._now, None))
        try:
            partial = None
            for frame in reversed(inner):
                partial = self._info(frame).machine.settle(frame.state, frame.data, partial)
            running = RunningFlow(partial, tuple(waiting), outer)
            return self._frame_of(run, info, info.machine.join_running(running))  # type: ignore[attr-defined]
        except Exception as error:
            why = f"{info.label}.join_running failed: {format_error(error)}"
            raise Unreadable(f"it has a new {info.label}, and {why}") from error
        finally:
            CURRENT_SCOPE.reset(token)

    def _frame_of(self, run: Snapshot, info: MachineInfo, move: Any) -> Frame:
        target = getattr(move.target, "__func__", move.target)
        state = target.name if target in info.graph.functions.values() else target
        data = None if move.data is SAME else move.data
        frame = Frame(FlowPath(info.name), (info.name,), state, data, Seq(), {}, {}, {}, {})
        inner, others = dict(info.parts)["flow"], False
        for action in move.actions:
            run.counter = id = run.counter + 1
            match action:
                case orders.RunFlow("delegate", flow, _, key, scope) if flow is inner.machine:
                    key = "flow" if key is None else key
                    frame.work[id] = PendingWork(key, scope, "delegate", inner.name)
                    if action.progress != "live":
                        frame.gates[id] = key, action.progress
                case orders.SetTimer(float() | int() as after, event):
                    slot = event.kind if event.name is None else f"named {event.name}"
                    frame.timers[slot] = Timer(id, self._now + after, event)
                case orders.SetTimer(None) | orders.Emit():
                    pass
                case _:
                    others = True
        fits = move.kind == "goto" and info.graph.has(state) and info.fits_data(data)
        if others or not fits or len(frame.work) != 1:
            raise TypeError(
                "it must return goto(state, delegate(self.flow, None), data=...), with no other "
                "action but timeouts. Define it if init starts other work"
            )
        return frame

    def _place(self, run: Snapshot) -> None:
        """Give each frame its position, and each delegate's or child's entry its flow's name."""
        owner, run.enclosing = self._owners.get(run.id, (None, ()))
        name, enclosing = run.id, run.enclosing
        for frame in run.frames:
            path: tuple[str, ...] = ()
            via: tuple[str, ...] = ()
            if owner:
                entry = owner.work[work_id_of(name)]
                assert isinstance(entry, PendingWork)
                owner.work[work_id_of(name)] = replace(entry, flow=frame.place.flow)
                path, via = (*owner.place.path, entry.key), (*owner.place.via, name)
            frame.place, owner = FlowPath(frame.place.flow, path, via), frame
            enclosing += (frame.place.flow,)
            for id, work in frame.work.items():
                if isinstance(work, Task):
                    continue
                if work.kind == "delegate":
                    name = f"{run.id}{SEPARATOR}{id}"
                elif work.kind == "child":
                    self._owners[f"{run.id}{SEPARATOR}{id}"] = frame, enclosing
                elif work.approval:
                    frame.work[id] = replace(work, approval=replace(work.approval, path=path))

    def _release(self, run: Snapshot, removed: Removed, depth: int) -> None:
        """Pass on the messages and consultations that waited for a wrapper that is gone."""
        frame, outer = removed.frame, [*run.enclosing, *(f.place.flow for f in run.frames[:depth])]
        events = [item.event for item in frame.postponed if isinstance(item, Routed)]
        postponed = {event.caller for event in events if isinstance(event, Call)}
        owed: dict[Caller, Any] = {c: p for c, p in frame.owed.items() if c not in postponed}
        owed |= {e.caller: e.message for e in events if isinstance(e, Call) and e.caller.consults}
        kinds = {work.kind for work in frame.work.values() if isinstance(work, PendingWork)}
        held: list[str] = [*(kinds - {"delegate", "consult", "monitor"})]
        held += ["caller" for caller in owed if not caller.consults]
        # A wrapper that holds this poll may have taken the user's messages, to check them.
        held += ["message" for poll in owed.values() if short_tag(type(poll)) == STEERING]
        if held:
            raise Unreadable(
                f"its {removed.label} is gone, but has a waiting {held[0]}: keep it until then"
            )
        for caller, request in owed.items():
            answer = None
            if hasattr(request, "after"):
                request, answer = request.after(None)
            if request is not None and any(self._members[n].answers(request) for n in outer):
                self._resent.append((run.id, Call(request, caller)))
            else:
                self._resent.append((caller.run, Finished(caller.id, Done(answer))))
        messages = (e for e in events if not (isinstance(e, Call) and e.caller.consults))
        self._resent += [(run.id, event) for event in messages]

    def _info(self, frame: Frame) -> MachineInfo:
        return self._members[frame.place.flow]
