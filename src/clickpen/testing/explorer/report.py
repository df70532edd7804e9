"""What a search found, in words for someone who has never used a model checker."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from clickpen.core import effects
from clickpen.core.approvals import Approval
from clickpen.core.errors import Crashed, format_error
from clickpen.core.events import Done, Failed, state_name
from clickpen.core.run_tree import RunEffect
from clickpen.core.updates import Transition
from clickpen.testing.driver import Situation
from clickpen.testing.explorer.outcomes import printable, show
from clickpen.testing.explorer.scenario import Kind, Scenario
from clickpen.testing.simulation import ROOT, Simulation

MAX_CONSEQUENCES = 8  # that are shown of one step


@dataclass(frozen=True)
class Happening:
    """One line of a trace: when, what happened, and what the machine did about it."""

    time: float
    event: str
    consequences: tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    """A fault, and the trace that leads to it. `steps` is that trace, for `explore` to replay."""

    kind: Kind
    message: str
    trace: tuple[Happening, ...]
    steps: tuple[str, ...]
    shortest: bool  # False if a random walk found it

    def __str__(self) -> str:
        lines, last = [f"{self.kind}: {self.message}"], 0.0
        for number, each in enumerate(self.trace):
            later = f"{duration(each.time - last)} later, " if each.time > last else ""
            lines += [
                f"{number:4}. {later}{each.event}",
                *(f"        {c}" for c in each.consequences),
            ]
            last = each.time
        if not self.shortest:
            lines.append("A random walk found this, so there may be a shorter trace.")
        return "\n".join(map(printable, lines))

    def as_test(self, arguments: str = "...") -> str:
        """A test that fails for as long as the fault is there."""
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

    def verify(self, *, complete: bool = False) -> None:
        """Raise `AssertionError` if anything was found; with `complete`, also if it was cut."""
        __tracebackhide__ = True
        if self.findings or (complete and self.cut):
            raise AssertionError(f"\n{self}")

    def text(self, arguments: str = "...") -> str:
        """The whole report. `arguments` are those of `explore` in the tests that it offers."""
        parts = [f"{each}\n\nAs a test:\n\n{each.as_test(arguments)}" for each in self.findings]
        if self.untaken:
            edges = "".join(f"\n  {printable(edge)}" for edge in self.untaken)
            parts.append(f"Declared edges that were never taken:{edges}")
        return "\n\n".join([*parts, self.summary])

    def __str__(self) -> str:
        return self.text()


def bounds(scenario: Scenario) -> str:
    limits = {
        "message": scenario.max_messages if scenario.casts or scenario.calls else 0,
        "failure": scenario.max_failures,
        "restart": scenario.max_restarts,
    }
    *first, last = (counted(number, noun) for noun, number in limits.items())
    return f"{', '.join(first)} and {last}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size, 2):g} {unit}"
    return f"{round(seconds, 3):g} s"


def consequences(
    before: Simulation, after: Simulation, run_effects: list[RunEffect]
) -> tuple[str, ...]:
    lines = list(_told(before, after, run_effects))
    earlier, now = (len(Situation(world).postponed) for world in (before, after))
    lines += ["it is postponed"] * (now > earlier)
    if len(lines) > MAX_CONSEQUENCES:
        lines[3 : 4 - MAX_CONSEQUENCES] = ["..."]
    return tuple(lines)


def _told(before: Simulation, after: Simulation, run_effects: list[RunEffect]) -> Iterator[str]:
    names = {(each.run, each.id): each.name for w in (before, after) for each in w.tasks()}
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
