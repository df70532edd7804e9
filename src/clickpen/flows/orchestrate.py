"""Orchestrate: planning -> working, side by side as children -> merging.

Above the last level a subtask goes to this same flow, which makes it recursive. A task that the
plan does not split goes straight to the worker, so the recursion also ends by itself.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any

from clickpen.core.actions import Action, delegate, emit, spawn
from clickpen.core.errors import Crashed
from clickpen.core.events import Done, Event, Failed
from clickpen.core.machine import AnyMachine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.states import state
from clickpen.flows.agent import Agent, as_chain, as_model, check_flow, fill, input_for, outcome_of
from clickpen.flows.answer import Answer
from clickpen.flows.protocol import Outcome
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Usage
from clickpen.llm.model import Model
from clickpen.llm.output import represent

MAX_WORKERS = 1_000  # at the last level, if every plan is as wide as it may be


@dataclass(frozen=True)
class Subtask:
    """A part of a task, as it is emitted. The parts of the whole task have the depth 1."""

    text: str
    depth: int


@dataclass(frozen=True)
class Parts(Outcome[Any]):
    depth: int = 0
    subtasks: tuple[str, ...] = ()
    ended: dict[int, str | Exception] = field(default_factory=dict)


class Orchestrate(Agent[str | Chain | Subtask, Parts, str]):
    """A model splits the task, workers do the parts side by side, and the model merges them.

    A part that fails is shown to the merging model as failed. If all fail, so does this flow.
    """

    initial = ("planning",)
    leading = "merging"

    model: Model | str | None = None
    worker: AnyMachine | None = None
    _: KW_ONLY
    max_depth: int = 1
    max_subtasks: int = 4
    plan: str = (
        "Do not answer yet. Split the request into at most {limit} subtasks that can be done side "
        "by side. Write each so that it can be done without seeing the request or the others. "
        "If the request is simple, give just one."
    )
    merge: str = (
        "The work was split, with these results:\n\n{results}\n\nNow give the whole answer."
    )
    planner: Answer[list[str]] = field(init=False, repr=False)
    merger: Answer[str] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        from pydantic import Field

        if not (1 <= self.max_depth <= 10 and self.max_subtasks >= 2):
            raise ValueError("max_depth is from 1 to 10, and max_subtasks is at least 2")
        if self.max_subtasks**self.max_depth > MAX_WORKERS:
            raise ValueError(f"max_subtasks ** max_depth may be at most {MAX_WORKERS:,} workers")
        model = as_model(self.model)
        plan: Any = Annotated[list[str], Field(max_length=self.max_subtasks)]
        worker = Answer(model) if self.worker is None else self.worker
        check_flow(worker, "a worker")
        made = {"planner": Answer(model, output=plan), "merger": Answer(model)}
        for name, value in (made | {"model": model, "worker": worker}).items():
            object.__setattr__(self, name, value)

    def init(self, input: str | Chain | Subtask) -> Next[Parts]:
        chain = as_chain(input.text if isinstance(input, Subtask) else input)
        data = Parts(None, chain, Usage(), input.depth if isinstance(input, Subtask) else 0)
        asked = chain.note(fill(self.plan, limit=self.max_subtasks))
        return goto(self.planning, delegate(self.planner, asked, progress="mute"), data=data)

    @state(to=["working"], runs=["planner"])
    def planning(self, event: Event, data: Parts) -> Next[Parts]:
        if not isinstance(event, Done):
            return self.otherwise("planning", event, data)
        assert self.worker
        data = self.absorb("planning", data, event.value)
        texts = tuple(dict.fromkeys(filter(None, map(str.strip, event.value.output))))
        if len(texts) < 2:
            whole = delegate(self.worker, input_for(self.worker, data.chain), key="whole")
            return goto(self.working, whole, data=data)
        actions: list[Action] = []
        for number, text in enumerate(texts):
            part = Subtask(text, data.depth + 1)
            deeper = part.depth < self.max_depth
            input = part if deeper else input_for(self.worker, as_chain(text))
            actions += [emit(part), spawn(self if deeper else self.worker, input, key=str(number))]
        return goto(self.working, *actions, data=replace(data, subtasks=texts))

    @state(to=["merging", "done"], runs=["worker"])
    def working(self, event: Event, data: Parts) -> Next[Parts]:
        ended: str | Exception
        match event:
            case Done(result, "whole"):
                return self._end(data, outcome_of(result, data.chain))
            case Done(result, key):
                ended = represent(result.output if isinstance(result, Outcome) else result)
            case Failed(error, key, result) if key != "whole":
                ended = error.error if isinstance(error, Crashed) else error
            case _:
                return self.otherwise("working", event, data)
        data = replace(self.absorb("working", data, result), ended=data.ended | {int(key): ended})
        if len(data.ended) < len(data.subtasks):
            return keep(data=data)
        results = [data.ended[number] for number in range(len(data.subtasks))]
        if isinstance(results[0], Exception) and not any(isinstance(r, str) for r in results):
            return fail(results[0], data=data)
        report = "\n\n".join(
            f"Subtask: {text}\n{'Result' if isinstance(result, str) else 'Failed'}: {result}"
            for text, result in zip(data.subtasks, results, strict=True)
        )
        asked = data.chain.note(fill(self.merge, results=report))
        return goto(self.merging, delegate(self.merger, asked), data=data)

    @state(to=["done"], runs=["merger"])
    def merging(self, event: Event, data: Parts) -> Next[Parts]:
        if isinstance(event, Done):
            return self._end(data, event.value)
        return self.otherwise("merging", event, data)

    def absorb(self, state: str, data: Parts, inner: object) -> Parts:
        whole = state == "working" and not data.subtasks
        return super().absorb(self.leading if whole else state, data, inner)

    def _end(self, data: Parts, outcome: Outcome[Any]) -> Next[Parts]:
        data = self.absorb(self.leading, data, outcome)
        return self.finish(replace(data, output=represent(outcome.output)))
