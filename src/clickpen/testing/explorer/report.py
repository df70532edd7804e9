"""The explorer's findings, worded for someone who has never used a model checker."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from clickpen.core import effects
from clickpen.core.approvals import Approval
from clickpen.core.errors import Crashed, format_error
from clickpen.core.events import Done, Failed, state_name
from clickpen.core.questions import Question
from clickpen.core.record import Verdict
from clickpen.core.run_tree import RunEffect
from clickpen.core.updates import Emitted, Transition
from clickpen.testing.explorer.scenario import Kind
from clickpen.testing.explorer.wording import printable, show
from clickpen.testing.simulation import ROOT, Simulation

MAX_CONSEQUENCES = 8  # A trace shows at most this many lines under one step.


@dataclass(frozen=True)
class TraceEntry:
    """One line of a trace: when, what happened, and what the machine did about it."""

    time: float
    event: str
    consequences: tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    """A fault, and the trace that leads to it. `steps` is that trace, for `explore` to replay."""

    kind: Kind
    message: str
    trace: tuple[TraceEntry, ...]
    steps: tuple[str, ...]
    shortest: bool  # False if a random walk found it

    def __str__(self) -> str:
        lines, last = [f"{self.kind}: {self.message}"], 0.0
        for number, entry in enumerate(self.trace):
            later = f"{_duration(entry.time - last)} later, " if entry.time > last else ""
            lines.append(f"{number:4}. {later}{entry.event}")
            lines += [f"        {line}" for line in entry.consequences]
            last = entry.time
        if not self.shortest:
            lines.append("A random walk found this, so there may be a shorter trace.")
        return "\n".join(map(printable, lines))

    def as_test(self, arguments: str = "...") -> str:
        """Return the source of a test that fails until the fault is fixed."""
        steps = "".join(f"        {step!r},\n" for step in self.steps)
        call = f"explore({arguments}, replay=steps).verify()"
        return f"def test_{self.kind}():\n    steps = [\n{steps}    ]\n    {call}"


@dataclass(frozen=True)
class Report:
    """`cut` names the bound that ended the search early, and is None if it was complete."""

    findings: tuple[Finding, ...]
    cut: str | None
    states: int
    steps: int
    untaken: tuple[str, ...]  # declared edges
    summary: str
    uncalled: tuple[str, ...] = ()  # the tools that no run was found to call
    assumptions: tuple[str, ...] = ()

    def verify(self, *, complete: bool = False) -> None:
        """Raise `AssertionError` on any finding, and with `complete` on a cut search too."""
        __tracebackhide__ = True
        if self.findings or (complete and self.cut):
            raise AssertionError(f"\n{self}")

    def text(self, arguments: str = "...") -> str:
        """Return the whole report. Its suggested tests pass `arguments` to `explore`."""
        parts, seen = [], Counter[str]()
        for finding in self.findings:
            seen[finding.kind] += 1
            test = finding.as_test(arguments)
            if seen[finding.kind] > 1:  # A second test of one name would replace the first.
                test = test.replace("():", f"_{seen[finding.kind]}():", 1)
            parts.append(f"{finding}\n\nAs a test:\n\n{test}")
        if self.untaken:
            edges = "".join(f"\n  {printable(edge)}" for edge in self.untaken)
            parts.append(f"Declared edges that were never taken:{edges}")
        if self.uncalled:
            parts.append(f"Tools that no run was found to call: {', '.join(self.uncalled)}")
        return "\n\n".join([*parts, self.summary])

    def __str__(self) -> str:
        return self.text()


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size, 2):g} {unit}"
    return f"{round(seconds, 3):g} s"


def consequences(old: Simulation, new: Simulation, run_effects: list[RunEffect]) -> tuple[str, ...]:
    names = {(task.run, task.id): task.name for task in (*old.tasks(), *new.tasks())}
    lines = list(_describe(run_effects, names))
    if len(new.postponed()) > len(old.postponed()):
        lines.append("it is postponed")
    if len(lines) > MAX_CONSEQUENCES:
        lines[3 : 4 - MAX_CONSEQUENCES] = ["..."]
    return tuple(lines)


def _describe(run_effects: list[RunEffect], names: dict[tuple[str, int], str]) -> Iterator[str]:
    for run, effect in run_effects:
        match effect:
            case Transition(source, target, machine) if effect._event is None:
                yield f"{machine} starts in {state_name(target)}"
            case Transition(source, target, machine) if source != target:
                yield f"{machine} goes from {state_name(source)} to {state_name(target)}"
            case effects.StartTask(id, key=key):
                yield f"starts {names.get((run.id, id), key)}"
            case effects.CancelTask(id) if (run.id, id) in names:
                yield f"cancels {names[run.id, id]}"
            case effects.Publish(Approval(name=name)):
                yield f"asks a person about {name}"
            case effects.Publish(Question(name=name)):
                yield f"asks a person a question, with {name}"
            case effects.Publish(Emitted(Verdict() as verdict)):
                yield str(verdict)
            case effects.Respond(outcome=Done(value)):
                yield f"replies {show(value)}"
            case effects.Respond(outcome=Failed(error)):
                yield f"refuses the call: {_brief(error)}"
            case effects.End(Done(value)) if run.id == ROOT:
                yield f"the run ends with {show(getattr(value, 'output', value))}"
            case effects.End(Failed(Crashed())) if run.id == ROOT:
                yield "the run crashes"
            case effects.End(Failed(error)) if run.id == ROOT:
                yield f"the run fails: {_brief(error)}"


def _brief(error: Exception) -> str:
    return format_error(error).partition("\n")[0][:120]
