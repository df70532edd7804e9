"""A family's turns, gathered into a commit: their rows, and what they ask of the store."""

from __future__ import annotations

from dataclasses import replace

from clickpen.core import effects, registry
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Unstorable
from clickpen.core.events import Call, Caller, Cast, Done, Failed
from clickpen.core.routing import is_rejection, rejection
from clickpen.core.run_tree import Envelope, RunEffect, RunTree
from clickpen.core.signals import Begin, Withdrawn
from clickpen.core.snapshot import SEPARATOR, Snapshot, root_of
from clickpen.core.updates import Transition
from clickpen.runtime.logs import log_unwanted_bounce
from clickpen.store import inbox
from clickpen.store.codec import codec_of
from clickpen.store.commits import Commit
from clickpen.store.errors import Unreadable
from clickpen.store.inbox import InboxMessage
from clickpen.store.row_reader import RowReader
from clickpen.store.row_writer import RowWriter
from clickpen.store.summary import SummaryBuilder


class CommitBuilder:
    """`commit` has what is not yet on its way to the store, and `deeds` what must wait for that."""

    def __init__(
        self, tree: RunTree, worker: str, taken: int, reader: RowReader | None = None
    ) -> None:
        self.tree, self.writer, self._tally = (
            tree,
            RowWriter(tree, reader),
            SummaryBuilder(tree),
        )
        self.commit = Commit(tree.id, worker, self.writer.step, taken, taken)
        self.run_effects: list[RunEffect] = []
        self._gates = {gate.id for _, gate in gates_of(tree)}

    def begin(self, input: object, now: float, run_effects: list[RunEffect]) -> None:
        """Add a run's first turn. Unless it can have all its names, it is not to be made."""
        for name, run in registry.initial_names(self.tree).items():
            self.commit.outbox.append(inbox.RequireName(run, name))
        others = [deed for deed in run_effects if not isinstance(deed[1], effects.Register)]
        self.record((self.tree.id, Begin(input)), now, others)

    def record(self, envelope: Envelope | None, now: float, run_effects: list[RunEffect]) -> None:
        """Add the latest turn. If that is `Unstorable`, nothing of it is added."""
        shown = [
            (run.id, update)
            for run, each in run_effects
            if (update := self._visible_update(run, each))
        ]
        before = len(self.commit.outbox)
        try:
            for run, effect in run_effects:
                self._plan(run, effect)
            row = self.writer.row(envelope, now, shown)
        except Unstorable:
            del self.commit.outbox[before:]
            raise
        if row:
            self.commit.rows.append(row)
        self._tally.update(self.tree.changed)
        self.run_effects += run_effects

    def mark_consumed(
        self, number: int, message: inbox.InboxMessage, error: Exception | None
    ) -> None:
        """Note that a message has had its turn, and tell whoever should know of a refusal."""
        self.commit.consumed_after = number
        if message.kind == "receipted":
            caller = Caller(number, message.target)
            outcome = self.reply(caller, rejection(error) if error else Done())
            # First, since this turn may have ended the run, and that fails whoever still waits.
            self.run_effects.insert(0, (self.tree.root, effects.Respond(caller, outcome)))
        elif error and message.sender:
            self.commit.outbox.append(inbox.PostSignal(*inbox.bounce(message.sender, str(error))))
        elif error:
            self.run_effects.append((self.tree.root, effects.Refuse(error)))

    def reply(self, caller: Caller, outcome: Done | Failed) -> Done | Failed:
        """Store a reply, and give it as its caller will have it."""
        machine = self.tree.machine
        if isinstance(outcome, Failed):
            outcome = replace(outcome, error=blueprint(machine).storable.plain(outcome.error))
        text = codec_of(machine).dumps(outcome)
        item = inbox.StoreReply(root_of(caller.run), caller.id, text, is_rejection(outcome))
        self.commit.outbox.append(item)
        return outcome

    def build(self, now: float) -> tuple[Commit, list[RunEffect]]:
        """Give what has been gathered, and begin the next commit."""
        commit, run_effects = self.commit, self.run_effects
        commit.time, commit.summary = now, self._tally.summary()
        step = commit.step + len(commit.rows)
        self.commit = Commit(
            commit.run, commit.worker, step, commit.consumed_after, commit.consumed_after
        )
        self.run_effects = []
        return commit, run_effects

    def _visible_update(self, run: Snapshot, effect: effects.Effect) -> object:
        """What a follower is shown of this: nothing that a guard has yet to pass."""
        match effect:
            case Transition():
                return effect
            case effects.Publish(update, via) if self._gates.isdisjoint(via):
                return update
            case effects.Gate(id, "hold" | "mute"):
                self._gates.add(id)
            case effects.Gate(id):
                self._gates.discard(id)
            case effects.End(outcome) if run.name and run.enclosing:
                return outcome
        return None

    def _plan(self, run: Snapshot, effect: effects.Effect) -> None:
        outbox = self.commit.outbox
        match effect:
            case Transition() | effects.StartTask():
                pass
            case effects.Respond(caller, outcome):
                effect.outcome = self.reply(caller, outcome)
                if caller.run != run.id and SEPARATOR in caller.run:  # a child passed it on
                    outbox.append(inbox.PostSignal(caller.run, Withdrawn(caller)))
            case _ if op := registry.operation(run, effect):
                if isinstance(op, registry.SendByName):
                    op = replace(op, message=codec_of(self.tree.machine).dumps(Cast(op.message)))
                outbox.append(op)
        if isinstance(effect, effects.End) and run.id == self.tree.id:
            outbox.append(inbox.BounceUnread(run.id))


def gates_of(tree: RunTree) -> list[tuple[str, effects.Gate]]:
    """What is being held or muted, with the run whose flow does that."""
    return [
        (run.id, effects.Gate(f"{run.id}{SEPARATOR}{id}", kind))
        for run in tree.runs.values()
        for frame in run.frames
        for id, (_, kind) in frame.gates.items()
    ]


# MERGED: From a message that has waited as text, to the signal that its run takes.


def decode_message(
    tree: RunTree, number: int, message: InboxMessage
) -> tuple[Envelope | None, Exception | None]:
    """Its letter if it has one, and else any reason to refuse it.

    Raises `Unreadable` for a message that newer code has checked, and so must be left to take.
    """
    try:
        return _letter(tree, number, message), None
    except (Unreadable, TypeError) as error:
        if message.sender is None:
            why = f"a message to the run {tree.id!r} cannot be read here: {error}"
            raise Unreadable(why) from None
        return None, error


def _letter(tree: RunTree, number: int, message: InboxMessage) -> Envelope | None:
    if message.body is None:  # it has gone back to its sender
        return None
    machine, target = tree.machine, message.target
    signal = codec_of(machine).loads(message.body)
    if message.kind == "call":
        return target, Call(signal.message, Caller(number, target))
    if message.sender is not None and (run := tree.runs.get(target)):
        blueprint(machine).check_message(signal.message, run.frames[0].place.flow)
    return None if log_unwanted_bounce(tree, (target, signal)) else (target, signal)
