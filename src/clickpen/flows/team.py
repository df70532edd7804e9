"""Team: working -> handing_over -> working, once for each handoff.

A handoff is an ordinary tool call, so guards, rules and hooks see it. Once its reply's calls have
all ended, the agent reports it, and the team drops that agent and starts the next on its chain.
The chain's memory says who holds the conversation, so that lasts as long as the chain does.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

from clickpen.core.actions import delegate, emit, internal, task
from clickpen.core.events import Call, Done, Dropped, Event, Internal
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.states import state, suggest
from clickpen.flows.doubts import MAX_DOUBTS, doubts_in
from clickpen.flows.protocol import (
    AfterModel,
    Handoff,
    LimitReached,
    Outcome,
    Steering,
    builtin_task,
)
from clickpen.flows.tool_loop import ToolLoop
from clickpen.flows.wrapper import Wrapper, as_chain, check_flow, input_for
from clickpen.functions import TOOL_MARK, mark
from clickpen.injection import Hook, MemoryScope
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, Usage
from clickpen.llm.tools import TOOL_NAME


class HandoffLimit(LimitReached):
    """The agents of a team handed one message on too often, and none of them answered it."""


@dataclass(frozen=True)
class Speaker:
    """The event that a Team emits when an agent starts. `after` is the agent that handed over."""

    name: str
    after: str | None = None

    def __str__(self) -> str:
        does = f"takes over from {self.after}" if self.after else "is speaking"
        return f"{self.name} {does}"


@dataclass(frozen=True)
class TeamMemory:
    """Who holds the conversation in each team. A team is known by the name of its first agent."""

    holders: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TeamData(Outcome[Any]):
    system: str | None = None  # the input's system prompt, which is restored after each agent
    speaker: str = ""
    handoffs: tuple[str, ...] = ()  # the agents that have handed over in this run, in order


class Team(Wrapper[str | Chain, TeamData, Any]):
    """Let named agents hand the conversation to each other. docs/teams.md explains each field."""

    initial = ("working",)
    main_state = "working"
    answers = Handoff | AfterModel | Steering
    events = Wrapper.events | Speaker | TeamMemory

    agents: Mapping[str, Any]  # The values are machines, but mypy infers `object` for a mix.
    handoffs: Mapping[str, Sequence[str]]
    _: KW_ONLY
    descriptions: Mapping[str, str] = field(default_factory=dict)
    filter: Callable[..., Any] | None = None
    max_handoffs: int = 5

    def __post_init__(self) -> None:
        if not (isinstance(self.agents, Mapping) and self.agents):
            raise TypeError('a Team takes its agents by name: Team({"triage": agent, ...}, ...)')
        if not isinstance(self.handoffs, Mapping) or any(
            isinstance(targets, str) for targets in self.handoffs.values()
        ):
            raise TypeError('handoffs has a list for each agent: handoffs={"triage": ["billing"]}')
        if not self.max_handoffs >= 1:
            raise ValueError(f"max_handoffs is at least 1, not {self.max_handoffs}")
        named = (name for names in self.handoffs.values() for name in names)
        for name in (*self.handoffs, *named, *self.descriptions):
            if name not in self.agents:
                hint = suggest(name, self.agents).replace("states", "agents")
                raise ValueError(f"the team has no agent {name!r}. {hint}")
        agents = {}
        for name, agent in self.agents.items():
            check_flow(agent, f"the agent {name!r}")
            if name in (targets := dict.fromkeys(self.handoffs.get(name, ()))):
                raise ValueError(f"{name!r} cannot hand off to itself")
            tools = [_transfer_tool(to, self.descriptions.get(to, "")) for to in targets]
            agents[name] = _with_tools(agent, tools, name)
        object.__setattr__(self, "agents", agents)
        _ = self._filter  # This rejects a bad function before any run starts.

    def init(self, input: str | Chain) -> Next[TeamData]:
        chain = as_chain(input)
        holder = chain.memory_of(TeamMemory).holders.get(self._first)
        speaker = holder if holder and holder in self.agents else self._first
        return self._start_agent(TeamData(None, chain, Usage(), chain.system, speaker))

    @state(to=["handing_over", "done"], runs=["agents"])
    def working(self, event: Event, data: TeamData) -> Next[TeamData]:
        match event:
            case Call(Handoff(to)):  # Leaving this state drops the agent, so it needs no reply.
                return goto(self.handing_over, internal(to))
            case Done(result):
                return self.finish(self.merge_result(data, result))
        return self.otherwise("working", event, data)

    @state(to=["working"])
    def handing_over(self, event: Event, data: TeamData) -> Next[TeamData]:
        match event:
            case Dropped(partial):
                return keep(data=self.merge_chain("working", data, partial))
            case Internal(to):
                return self._hand_over(data, to)
            case Done(Chain() as chain):
                return self._start_agent(replace(data, chain=chain))
        return self.otherwise("handing_over", event, data)

    @builtin_task
    async def filter_chain(self, chain: Chain, source: str, target: str) -> Chain:
        """Return what the next agent sees. Memory, usage and calls of unknown outcome all stay."""
        assert self._filter
        with MemoryScope(chain.memory):
            seen = await self._filter.call(self.context, chain, source=source, target=target)
        if not isinstance(seen, Chain):
            raise TypeError(f"a Team's filter returns a Chain, not {type(seen).__name__}")
        seen.check()
        kept = doubts_in(seen)
        for doubt in [doubt for doubt in doubts_in(chain) if doubt not in kept][-MAX_DOUBTS:]:
            seen = seen.add(Assistant(calls=(doubt.call,)), doubt.result)
        return replace(seen, usage=chain.usage, memory=chain.memory)

    def main_flow(self, data: TeamData) -> Any:
        return self.agents[data.speaker]

    def merge_chain(self, state: str, data: TeamData, inner: object) -> TeamData:
        data = super().merge_chain(state, data, inner)
        return replace(data, chain=data.chain.with_system(data.system))

    def part_edges(self) -> list[tuple[str, str]]:
        """Return who may hand off to whom, as paths of fields, for the diagram."""
        pairs = ((name, to) for name, targets in self.handoffs.items() for to in targets)
        return [(f"agents[{name}]", f"agents[{to}]") for name, to in dict.fromkeys(pairs)]

    def context_types(self) -> Iterable[Any]:
        return self._filter.context_types if self._filter else ()

    def live_types(self) -> Iterable[Any]:
        """Return the classes that its filter takes as `Live[...]`."""
        return self._filter.live_types if self._filter else ()

    @property
    def _first(self) -> str:
        return next(iter(self.agents))

    @cached_property
    def _filter(self) -> Hook | None:
        if self.filter is None:
            return None
        return Hook(self.filter, "a Team's filter", ["the Chain"], ["source", "target"])

    def _hand_over(self, data: TeamData, to: str) -> Next[TeamData]:
        source, handoffs = data.speaker, (*data.handoffs, data.speaker)
        if len(handoffs) > self.max_handoffs:
            path = " -> ".join((*handoffs, to))
            why = f"no answer within the limit of {self.max_handoffs} handoffs: {path}"
            return fail(HandoffLimit(why, data.chain, data.usage))
        data = replace(data, speaker=to, handoffs=handoffs)
        if self.filter is None:
            return self._start_agent(data)
        return keep(task(self.filter_chain, data.chain, source, to, idempotent=True), data=data)

    def _start_agent(self, data: TeamData) -> Next[TeamData]:
        agent, after = self.agents[data.speaker], data.handoffs[-1] if data.handoffs else None
        if after:  # Only now does it hold the conversation, since the filter might have failed.
            holders = data.chain.memory_of(TeamMemory).holders | {self._first: data.speaker}
            data = replace(data, chain=data.chain.with_memory(TeamMemory(holders)))
        start = delegate(agent, input_for(agent, data.chain), key=data.speaker)
        return goto(self.working, emit(Speaker(data.speaker, after)), start, data=data)


def _transfer_tool(to: str, description: str) -> Callable[..., Any]:
    if not TOOL_NAME.fullmatch(name := f"transfer_to_{to}"):
        raise ValueError(
            f"rename the agent {to!r}: its name is part of a tool's, so it has up to 52 ASCII "
            "letters, digits, '_' and '-'"
        )

    async def transfer() -> str:
        return f"The conversation is now with {to}."

    transfer.__doc__ = f"Hand the conversation over to {to}. {description}".strip()
    options = {"name": name, "idempotent": True, "handoff": to}
    return mark(transfer, TOOL_MARK, options)


def _with_tools(agent: AnyMachine, tools: list[Callable[..., Any]], name: str) -> AnyMachine:
    """Return a copy of an agent that also has these tools, inside copies of its wrappers."""
    if isinstance(agent, ToolLoop):
        own = (tool for tool in agent._toolset.all if not tool._handoff)
        return replace(agent, tools=[*own, *tools]) if tools or agent._toolset.handoffs else agent
    if isinstance(inner := getattr(agent, "flow", None), Machine):
        changes: dict[str, Any] = {"flow": _with_tools(inner, tools, name)}
        return agent if changes["flow"] is inner else replace(agent, **changes)
    if not tools:
        return agent
    raise TypeError(
        f"the agent {name!r} cannot hand off, because a {type(agent).__name__} calls no tools: use "
        "a ReAct, which may be inside wrappers such as Guardrail and Budget"
    )
