"""Building a commit: the rows, outbox items and consumed messages of a tree's latest steps.

`decode_message` goes the other way, from a stored message to the signal that a run takes.
"""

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
from clickpen.store import inbox, last_errors
from clickpen.store.codec import codec_of
from clickpen.store.commits import Commit
from clickpen.store.errors import Unreadable
from clickpen.store.inbox import InboxMessage
from clickpen.store.problems import problems_in, split_tool_error
from clickpen.store.row_reader import RowReader
from clickpen.store.row_writer import RowWriter
from clickpen.store.summary import SummaryBuilder


class CommitBuilder:
    """`commit` collects the steps that are not sent yet. Their `run_effects` must wait for it."""

    def __init__(
        self, tree: RunTree, worker: str, consumed: int, reader: RowReader | None = None
    ) -> None:
        self.tree, self.writer = tree, RowWriter(tree, reader)
        self._summary = SummaryBuilder(tree)
        self.commit = Commit(tree.id, worker, self.writer.step, consumed, consumed)
        self.run_effects: list[RunEffect] = []
        stored = self.writer.carried.get(last_errors.KEY)
        self._last_error = last_errors.LastError(*stored) if stored else None
        self._gates = {gate.id for _, gate in gates_of(tree)}

    def begin(self, input: object, now: float, run_effects: list[RunEffect]) -> None:
        """Add a run's first step. The store creates the run only if all its names are free."""
        for name, run in registry.initial_names(self.tree).items():
            self.commit.outbox.append(inbox.RequireName(run, name))
        others = [item for item in run_effects if not isinstance(item[1], effects.Register)]
        self.record((self.tree.id, Begin(input)), now, others)

    def record(self, envelope: Envelope | None, now: float, run_effects: list[RunEffect]) -> None:
        """Add the latest step. If this raises `Unstorable`, nothing has been added."""
        updates, withheld = [], []
        for run, effect in run_effects:
            if update := self._visible_update(run, effect):
                updates.append((run.id, update))
            elif type(effect) is effects.Publish:
                withheld.append((run.id, effect.update))
        envelope, problems = split_tool_error(envelope)
        problems += problems_in(envelope, run_effects)
        last_error = last_errors.after_step(self._last_error, self.tree.root, run_effects)
        if last_error != self._last_error:
            self.writer.carry(last_errors.KEY, last_error and list(last_error))
        before = len(self.commit.outbox)
        try:
            for run, effect in run_effects:
                self._add_to_outbox(run, effect)
            row = self.writer.row(envelope, now, updates, withheld=withheld, problems=problems)
        except Unstorable:
            del self.commit.outbox[before:]
            raise
        if row:
            self.commit.rows.append(row)
        self._summary.update(self.tree.changed)
        self._last_error = last_error
        self.run_effects += run_effects

    def mark_consumed(self, number: int, message: InboxMessage, error: Exception | None) -> None:
        """Record that a message was consumed, and report any refusal to its sender or the log."""
        self.commit.consumed_after = number
        if message.kind == "receipted":
            caller = Caller(number, message.target)
            outcome = self._store_reply(caller, rejection(error) if error else Done())
            # The reply goes first, since the same step may end the run and so fail every caller.
            self.run_effects.insert(0, (self.tree.root, effects.Respond(caller, outcome)))
        elif error and message.sender:
            self.commit.outbox.append(inbox.PostSignal(*inbox.bounce(message.sender, str(error))))
        elif error:
            self.run_effects.append((self.tree.root, effects.Refuse(error)))

    def _store_reply(self, caller: Caller, outcome: Done | Failed) -> Done | Failed:
        """Add a reply to the outbox, and return it in the form that its caller will read."""
        machine = self.tree.machine
        if isinstance(outcome, Failed):
            outcome = replace(
                outcome, error=blueprint(machine).storable.storable_error(outcome.error)
            )
        text = codec_of(machine).dumps(outcome)
        item = inbox.StoreReply(root_of(caller.run), caller.id, text, is_rejection(outcome))
        self.commit.outbox.append(item)
        return outcome

    def build(self, now: float) -> tuple[Commit, list[RunEffect]]:
        """Return the commit and its effects, and start the next commit."""
        commit, run_effects = self.commit, self.run_effects
        commit.time, commit.summary = now, self._summary.summary()
        if commit.summary.status in last_errors.STATUSES:
            commit.last_error = self._last_error
        step, consumed = commit.step + len(commit.rows), commit.consumed_after
        self.commit = Commit(commit.run, commit.worker, step, consumed, consumed)
        self.run_effects = []
        return commit, run_effects

    def _visible_update(self, run: Snapshot, effect: effects.Effect) -> object:
        """Return the update that followers see, if any. An update behind a gate is left out."""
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

    def _add_to_outbox(self, run: Snapshot, effect: effects.Effect) -> None:
        outbox = self.commit.outbox
        match effect:
            case Transition() | effects.StartTask():
                pass
            case effects.Respond(caller, outcome):
                effect.outcome = self._store_reply(caller, outcome)
                if caller.run != run.id and SEPARATOR in caller.run:  # a child forwarded it
                    outbox.append(inbox.PostSignal(caller.run, Withdrawn(caller)))
            case _ if op := registry.operation(run, effect):
                if isinstance(op, registry.SendByName):
                    op = replace(op, message=codec_of(self.tree.machine).dumps(Cast(op.message)))
                outbox.append(op)
        if isinstance(effect, effects.End) and run.id == self.tree.id:
            outbox.append(inbox.BounceUnread(run.id))


def gates_of(tree: RunTree) -> list[tuple[str, effects.Gate]]:
    """Return every gate that holds or mutes updates, with the id of its run."""
    return [
        (run.id, effects.Gate(f"{run.id}{SEPARATOR}{id}", kind))
        for run in tree.runs.values()
        for frame in run.frames
        for id, (_, kind) in frame.gates.items()
    ]


def decode_message(
    tree: RunTree, number: int, message: InboxMessage
) -> tuple[Envelope | None, Exception | None]:
    """Return a message's envelope, if it has one, and any reason to refuse the message.

    Raises `Unreadable` for a message that newer code has validated, and that must wait for it.
    """
    if message.body is None:  # the message has bounced back to its sender
        return None, None
    machine, target = tree.machine, message.target
    try:
        signal = codec_of(machine).loads(message.body)
        if message.kind == "call":
            return (target, Call(signal.message, Caller(number, target))), None
        if message.sender is not None and (run := tree.runs.get(target)):
            blueprint(machine).check_message(signal.message, run.frames[0].place.flow)
    except (Unreadable, TypeError) as error:
        if message.sender is None:
            why = f"a message to the run {tree.id!r} cannot be read here: {error}"
            raise Unreadable(why) from None
        return None, error
    envelope = target, signal
    return (None if log_unwanted_bounce(tree, envelope) else envelope), None
