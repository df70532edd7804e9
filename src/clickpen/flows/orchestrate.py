"""Orchestrate: planning -> working (as concurrent children) -> merging.

Above the last level a subtask goes to this same flow, which makes it recursive. A task that the
plan does not split goes straight to the worker, so the recursion also ends by itself.
"""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any

from clickpen.core.actions import delegate, emit, spawn
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Crashed
from clickpen.core.events import Done, Event, Failed
from clickpen.core.machine import AnyMachine
from clickpen.core.moves import Next, goto, keep
from clickpen.core.orders import Action
from clickpen.core.states import state
from clickpen.flows.answer import Answer
from clickpen.flows.model_loop import ModelLoop
from clickpen.flows.protocol import Outcome
from clickpen.flows.wrapper import Wrapper, as_chain, as_model, check_flow, input_for, memory_for
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Usage, User
from clickpen.llm.model import Model
from clickpen.llm.output import represent
from clickpen.llm.text import fill_prompt

MAX_WORKERS = 1_000  # at the last level, if every plan has `max_subtasks` parts


@dataclass(frozen=True)
class Subtask:
    """A part of a task, emitted when it starts. The top-level parts have the depth 1."""

    text: str
    depth: int

    def __str__(self) -> str:
        return f"subtask: {self.text}"


@dataclass(frozen=True)
class SubtaskInput:
    chain: Chain
    depth: int


@dataclass(frozen=True)
class OrchestrateData(Outcome[Any]):
    depth: int = 0
    subtasks: tuple[str, ...] = ()
    ended: dict[int, str | Exception] = field(default_factory=dict)
    in_order: bool = False  # True if each part starts when the one before it ends


class Orchestrate(Wrapper[str | Chain | SubtaskInput, OrchestrateData, str]):
    """A model splits the task, workers do the parts side by side, and the model merges them.

    A part that fails is shown to the merging model as failed. If all fail, so does this flow.
    """

    initial = ("planning",)
    main_state = "merging"
    events = Wrapper.events | Subtask

    model: Model | str | None = None
    worker: AnyMachine | None = None
    _: KW_ONLY
    max_depth: int = 1
    max_subtasks: int = 4
    plan: str = (
        "Do not answer yet. Split the request into at most {limit} subtasks that can be done side "
        "by side. Write each as an instruction that can be followed without seeing the request or "
        "the others. If the request is simple, give just one."
    )
    merge: str = "Some groundwork:\n\n{results}\n\nUse it to answer this request: {question}"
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
        planner, merger = Answer(model, output=plan), Answer(model)
        vars(self).update(model=model, worker=worker, planner=planner, merger=merger)

    def init(self, input: str | Chain | SubtaskInput) -> Next[OrchestrateData]:
        chain = as_chain(input.chain if isinstance(input, SubtaskInput) else input)
        depth = input.depth if isinstance(input, SubtaskInput) else 0
        data = OrchestrateData(None, chain, Usage(), depth)
        prompt = chain.prefill("").note(fill_prompt(self.plan, limit=self.max_subtasks))
        return goto(self.planning, delegate(self.planner, prompt, progress="mute"), data=data)

    @state(to=["working"], runs=["planner"])
    def planning(self, event: Event, data: OrchestrateData) -> Next[OrchestrateData]:
        if not isinstance(event, Done):
            return self.otherwise("planning", event, data)
        assert self.worker
        texts = tuple(dict.fromkeys(filter(None, map(str.strip, event.value.output))))
        if len(texts) < 2:
            unsplit = delegate(self.worker, input_for(self.worker, data.chain), key="whole")
            return goto(self.working, unsplit, data=data)
        data = replace(data, subtasks=texts, in_order=_changes_memory(self.worker))
        numbers = range(1 if data.in_order else len(texts))
        actions = [action for number in numbers for action in self._start_part(data, number)]
        return goto(self.working, *actions, data=data)

    def _start_part(self, data: OrchestrateData, number: int) -> list[Action]:
        assert self.worker
        text, depth = data.subtasks[number], data.depth + 1
        files = [file for m in data.chain if isinstance(m, User) for file in m.attachments]
        chain = Chain(data.chain.system).user(text, *files)
        chain, deeper = (
            chain.with_memory(*memory_for(self.worker, data.chain)),
            depth < self.max_depth,
        )
        input = SubtaskInput(chain, depth) if deeper else input_for(self.worker, chain)
        start = spawn(self if deeper else self.worker, input, key=str(number))
        return [emit(Subtask(text, depth)), start]

    @state(to=["merging", "done"], runs=["worker"])
    def working(self, event: Event, data: OrchestrateData) -> Next[OrchestrateData]:
        ended: str | Exception
        match event:
            case Done(result, "whole"):
                return self._finish_as_text(data, result)
            case Done(Outcome(output) | output, key):
                ended = represent(output)
            case Failed(error, key) if key != "whole":
                ended = error.error if isinstance(error, Crashed) else error
            case _:
                return self.otherwise("working", event, data)
        data = replace(data, ended=data.ended | {int(key): ended})
        outcome = event.value if isinstance(event, Done) else event.partial
        if data.in_order and self.worker and isinstance(outcome, Outcome):
            memory = memory_for(self.worker, outcome.chain)
            data = replace(data, chain=data.chain.with_memory(*memory))
        if len(data.ended) < len(data.subtasks):
            actions = self._start_part(data, len(data.ended)) if data.in_order else []
            return keep(*actions, data=data)
        first, all_failed = data.ended[0], not any(isinstance(r, str) for r in data.ended.values())
        if all_failed and isinstance(first, Exception):
            return self.give_up("working", first, replace(data, ended={}))
        results = _format_results(data)
        prompt = fill_prompt(self.merge, results=results, question=data.chain.question)
        data = replace(data, chain=data.chain.note(prompt))
        return goto(self.merging, delegate(self.merger, data.chain), data=data)

    @state(to=["done"], runs=["merger"])
    def merging(self, event: Event, data: OrchestrateData) -> Next[OrchestrateData]:
        if isinstance(event, Done):
            return self._finish_as_text(data, event.value)
        return self.otherwise("merging", event, data)

    def main_flow(self, data: OrchestrateData) -> Any:
        return self.merger if data.subtasks else self.worker

    def merge_chain(self, state: str, data: OrchestrateData, inner: object) -> OrchestrateData:
        unsplit = state == "working" and not data.subtasks
        return super().merge_chain(self.main_state if unsplit else state, data, inner)

    def settle(self, state: str, data: OrchestrateData, inner: Any) -> Outcome[None]:
        if state == "working" and data.ended:  # Keep the results of the finished parts.
            data = replace(data, chain=data.chain.note(_format_results(data)))
        return super().settle(state, data, inner)

    def _finish_as_text(self, data: OrchestrateData, result: object) -> Next[OrchestrateData]:
        data = self.merge_result(data, result)
        return self.finish(replace(data, output=represent(data.output)))


def _changes_memory(worker: AnyMachine) -> bool:
    """Return True if a tool inside a worker may change a memory."""
    machines = (info.machine for info in blueprint(worker).machines.values())
    agents = (machine for machine in machines if isinstance(machine, ModelLoop))
    return any(tool._changes for agent in agents for tool in agent._toolset.all)


def _format_results(data: OrchestrateData) -> str:
    return "\n\n".join(
        f"Subtask: {data.subtasks[number]}\n{'Result' if isinstance(end, str) else 'Failed'}: {end}"
        for number, end in sorted(data.ended.items())
    )
