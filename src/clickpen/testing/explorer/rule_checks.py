"""Checks each call that starts against the scenario's rules, and notes what of the past is read.

A situation's identity has only the parts of the record that some rule or invariant has read. A
rule that loops over the past reads ever more, so no search could close. If a guard enforces such a
rule, the search lets it give any of its verdicts instead, which covers every past at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

from clickpen.core.blueprint import Blueprint
from clickpen.core.errors import error_location, format_error
from clickpen.core.record import Record, RecordedCall, Verdict
from clickpen.core.step_state import StepState, WorkingFrame
from clickpen.flows.enforcer import Candidate, Enforcer
from clickpen.flows.past import Past, PastCall, PastCalls, Texts, name_of
from clickpen.flows.rule import Rule
from clickpen.flows.verdicts import Ask, Block, SendBack
from clickpen.functions import InvalidArguments
from clickpen.llm.chain import Chain
from clickpen.llm.messages import ToolCall
from clickpen.testing.explorer.inline import Oracle
from clickpen.testing.explorer.precision import Precision
from clickpen.testing.explorer.user_code import named_by
from clickpen.testing.explorer.wording import show_call

ALL = 10**9  # as a depth: every item has been read
SAID = ("",)  # the key of `past.said` among the tuples of tools' names
_ACTIONS = {Ask: "ask", SendBack: "send_back", Block: "block"}


class BrokenRule(NamedTuple):
    verdict: Verdict
    call: PastCall
    earlier: list[PastCall]  # the calls that the rule looked at
    said: str | None


class Reads:
    """What one reader has read of the past, in any situation so far."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.depths: dict[tuple[str, ...], int] = {}  # how many of the latest; 0 for only "any?"
        self.counts: set[tuple[str, ...]] = set()
        self.fields: set[tuple[str, str]] = set()  # pairs of a tool and a field

    @property
    def unbounded(self) -> bool:
        return any(key != SAID for key in self.counts) or any(
            depth == ALL for key, depth in self.depths.items() if key != SAID
        )

    def reach(self, key: tuple[str, ...], depth: int) -> None:
        if self.depths.get(key, -1) < depth:
            self.depths[key] = depth
            self.precision.version += self.precision.reduces

    def note(self, kind: set[Any], item: object) -> None:
        if item not in kind:
            kind.add(item)
            self.precision.version += self.precision.reduces


class _WatchedCall:
    def __init__(self, call: PastCall, reads: Reads) -> None:
        self._call, self._past_call, self._reads = call._call, call, reads

    def __getattr__(self, name: str) -> Any:
        field = {"json": "result", "args": "arguments"}.get(name, name)
        self._reads.note(self._reads.fields, (self._call.name, field))
        if field == "approval":  # A repeat of a call that is in doubt has one.
            self._reads.precision.require("doubts")
        return getattr(self._past_call, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return PastCall  # for `match` and `isinstance`

    def __repr__(self) -> str:
        return PastCall.__repr__(self)  # type: ignore[arg-type]


class _WatchedItems(Sequence[Any]):
    def __init__(self, items: Sequence[Any], key: tuple[str, ...], reads: Reads) -> None:
        self._items, self._key, self._reads = items, key, reads

    def __bool__(self) -> bool:
        self._reads.reach(self._key, 0)
        return bool(self._items)

    def __len__(self) -> int:
        self._reads.reach(self._key, 0)
        self._reads.note(self._reads.counts, self._key)
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        self._reads.reach(self._key, ALL)
        return map(self._watched, self._items)

    def __reversed__(self) -> Iterator[Any]:
        self._reads.reach(self._key, ALL)
        return map(self._watched, reversed(self._items))

    def __getitem__(self, index: Any) -> Any:
        ends = (index.start, index.stop or -1) if isinstance(index, slice) else (index,)
        forward = not (isinstance(index, slice) and index.step)
        from_end = forward and all(end is not None and end < 0 for end in ends)
        self._reads.reach(self._key, -min(ends) if from_end else ALL)
        found = self._items[index]
        return list(map(self._watched, found)) if isinstance(index, slice) else self._watched(found)

    def __eq__(self, other: object) -> bool:
        self._reads.reach(self._key, ALL if other else 0)
        return self._items == other

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return repr(list(self))

    def _watched(self, item: Any) -> Any:
        return item if isinstance(item, str) else _WatchedCall(item, self._reads)


class WatchedPast(Past):
    def __init__(self, past: Past, reads: Reads) -> None:
        vars(self).update(vars(past), _reads=reads)

    _reads: Reads

    def calls(self, *tools: Any) -> Sequence[PastCall]:
        return _WatchedItems(super().calls(*tools), tuple(map(name_of, tools)), self._reads)

    @property
    def said(self) -> Sequence[str]:
        return _WatchedItems(Texts(self._record.said), SAID, self._reads)


class RuleChecker(Enforcer):
    """An enforcer that also checks. After each step, `breaches` has what that step broke."""

    def __init__(self, plan: Blueprint, checked: Sequence[Rule], precision: Precision) -> None:
        super().__init__(plan)
        guards = (getattr(info.machine, "_guard_rules", ()) for info in plan.machines.values())
        self.enforced = list(dict.fromkeys(rule for rules in guards for rule in rules))
        self.checked, self._precision = list(checked), precision
        self.free: list[Rule] = []  # the enforced rules that may give any verdict in this search
        self.broken: set[Rule] = set()
        self.errors: dict[str, str] = {}  # how an enforced rule has failed on samples, by its name
        # These rules raised in the last step, and only the call's arguments can be the cause.
        self.crashes: list[tuple[str, str]] = []
        self.breaches: list[BrokenRule] = []
        # Reads are kept by rule, and by whether a guard enforced it there. None is the invariants.
        self._reads: dict[tuple[Rule, bool] | None, Reads] = {}
        self._oracle: Oracle | None = None
        self._chosen: dict[tuple[str, str], Verdict | None] = {}
        self._projections: dict[int, tuple[Record, Any]] = {}
        self._actions = {rule: _possible_actions(rule) for rule in self.enforced}

    def begin_search(self, *, really: bool) -> None:
        """Choose the rules that may give any verdict. With `really`, all rules run."""
        exact, self._projections = self._precision.exact, {}
        looping = [rule for rule in self.enforced if self._reads_of((rule, True)).unbounded]
        self.free = self.enforced if looping and "rules" not in exact else looping
        self.free = [] if really or "loops" in exact else self.free

    def begin_step(self, oracle: Oracle | None) -> None:
        self._oracle, self._chosen, self.breaches, self.crashes = oracle, {}, [], []

    def running_rules(self) -> list[Rule]:
        """Return the rules that really run in this search, on at least some calls."""
        checked = (rule for rule in self.checked if rule not in self.broken)
        unguarded = [r for r in checked if r not in self.free or (r, False) in self._reads]
        return list(dict.fromkeys([*(r for r in self.enforced if r not in self.free), *unguarded]))

    def actions_on(self, tool: str, rules: Iterable[Rule]) -> frozenset[str]:
        return frozenset(act for rule in rules if rule.covers(tool) for act in self._actions[rule])

    def refine(self) -> None:
        """Run more of the rules that gave any verdict, because a finding depended on one."""
        looping = all(self._reads_of((rule, True)).unbounded for rule in self.free)
        self._precision.require("loops" if looping else "rules")

    def active_reads(self) -> list[Reads]:
        def counts(rule: Rule, guarded: bool) -> bool:
            return rule not in (self.free if guarded else self.broken)

        return [reads for key, reads in self._reads.items() if key is None or counts(*key)]

    def past_for_invariants(self, record: Record | None) -> Past:
        return WatchedPast(self.past(record), self._reads_of(None))

    def projection(self, record: Record) -> Any:
        """Return the parts of a record that can make a difference."""
        if cached := self._projections.get(id(record)):
            return cached[1]
        parts: list[Any] = [record.grants, record.held, tuple(record.running)]
        for reads in self.active_reads():
            parts += (_read_fields(call, reads) for call in record.running.values())
            parts += (_projected(record, key, reads) for key in reads.depths)
        if len(self._projections) > 100_000:
            self._projections = {}
        self._projections[id(record)] = record, (projection := tuple(parts))
        return projection

    def verdicts(
        self,
        run: StepState,
        flow: WorkingFrame,
        rules: Iterable[Rule],
        candidate: Candidate,
        allowed: Sequence[RecordedCall],
        chain: Chain | None,
    ) -> list[Verdict]:
        covering = [rule for rule in rules if rule.covers(candidate.call.name)]
        free = [rule for rule in covering if rule in self.free] if self._oracle else []
        real = [rule for rule in covering if rule not in free]
        found = super().verdicts(run, flow, real, candidate, allowed, chain)
        if free and (chosen := self._any_verdict(run, free, candidate)):
            found.append(chosen)
        return found

    def on_rule_error(
        self, run: StepState, flow: WorkingFrame, rule: Rule, call: ToolCall, error: Exception
    ) -> None:
        """A sample may be unlike any real result or context, but a model can give any arguments."""
        if rule not in self.rules_around(run, flow):
            return  # The call starts, so this is a breach.
        location = error_location(error)
        how = format_error(error) + (f" ({PurePath(location).name})" if location else "")
        reads, injector = self._reads_of((rule, True)), rule._injector
        reads_results = any(field == "result" for _, field in reads.fields)
        if reads_results or SAID in reads.depths or injector.parameters:
            self.errors[rule.name] = how
        else:
            self.crashes.append((rule.name, f"on {show_call(call.name, call.args)}: {how}"))

    def past_for(self, rule: Rule, past: Past) -> Past:
        return WatchedPast(past, self._reads_of((rule, True)))

    def start(
        self, run: StepState, flow: WorkingFrame, candidate: Candidate, chain: Chain | None = None
    ) -> None:
        guarded, call = self.rules_around(run, flow), candidate.call
        with suppress(InvalidArguments):  # The tool will not run.
            candidate.arguments()
            for rule in self.checked:
                skipped = rule in self.broken or (
                    self._oracle and rule in self.free and rule in guarded
                )
                if rule.covers(call.name) and not skipped:
                    reads = self._reads_of((rule, rule in guarded))
                    past = self.past(self._record(run))
                    watched = WatchedPast(past, reads)
                    if verdict := self.verdict(run, flow, rule, candidate, watched, chain):
                        self.breaches.append(self._breach(verdict, candidate, past, reads))
        super().start(run, flow, candidate, chain)

    def _breach(
        self, verdict: Verdict, candidate: Candidate, past: Past, reads: Reads
    ) -> BrokenRule:
        keys = [key for key in reads.depths if key != SAID]
        names = () if () in keys else [name for key in keys for name in key]
        earlier = list(past.calls(*names)[-5:]) if keys else []
        said = past.said[-1] if SAID in reads.depths and past.said else None
        return BrokenRule(verdict, PastCall(candidate.recorded, self._named), earlier, said)

    def _any_verdict(
        self, run: StepState, rules: list[Rule], candidate: Candidate
    ) -> Verdict | None:
        """Let the oracle choose a verdict, once for each call in a step."""
        assert self._oracle
        call = candidate.call
        if (key := (run.id, call.id + call.arguments)) not in self._chosen:
            by_action = {action: rule for rule in rules for action in self._actions[rule]}
            if candidate.recorded.approval:
                by_action.pop("ask", None)
            verdicts = [
                Verdict(rule.name, action, "a sample reason", call.name, call.id)
                for action, rule in by_action.items()
            ]
            self._chosen[key] = self._oracle.pick([None, *verdicts])
        return self._chosen[key]

    def _reads_of(self, key: tuple[Rule, bool] | None) -> Reads:
        if key not in self._reads:
            self._reads[key] = Reads(self._precision)
            self._precision.version += bool(key and key[0] in self.free)  # It now runs after all.
        return self._reads[key]


def _possible_actions(rule: Rule) -> list[Any]:
    """Return the verdicts that a rule's code names, or else all. A failure acts like `SendBack`."""
    named = {v if isinstance(v, type) else type(v) for v in named_by([rule.function])}
    actions = [action for cls, action in _ACTIONS.items() if cls in named]
    return list(dict.fromkeys([*(actions or _ACTIONS.values()), "send_back"]))


def _projected(record: Record, key: tuple[str, ...], reads: Reads) -> tuple[Any, ...]:
    depth = reads.depths[key]
    if key == SAID:
        size, latest = len(record.said), tuple(islice(reversed(record.said), depth))
    else:
        ended = [calls for name, calls in record.ended.items() if name in key or not key]
        calls = PastCalls(ended, [], {})
        size = len(calls)
        latest = tuple(_read_fields(call._call, reads) for call in islice(reversed(calls), depth))
    return size if key in reads.counts else size > 0, latest


def _read_fields(call: RecordedCall, reads: Reads) -> Any:
    names = ("name", "arguments", "status", "result", "approval")
    return tuple((n, getattr(call, n)) for n in names if (call.name, n) in reads.fields)
