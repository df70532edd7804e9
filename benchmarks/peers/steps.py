"""The peers' turns at `steps`. `transitions` has no run loop, so a loop fires its trigger."""

from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

from benchmarks.steps.trial import Count


def langgraph(steps: int, sync: bool = False) -> Count:
    from langgraph.graph import END, START, StateGraph

    class State(TypedDict):
        n: int

    def bump(state: State) -> State:
        return {"n": state["n"] + 1}

    def route(state: State) -> str:
        return "a" if state["n"] < steps else END

    async def abump(state: State) -> State:
        return bump(state)

    async def aroute(state: State) -> str:
        return route(state)

    builder = StateGraph(State)
    builder.add_node("a", bump if sync else abump)
    builder.add_node("b", bump if sync else abump)
    builder.add_edge(START, "a")
    builder.add_edge("a", "b")
    builder.add_conditional_edges("b", route if sync else aroute, ["a", END])
    graph = builder.compile()

    async def run() -> int:
        args = {"n": 0}, {"recursion_limit": steps + 10}
        return (graph.invoke(*args) if sync else await graph.ainvoke(*args))["n"]

    return run


def pydantic_graph(steps: int) -> Count:
    from pydantic_graph import BaseNode, End, GraphBuilder, GraphRunContext

    @dataclass
    class State:
        n: int = 0

    @dataclass
    class A(BaseNode[State, None, int]):
        async def run(self, ctx: GraphRunContext[State]) -> "B":
            ctx.state.n += 1
            return B()

    @dataclass
    class B(BaseNode[State, None, int]):
        async def run(self, ctx: GraphRunContext[State]) -> A | End[int]:
            ctx.state.n += 1
            return A() if ctx.state.n < steps else End(ctx.state.n)

    g = GraphBuilder(state_type=State, input_type=A, output_type=int, auto_instrument=False)
    g.add(g.edge_from(g.start_node).to(A), g.node(A), g.node(B))
    graph = g.build()

    async def run() -> int:
        return await graph.run(state=State(), inputs=A())

    return run


def burr(steps: int, sync: bool = False) -> Count:
    from burr.core import (
        ApplicationBuilder,
        Condition,
        GraphBuilder,
        Result,
        State,
        action,
        default,
    )

    @action(reads=["n"], writes=["n"])
    def bump(state: State) -> State:
        return state.update(n=state["n"] + 1)

    @action(reads=["n"], writes=["n"])
    async def abump(state: State) -> State:
        return state.update(n=state["n"] + 1)

    step = bump if sync else abump
    more = Condition.lmda(lambda state: state["n"] < steps, ["n"])
    graph = (
        GraphBuilder()
        .with_actions(a=step, b=step, done=Result("n"))
        .with_transitions(("a", "b"), ("b", "a", more), ("b", "done", default))
        .build()
    )

    async def run() -> int:
        builder = ApplicationBuilder().with_graph(graph).with_state(n=0).with_entrypoint("a")
        if sync:
            return builder.build().run(halt_after=["done"])[2]["n"]
        app = await builder.abuild()
        return (await app.arun(halt_after=["done"]))[2]["n"]

    return run


def transitions(steps: int, sync: bool = False) -> Count:
    from transitions import Machine
    from transitions.extensions.asyncio import AsyncMachine

    class Counter:
        n = 0
        state: str
        step: Any

        def bump(self) -> None:
            self.n += 1

        async def abump(self) -> None:
            self.n += 1

    counter = Counter()
    after = "bump" if sync else "abump"
    ways = [("a", "b"), ("b", "a")]
    edges = [{"trigger": "step", "source": s, "dest": d, "after": after} for s, d in ways]
    (Machine if sync else AsyncMachine)(counter, states=["a", "b"], transitions=edges, initial="a")

    async def run() -> int:
        counter.n = 0
        while counter.n < steps:
            if sync:
                counter.step()
            else:
                await counter.step()
        assert counter.state == "a"
        return counter.n

    return run


langgraph_sync = partial(langgraph, sync=True)
burr_sync = partial(burr, sync=True)
transitions_sync = partial(transitions, sync=True)
