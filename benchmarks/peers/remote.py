"""The peers' turns at `remote`: three bare steps, each stored before the next begins."""

import contextlib
import operator
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypedDict

from benchmarks.remote.trial import POOL, Run, add


@contextlib.asynccontextmanager
async def langgraph(url: str) -> AsyncIterator[Run]:
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from langgraph.graph import START, StateGraph
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    class State(TypedDict):
        messages: Annotated[list[Any], operator.add]

    async def ask(state: State) -> State:
        return {"messages": [{"a": int(state["messages"][0]), "b": 1}]}

    async def call(state: State) -> State:
        return {"messages": [await add(**state["messages"][-1])]}

    async def answer(state: State) -> State:
        return {"messages": [f"done {state['messages'][-1]}"]}

    builder = StateGraph(State).add_sequence([ask, call, answer]).add_edge(START, "ask")
    settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(url, min_size=POOL, kwargs=settings, open=False) as pool:
        await (saver := AsyncPostgresSaver(pool)).setup()
        graph = builder.compile(checkpointer=saver)

        async def run(number: int) -> str:
            config = {"configurable": {"thread_id": f"run{number}"}}
            state = await graph.ainvoke({"messages": [str(number)]}, config, durability="sync")
            return str(state["messages"][-1])

        yield run


@contextlib.asynccontextmanager
async def dbos(url: str) -> AsyncIterator[Run]:
    from dbos import DBOS

    async def ask(text: str) -> dict[str, int]:
        return {"a": int(text), "b": 1}

    async def answer(result: int) -> str:
        return f"done {result}"

    asking, calling, answering = (DBOS.step()(each) for each in (ask, add, answer))

    async def agent(number: int) -> str:
        return str(await answering(await calling(**await asking(str(number)))))

    workflow = DBOS.workflow()(agent)
    settings = {"sys_db_pool_size": POOL, "log_level": "WARNING", "enable_otlp": False}
    DBOS(config={"name": "remote", "system_database_url": url} | settings)
    DBOS.launch()
    try:
        yield workflow
    finally:
        DBOS.destroy()
