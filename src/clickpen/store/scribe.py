"""A family's turns, as rows.

A row holds the change that its turn made. When the rows since the last whole one have grown to
several times the family's size, the next is whole, so loading costs no more than that.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Unstorable
from clickpen.core.events import Failed
from clickpen.core.family import Family, Letter
from clickpen.core.machine import AnyMachine
from clickpen.core.signals import Finished, Signal
from clickpen.core.updates import Transition
from clickpen.store.codec import codec_of, compact, writing
from clickpen.store.reel import Reel, Row
from clickpen.store.revival import versions_of
from clickpen.store.tape import Tape

MAX_ROW = 250_000_000  # characters; both databases stop at four times this
SLACK = 4  # times the family's size
SMALL = 64_000  # characters that are always cheap to read


class Scribe:
    """Follows one family, from its start or from the rows that it was read from."""

    def __init__(self, family: Family, reel: Reel | None = None) -> None:
        self._family, self._codec = family, codec_of(family.machine)
        self.versions = versions_of(family.machine)
        self.step = reel.step if reel else 0
        self._size = reel.size if reel else 0
        self._review_at = max(SMALL, _power_of_two_above(self._size))
        self.trace = reel.trace if reel else ""  # which every whole row repeats
        self._note = ""  # for the history, on a row that has no signal
        self._follows = False  # whether the shadows are what the rows say
        if reel:
            tape = Tape(self._codec, reel.values, max(reel.defined, default=0))
            with writing():
                shadows, tree = self._survey(tape)
            self._tape, (self._runs, self._mail) = tape, shadows
            self._follows = tree == reel.tree and not tape.defined  # else the classes have changed

    def row(
        self,
        letter: Letter | None,
        now: float,
        updates: Sequence[tuple[str, object]] = (),
        runs: Iterable[str] | None = None,
        note: str = "",
    ) -> Row | None:
        """The latest turn, or None if it did nothing. After `Unstorable`, a scribe is of no use."""
        whole, self._note = not self._follows, note
        with writing():
            if whole:
                self._tape, body = self._whole(letter, updates)
            else:
                patch = self._patch(self._family.changed if runs is None else runs)
                if not (patch or updates or self._tape.defined):
                    return None
                body = self._body(self._tape, {"patch": patch} if patch else {}, letter, updates)
                if self._size + len(body) > self._review_at:
                    kept = self._runs, self._mail
                    tape, other = self._whole(letter, updates)
                    if whole := len(other) * SLACK < self._size and len(other) <= MAX_ROW:
                        self._tape, body = tape, other
                    else:
                        self._runs, self._mail = kept
                        self._review_at = max(self._review_at * 2, _review_for(other))
        if len(body) > MAX_ROW:
            raise Unstorable(f"a step has {len(body):,} characters, and the limit is {MAX_ROW:,}")
        if whole:
            self._size, self._review_at = 0, _review_for(body)
        self.step, self._size, self._follows = self.step + 1, self._size + len(body), True
        return Row(self.step, now, int(whole), body)

    def start_over(self) -> None:
        """Make the next row a whole one."""
        self._follows = False

    def _whole(
        self, letter: Letter | None, updates: Sequence[tuple[str, object]]
    ) -> tuple[Tape, str]:
        tape = Tape(self._codec)
        (self._runs, self._mail), tree = self._survey(tape)
        body = {"all": tree, "trace": self.trace} if self.trace else {"all": tree}
        return tape, self._body(tape, body, letter, updates)

    def _survey(self, tape: Tape) -> tuple[tuple[dict[str, Any], Any], dict[str, Any]]:
        runs = {self._suffix(id): tape.shade(run, "") for id, run in self._family.runs.items()}
        mail = tape.shade(self._letters(), "a message")
        trees = {suffix: tape.tree(shadow) for suffix, shadow in runs.items()}
        return (runs, mail), {"runs": trees, "mail": tape.tree(mail), "versions": self.versions}

    def _patch(self, changed: Iterable[str]) -> dict[str, Any]:
        runs, patch = {}, {}
        for id in changed:
            suffix, change = self._suffix(id), None
            if run := self._family.runs.get(id):
                self._runs[suffix], change = self._tape.diff(self._runs.get(suffix), run, "")
            elif self._runs.pop(suffix, None):
                change = []
            if change is not None:
                runs[suffix] = change
        if runs:
            patch["runs"] = runs
        if self._family.mail or self._mail.parts:
            self._mail, change = self._tape.diff(self._mail, self._letters(), "a message")
            if change is not None:
                patch["mail"] = change
        return patch

    def _body(
        self,
        tape: Tape,
        body: dict[str, Any],
        letter: Letter | None,
        updates: Sequence[tuple[str, object]],
    ) -> str:
        if letter:
            signal = tape.write(storable(self._family.machine, letter[1]), "the message")
            body["event"] = [self._suffix(letter[0]), signal]
        if self._note:
            body["note"] = self._note
        body["updates"] = [[self._suffix(id), *_update(tape, each)] for id, each in updates]
        if tape.defined:
            body["define"], tape.defined = tape.defined, {}
        return compact(body)

    def _letters(self) -> list[Any]:
        return [[self._suffix(id), signal] for id, signal in self._family.mail]

    def _suffix(self, id: str) -> str:
        return id.removeprefix(self._family.id)


def storable(machine: AnyMachine, signal: Signal) -> Signal:
    """A task's result as the engine would take it, should it hold what cannot be stored."""
    if not isinstance(signal, Finished):
        return signal
    declared = blueprint(machine).declared
    if isinstance(signal.outcome, Failed):
        error = declared.plain(signal.outcome.error)
        return replace(signal, outcome=replace(signal.outcome, error=error))
    try:
        with writing():
            declared.require(signal.outcome.value, "a task's result")
    except Unstorable as error:
        return replace(signal, outcome=Failed(error))
    return signal


def _update(tape: Tape, update: object) -> list[Any]:
    if not isinstance(update, Transition):
        return [tape.write(update, "the emitted value")]
    states = tape.write(update.source, "the state"), tape.write(update.target, "the state")
    return [*states, update.machine, update.path, None if update._event is None else update.event]


def _review_for(whole: str) -> int:
    """The size of rows below which a family of this size is not worth writing whole."""
    return max(SMALL, _power_of_two_above(len(whole) * SLACK))


def _power_of_two_above(size: int) -> int:
    """The same for every process that loads the run, so that reviews stay rare."""
    return 1 << size.bit_length()
