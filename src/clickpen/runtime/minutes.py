"""A family's turns, gathered into a commit: their rows, and what they ask of the store."""

from __future__ import annotations

from dataclasses import replace

from clickpen.core import effects, registry
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Unstorable
from clickpen.core.events import Caller, Cast, Done, Failed
from clickpen.core.family import Deed, Family, Letter
from clickpen.core.routing import turned_away, was_turned_away
from clickpen.core.signals import Begin, Withdrawn
from clickpen.core.snapshot import SEPARATOR, Snapshot, root_of
from clickpen.core.updates import Transition
from clickpen.store import inbox
from clickpen.store.codec import codec_of
from clickpen.store.ledger import Commit
from clickpen.store.reel import Reel
from clickpen.store.scribe import Scribe
from clickpen.store.summary import Tally


class Minutes:
    """`commit` has what is not yet on its way to the store, and `deeds` what must wait for that."""

    def __init__(self, family: Family, worker: str, taken: int, reel: Reel | None = None) -> None:
        self.family, self.scribe, self._tally = family, Scribe(family, reel), Tally(family)
        self.commit = Commit(family.id, worker, self.scribe.step, taken, taken)
        self.deeds: list[Deed] = []
        self._gates = {gate.id for _, gate in gates_of(family)}

    def begin(self, input: object, now: float, deeds: list[Deed]) -> None:
        """Add a run's first turn. Unless it can have all its names, it is not to be made."""
        for name, run in registry.initial_names(self.family).items():
            self.commit.outbox.append(inbox.RequireName(run, name))
        others = [deed for deed in deeds if not isinstance(deed[1], effects.Register)]
        self.record((self.family.id, Begin(input)), now, others)

    def record(self, letter: Letter | None, now: float, deeds: list[Deed]) -> None:
        """Add the latest turn. If that is `Unstorable`, nothing of it is added."""
        shown = [(run.id, update) for run, each in deeds if (update := self._shown(run, each))]
        before = len(self.commit.outbox)
        try:
            for run, effect in deeds:
                self._plan(run, effect)
            row = self.scribe.row(letter, now, shown)
        except Unstorable:
            del self.commit.outbox[before:]
            raise
        if row:
            self.commit.rows.append(row)
        self._tally.count(self.family.changed)
        self.deeds += deeds

    def taken(self, number: int, message: inbox.Message, error: Exception | None) -> None:
        """Note that a message has had its turn, and tell whoever should know of a refusal."""
        self.commit.took = number
        if message.kind == "receipted":
            caller = Caller(number, message.target)
            outcome = self.reply(caller, turned_away(error) if error else Done())
            # First, since this turn may have ended the run, and that fails whoever still waits.
            self.deeds.insert(0, (self.family.root, effects.Respond(caller, outcome)))
        elif error and message.sender:
            self.commit.outbox.append(inbox.PostSignal(*inbox.bounce(message.sender, str(error))))
        elif error:
            self.deeds.append((self.family.root, effects.Refuse(error)))

    def reply(self, caller: Caller, outcome: Done | Failed) -> Done | Failed:
        """Store a reply, and give it as its caller will have it."""
        machine = self.family.machine
        if isinstance(outcome, Failed):
            outcome = replace(outcome, error=blueprint(machine).declared.plain(outcome.error))
        text = codec_of(machine).dumps(outcome)
        item = inbox.StoreReply(root_of(caller.run), caller.id, text, was_turned_away(outcome))
        self.commit.outbox.append(item)
        return outcome

    def seal(self, now: float) -> tuple[Commit, list[Deed]]:
        """Give what has been gathered, and begin the next commit."""
        commit, deeds = self.commit, self.deeds
        commit.time, commit.summary = now, self._tally.summary()
        step = commit.step + len(commit.rows)
        self.commit = Commit(commit.run, commit.worker, step, commit.took, commit.took)
        self.deeds = []
        return commit, deeds

    def _shown(self, run: Snapshot, effect: effects.Effect) -> object:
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
                    op = replace(op, message=codec_of(self.family.machine).dumps(Cast(op.message)))
                outbox.append(op)
        if isinstance(effect, effects.End) and run.id == self.family.id:
            outbox.append(inbox.BounceUnread(run.id))


def gates_of(family: Family) -> list[tuple[str, effects.Gate]]:
    """What is being held or muted, with the run whose flow does that."""
    return [
        (run.id, effects.Gate(f"{run.id}{SEPARATOR}{id}", kind))
        for run in family.runs.values()
        for frame in run.frames
        for id, (_, kind) in frame.gates.items()
    ]
