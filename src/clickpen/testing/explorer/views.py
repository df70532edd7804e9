"""What the built-in flows' data keeps of its identity, and the limits that it counts toward.

A view has all that a built-in flow reads of a value. A count toward a limit is left out of it. The
search prefers the situation that has used less, and tries each request as the one over the limit.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from itertools import takewhile
from operator import attrgetter, ne
from typing import Any

from clickpen.core.blueprint import Blueprint
from clickpen.core.run_tree import RunEffect
from clickpen.core.snapshot import Frame, Task
from clickpen.core.updates import Transition
from clickpen.flows.budget import Budget, BudgetData
from clickpen.flows.conversation import ConversationData
from clickpen.flows.doubts import InDoubtCall, as_run, doubts_in
from clickpen.flows.guardrail import Guardrail
from clickpen.flows.react import DEFAULT_TURNS, ReAct
from clickpen.flows.team import Team, TeamData, TeamMemory
from clickpen.flows.tool_loop import ToolLoop
from clickpen.flows.turn import Turn
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, ToolCall, Usage, User
from clickpen.testing.explorer.fingerprint import GetParts
from clickpen.testing.explorer.precision import Precision
from clickpen.testing.simulation import Simulation


class Views:
    """`plain` is True if only built-in flows see the data, and no machine or invariant does."""

    def __init__(
        self, plan: Blueprint, precision: Precision, *, plain: bool, max_tool_rounds: int | None
    ) -> None:
        self._exact, self._plain = frozenset(precision.exact), plain
        self._counts_rounds = max_tool_rounds is not None
        machines = [info.machine for info in plan.machines.values()]
        self._read = frozenset(precision.read_arguments)
        agents = (machine for machine in machines if isinstance(machine, ToolLoop))
        self._handoffs = {name for agent in agents for name in agent._toolset.handoffs}
        self._filters = any(isinstance(m, Team) and m.filter for m in machines)
        self._checks_input = any(isinstance(m, Guardrail) and m.input for m in machines)

    def of(self, cls: type) -> GetParts | None:
        """Return the function that lists the parts of an instance, if it leaves some out."""
        exact = self._exact
        if cls is Usage and "usage" not in exact:
            return lambda usage: ()
        if cls is Chain and "chain" not in exact:
            return lambda chain: (chain.question, _last_kind(chain), *self._chain(chain))
        if cls is ConversationData and "chain" not in exact and self._plain:
            return self._conversation
        if cls is BudgetData:
            return self._budget
        if cls is TeamData and "limits" not in exact:
            return self._team
        if cls is Task and not exact & {"chain", "doubts"}:
            return self._task
        if issubclass(cls, Turn) and "turn" not in exact:
            names = [field.name for field in fields(cls) if field.name not in _TURN_PARTS]
            rest = attrgetter(*names)
            return lambda turn: (*rest(turn), *self._turn(turn))
        return None

    def _chain(self, chain: Chain) -> tuple[Any, ...]:
        unanswered = tuple(takewhile(lambda m: isinstance(m, User), reversed(chain.messages)))
        if self._plain and not self._checks_input:
            unanswered = tuple(m for m in unanswered[:1] if isinstance(m, User) and m.note)
        rounds = tool_rounds(chain) if self._counts_rounds else None
        doubts = self._doubts(doubts_in(chain))
        settings = chain.system, chain.opening, _memory(chain), chain.usage
        return *settings, chain.open_calls, unanswered, doubts, rounds

    def _doubts(self, doubts: Iterable[InDoubtCall]) -> tuple[str, ...]:
        if "doubts" in self._exact:
            return tuple(sorted({repr(as_run(doubt.call, doubt.result)) for doubt in doubts}))
        names = sorted({doubt.call.name for doubt in doubts})
        return ("some",) if names and self._plain else tuple(names)

    def _conversation(self, data: ConversationData) -> tuple[Any, ...]:
        """A new message comes before anything reads the question, and nothing reads `output`."""
        asked = data.asked if data.taken else self._chain(data.asked)
        return self._chain(data.chain), asked, data.usage, data.taken

    def _budget(self, data: BudgetData) -> tuple[Any, ...]:
        clock = (data.left, data.since) if "times" in self._exact and data.left < math.inf else ()
        used = (*_spent(data), data.replies) if "limits" in self._exact else ()
        return data.output, data.chain, data.usage, data.paused, data.unpriced, *clock, *used

    def _team(self, data: TeamData) -> tuple[Any, ...]:
        """Who handed over last is read again only after a filter."""
        return *_TEAM_FIELDS(data), data.handoffs[-1:] if self._filters else ()

    def _task(self, task: Task) -> tuple[Any, ...]:
        runs_tool = task.method == "run_tool" and task.args and type(task.args[0]) is ToolCall
        args = (self._started(task.args[0]), *task.args[1:]) if runs_tool else task.args
        return *_TASK_FIELDS(task), args

    def _started(self, call: ToolCall) -> Any:
        """Once a call has started, only code that reads its arguments can tell them apart."""
        return call if call.name in self._read else (call.id, call.name)

    def _turn(self, turn: Turn) -> tuple[Any, ...]:
        number = turn.number if "limits" in self._exact else turn.number > 0
        chain, doubts = turn.chain, self._doubts(turn.doubts)
        if not chain.open_calls:
            answer = None if turn.reply.message.calls else turn.reply
            return number, doubts, chain, answer, bool(turn.results), turn.observation
        if self._exact & {"chain", "doubts"}:
            results = tuple(sorted(turn.results, key=attrgetter("call_id")))
            return number, doubts, chain, turn.reply, results, turn.running, turn.edits
        # A result's text goes to the chain, and nowhere else. So a call that has ended is left out,
        # unless it hands off or changes what is in doubt.
        status = {result.call_id: result.status for result in turn.results}
        doubted, calls = {doubt.call.name for doubt in turn.doubts}, turn.reply.message.calls
        ended = {
            (call.name, status[call.id])
            for call in calls
            if call.id in status
            and (
                status[call.id] == "unknown" or call.name in doubted or call.name in self._handoffs
            )
        }
        going = tuple(call.id for call in calls if call.id not in status)
        edits = {id: edit for id, edit in turn.edits.items() if id in turn.pending}
        settings = chain.question, chain.system, _memory(chain), chain.usage
        rounds = tool_rounds(chain) if self._counts_rounds else None
        running = tuple(map(self._started, turn.running))
        return number, doubts, settings, rounds, tuple(sorted(ended)), going, running, edits


_TURN_PARTS = "chain", "number", "doubts", "reply", "results", "observation", "running", "edits"
_TEAM_FIELDS = attrgetter(*(f.name for f in fields(TeamData) if f.name != "handoffs"))
_TASK_FIELDS = attrgetter(*(f.name for f in fields(Task) if f.name not in ("attempt", "args")))


def _memory(chain: Chain) -> tuple[Any, ...]:
    """A team that is back with its first agent acts like one that has never handed over."""
    return tuple(
        value
        for value in chain.memory
        if type(value) is not TeamMemory or any(map(ne, value.holders, value.holders.values()))
    )


def _last_kind(chain: Chain) -> str | None:
    return type(chain[-1]).__name__ if len(chain) else None


def tool_rounds(chain: Chain) -> int:
    """Count the replies with calls since the user last spoke."""
    since = takewhile(lambda m: not isinstance(m, User) or m.note, reversed(chain.messages))
    return sum(isinstance(message, Assistant) and bool(message.calls) for message in since)


def _spent(data: BudgetData) -> tuple[float, ...]:
    return data.usage.requests, data.usage.tokens, data.dollars


def limited_flows(sim: Simulation) -> Iterator[tuple[str, int, Frame, tuple[float, ...]]]:
    """Yield each flow that counts toward a limit: its run, its depth, and what it has used."""
    for run in sim.runs.values():
        for depth, frame in enumerate(run.frames):
            if isinstance(data := frame.data, BudgetData):
                yield run.id, depth, frame, _spent(data)
            elif isinstance(data, TeamData):
                yield run.id, depth, frame, (len(data.handoffs),)
            elif isinstance(data, Turn) and _turn_limit(sim, frame):
                yield run.id, depth, frame, (data.number,)


def limits_to_try(sim: Simulation, effects: list[RunEffect]) -> Iterator[tuple[str, int]]:
    """Yield the run and depth of each flow whose limit could have stopped a step's request."""
    hands_over = any(type(e) is Transition and e.target == "handing_over" for _, e in effects)
    for run, depth, frame, _ in limited_flows(sim):
        if hands_over or not isinstance(frame.data, TeamData):
            yield run, depth


def _turn_limit(sim: Simulation, frame: Frame) -> int | None:
    if not isinstance(agent := sim.member(frame).machine, ReAct):
        return None
    return agent.max_turns or (None if frame.data.budgeted else DEFAULT_TURNS)


def at_limit(sim: Simulation, id: str, depth: int) -> Simulation:
    """Return a simulation in which this flow has used up its limit."""
    frames = list(sim.runs[id].frames)
    data, flow = frames[depth].data, sim.member(frames[depth]).machine
    if isinstance(flow, Budget):
        used = Usage(flow.requests or 0, flow.tokens or 1)
        data = replace(data, usage=used, dollars=flow.dollars or 0)
    elif isinstance(flow, Team):
        data = replace(data, handoffs=(data.speaker,) * flow.max_handoffs)
    else:
        data = data.but(number=_turn_limit(sim, frames[depth]))
    frames[depth] = replace(frames[depth], data=data)
    return replace(sim, runs=sim.runs | {id: replace(sim.runs[id], frames=tuple(frames))})
