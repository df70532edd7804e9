"""The peers' turns at `durable`, each with its own default pragmas."""

import json
import operator
import sqlite3
from contextlib import closing
from typing import Annotated, Any, TypedDict

from benchmarks.durable.trial import PRAGMAS, Trial, message
from benchmarks.timing import Timer


async def langgraph(path: str, steps: int, reducer: Any = operator.add) -> Trial:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import END, START, StateGraph

    class State(TypedDict):
        messages: Annotated[list[str], reducer]

    async def append(state: State) -> State:
        return {"messages": [message(len(state["messages"]))]}

    async def route(state: State) -> Any:
        return "append" if len(state["messages"]) < steps else END

    builder = StateGraph(State)
    builder.add_node("append", append)
    builder.add_edge(START, "append")
    builder.add_conditional_edges("append", route, ["append", END])
    config = {"configurable": {"thread_id": "run"}, "recursion_limit": steps + 10}

    async with AsyncSqliteSaver.from_conn_string(path) as saver:
        await saver.setup()
        graph = builder.compile(checkpointer=saver)
        with Timer() as timer:
            await graph.ainvoke({"messages": []}, config, durability="sync")
        [pragmas] = await saver.conn.execute_fetchall(PRAGMAS)
    async with AsyncSqliteSaver.from_conn_string(path) as saver:
        state = await builder.compile(checkpointer=saver).aget_state(config)
        [[saved]] = await saver.conn.execute_fetchall("SELECT count(*) FROM checkpoints")
    return Trial(timer, pragmas, saved, state.values["messages"])


async def langgraph_delta(path: str, steps: int) -> Trial:
    from langgraph.channels import DeltaChannel

    def extend(messages: list[str], writes: list[list[str]]) -> list[str]:
        return messages + [each for write in writes for each in write]

    return await langgraph(path, steps, DeltaChannel(extend))


async def burr(path: str, steps: int) -> Trial:
    from burr.core import ApplicationBuilder, Condition, Result, action, default
    from burr.integrations.persisters.b_aiosqlite import AsyncSQLitePersister

    async def append(state: Any) -> Any:
        return state.append(messages=message(len(state["messages"])))

    appending = action(reads=["messages"], writes=["messages"])(append)
    more = Condition.lmda(lambda state: len(state["messages"]) < steps, ["messages"])
    async with AsyncSQLitePersister.from_values(path) as persister:
        await persister.initialize()
        app = await (
            ApplicationBuilder()
            .with_actions(append=appending, done=Result())
            .with_transitions(("append", "append", more), ("append", "done", default))
            .with_state(messages=[])
            .with_entrypoint("append")
            .with_identifiers(app_id="run", partition_key="bench")
            .with_state_persister(persister)
            .abuild()
        )
        with Timer() as timer:
            await app.arun(halt_before=["done"])
        [pragmas] = await persister.connection.execute_fetchall(PRAGMAS)
    async with AsyncSQLitePersister.from_values(path) as persister:
        loaded = await persister.load("bench", "run")
        [[saved]] = await persister.connection.execute_fetchall("SELECT count(*) FROM burr_state")
    return Trial(timer, pragmas, saved, loaded["state"]["messages"])


async def sqlite_full(path: str, steps: int) -> Trial:
    """The floor: one blocking insert and commit for each step, and nothing else."""
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("CREATE TABLE log (step INTEGER PRIMARY KEY, message TEXT)")
        with Timer() as timer:
            for number in range(steps):
                db.execute("INSERT INTO log VALUES (?, ?)", (number, json.dumps(message(number))))
                db.commit()
        pragmas = db.execute(PRAGMAS).fetchone()
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT message FROM log ORDER BY step").fetchall()
    return Trial(timer, pragmas, len(rows), [json.loads(text) for (text,) in rows])
