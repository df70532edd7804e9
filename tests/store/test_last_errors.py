"""A listing tells a last turn or a call that failed, and a run that was stopped."""

import asyncio
from contextlib import suppress

import pytest

from clickpen import Budget, Conversation, Guardrail, OutcomeUnknown, ReAct, Runtime
from clickpen.flows import Block, CancelTurn, GetChain
from clickpen.flows.doubts import UNKNOWN
from clickpen.llm import ModelError
from clickpen.rules import rule
from clickpen.store import Store
from clickpen.store.listing import RunQuery, overview_of
from clickpen.testing import ScriptedModel, calls
from tests.durable.machines import Add, Book
from tests.stores import sql


def look() -> str:
    """Look it up."""
    return "nothing"


class Model(ScriptedModel):
    async def request(self, chain, tools, schema, on_text):
        if chain[-1].text == "slow":
            await asyncio.sleep(1000)
        return await super().request(chain, tools, schema, on_text)


def answer(chain):
    if chain[-1].text == "error":
        raise ModelError("the model is gone")
    return calls(("look", {})) if chain[-1].text in ("loop", "nothing") else "Fine."


def no_secrets(text: str) -> Block | None:
    return Block("it has a secret") if "secret" in text else None


def desk(**options):
    agent = ReAct(Model(*[answer] * 100), tools=[look])
    return Conversation(Guardrail(Budget(agent, requests=2), input=[no_secrets]), **options)


async def say(ref, *messages):
    for message in messages:
        with suppress(Exception):
            await ref.call(message)


async def failed_turns(store):
    return await errors(store, "turn failed", "turn_error")


async def errors(store, label, field):
    page = await store._overview(RunQuery(), 100, 0)
    found = await store._overview(RunQuery(shown_status=label), 100, 0)
    causes = {run.id: cause for run in page.runs if (cause := getattr(run, field))}
    assert {run.id for run in found.runs} == set(causes)
    assert sum(count for (key, _), count in page.counts.items() if key == label) == len(causes)
    assert {id: getattr(await store.run(id), field) for id in causes} == causes
    return causes


async def test_only_a_last_turn_that_failed_is_listed_with_its_cause(store):
    runs = {
        "budget": ["loop"],
        "guard": ["hello", "a secret"],
        "error": ["error", " ", GetChain()],  # The empty message starts no turn.
        "recovered": ["error", "hello"],
        "empty": [" "],
        "cancelled": ["error"],
    }
    machine = desk()
    async with Runtime(store=store) as runtime:
        for id, messages in runs.items():
            await say(ref := await runtime.spawn(machine, id=id), *messages)
        await ref.cast("slow")
        assert await ref.call(CancelTurn())
        causes = await failed_turns(runtime.store)
        assert set(causes) == {"budget", "guard", "error"}
        assert "requests" in causes["budget"] and "it has a secret" in causes["guard"]
        assert causes["error"] == "ModelError: the model is gone"
        listed = await runtime.store.runs()
        assert {(run.status, run.error) for run in listed} == {("idle", None)}
        assert sql(store, "SELECT DISTINCT error FROM clickpen_runs") == [(None,)]
        for query in (
            RunQuery(shown_status="turn failed", prefix="g"),
            RunQuery(shown_status="idle", among=("guard", "empty", "gone")),
            RunQuery(started_by=listed[2].started),
        ):
            expected = overview_of(listed, query, 9, 0)
            assert await runtime.store._overview(query, 9, 0) == expected


async def test_the_cause_outlives_a_worker_and_goes_with_its_step_or_its_run(store):
    machine = desk()
    async with Runtime(store=store) as runtime:
        for id in "abc":
            await say(await runtime.spawn(machine, id=id), "error")
    async with Runtime(store=store, machines=[machine]) as runtime:
        await say(await runtime.get("a"), GetChain(), " ")
        await say(await runtime.get("b"), "hello")
        assert set(await failed_turns(runtime.store)) == {"a", "c"}
    async with Runtime(store=store, machines=[machine]) as runtime:
        await say(await runtime.get("b"), GetChain())
    async with Store(store) as runs:
        sql(store, "UPDATE clickpen_runs SET step = step + 1 WHERE id = 'c'")  # as 0.1 commits
        assert set(await failed_turns(runs)) == {"a"}
        await runs.delete("a")
        assert ("a",) not in sql(store, "SELECT run FROM clickpen_last_errors")
    sql(store, "DROP TABLE clickpen_last_errors")  # as 0.1 leaves a store
    async with Store(store) as runs:
        assert await failed_turns(runs) == {}


async def test_a_call_that_failed_is_listed_until_the_next_turn(store, caplog):
    def fetch(how: str) -> str:
        """Fetch it."""
        raise OutcomeUnknown("it hung up") if how == "cut" else KeyError("a secret")

    @rule(fetch)
    def typo(how: str) -> None:
        if how == "rule":
            raise NameError("a typo")

    def line(chain):
        fetches = chain[-1].text in ("raise", "cut", "rule")
        return calls(("fetch", {"how": chain[-1].text})) if fetches else "Fine."

    agent = Guardrail(ReAct(ScriptedModel(*[line] * 20), tools=[fetch]), rules=[typo])
    chat = Conversation(agent)
    caplog.set_level("INFO", "clickpen.failures")
    async with Runtime(store=store) as runtime:
        for id in ("raise", "cut", "rule"):
            await say(await runtime.spawn(chat, id=id), id, GetChain())
        await say(await runtime.spawn(chat, id="recovered"), "raise", "hello")
        queued = await runtime.spawn(chat, id="queued")
        await asyncio.gather(queued.call("raise"), queued.call("hello"))
        await (await runtime.spawn(agent, "raise", id="done")).result()
        assert "@DetailedResult" not in str(await runtime.store.history("done"))
        assert await failed_turns(runtime.store) == {}
        assert await errors(runtime.store, "call failed", "call_error") == {
            "raise": "KeyError: 'a secret'",
            "done": "KeyError: 'a secret'",
            "cut": f"The call was cut off. {UNKNOWN}",
            "rule": "the rule typo failed on fetch: NameError: a typo",
        }
    assert "raise: a tool call failed" in caplog.text and "a secret" not in caplog.text
    assert "the rule typo failed on fetch" in caplog.text and "in typo" in caplog.text


async def test_a_stopped_run_is_failed_for_programs_and_stopped_in_an_overview(store):
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(desk(), id="stopped")).stop()
        with pytest.raises(Exception, match="poison"):
            await (await runtime.spawn(Book(), id="failed")).call(Add("poison"))
        listed = await runtime.store.runs(status="failed")
        assert len(listed) == 2
        for status in ("stopped", "failed"):
            page = await runtime.store._overview(query := RunQuery(shown_status=status), 9, 0)
            assert [run.id for run in page.runs] == [status]
            assert page == overview_of(listed, query, 9, 0)
