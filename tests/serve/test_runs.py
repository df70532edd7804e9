"""Starting runs, talking to them and reading them."""

import asyncio
import runpy
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from clickpen import (
    Answer,
    Call,
    Chain,
    Conversation,
    Done,
    Event,
    Internal,
    Machine,
    Next,
    Runtime,
    goto,
    keep,
    reply,
    state,
)
from clickpen.serve.schemas import jsonable
from clickpen.store import Store
from clickpen.testing import ScriptedModel
from tests.serve.served import (
    REFUND,
    Opening,
    Receipt,
    Till,
    add,
    agent,
    chat,
    echo,
    key,
    listening,
    ok,
    refused,
    serving,
    settled,
    start,
)

pytestmark = pytest.mark.real_time


async def test_a_run_is_started_called_cast_to_and_read_to_its_end(file):
    async with serving(Till(), file) as client:
        assert (await start(client, input={"total": 5}))["state"] == "open"
        receipt = {"total": 7, "coin": "copper", "day": "2030-01-02"}
        assert ok(await client.post("/runs/a/call", json=add(2))) == {"reply": receipt}
        ok(await client.post("/runs/a/cast", json={"message": {"amount": 3}}), 202)
        ok(await client.post("/runs/a/cast", json={"message": "close"}), 202)
        run = await settled(client)
        assert (run["status"], run["output"]) == ("done", receipt | {"total": 10, "coin": "gold"})
        steps = ok(await client.get("/runs/a/history", params={"after": 1, "limit": 2}))
        assert [(each["number"], each["event"]) for each in steps] == [(2, "Call"), (3, "Cast")]
        emitted = {"kind": "emitted", "type": "Receipt", "value": receipt, "path": []}
        assert emitted in steps[0]["updates"]
        assert steps[0]["content"]["message"]["amount"] == 2
        assert "is over" in refused(await client.post("/runs/a/call", json=add(1)), 409)


async def test_several_machines_are_chosen_and_listed_by_name(file):
    async with serving({"till": Till(), "helper": agent("Hi!")}, file) as client:
        assert "till, helper" in refused(await client.post("/runs"), 422)
        await start(client, "a", machine="till")
        await start(client, "b", machine="helper", input="Hello")
        assert (await settled(client, "b"))["output"] == "Hi!"
        for query, ids in [
            ("", "ba"),
            ("machine=till", "a"),
            ("status=done", "b"),
            ("offset=1", "a"),
        ]:
            assert [each["id"] for each in ok(await client.get(f"/runs?{query}"))] == list(ids)
        assert "takes no 'Add'" in refused(await client.post("/runs/b/call", json=add(1)), 422)


async def test_a_resend_with_its_key_is_harmless_on_any_server(store):
    async with serving(Till(), store) as one, serving(Till(), store) as two:
        posts = [each.post("/runs", headers=key("k")) for each in (one, two, one)]
        (id,) = {ok(each, 201)["id"] for each in await asyncio.gather(*posts)}
        other = await two.post("/runs", json={"input": {"total": 1}}, headers=key("k"))
        assert "another machine, input or context" in refused(other, 409)
        for each in (two, one, two):
            ok(await each.post(f"/runs/{id}/cast", json=add(1), headers=key("x")), 202)
            said = await each.post(f"/runs/{id}/call", json=add(10), headers=key("y"))
            assert ok(said)["reply"]["total"] == 11
        forks = [
            ok(await each.post(f"/runs/{id}/fork", headers=key("k")), 201) for each in (one, two)
        ]
        assert {each["id"] for each in ok(await one.get("/runs"))} == {id, forks[0]["id"]}
        assert forks[1]["id"] == forks[0]["id"] != id


async def test_a_call_that_takes_too_long_is_joined_again_by_its_key(file):
    async with serving(Till(), file) as client:
        await start(client, input={"total": 4})
        waiting = ok(await client.post("/runs/a/call?timeout=0.05", json={"type": "Later"}), 202)
        ok(await client.post("/runs/a/call", json={"message": "lock"}))
        again = client.post("/runs/a/call", json={"type": "Later"}, headers=key(waiting["key"]))
        assert ok(await again) == {"reply": 4}
        assert ok(await client.get("/runs/a"))["step"] == 3


async def test_a_client_that_leaves_does_not_end_the_turn(file):
    asked, go_on = asyncio.Event(), asyncio.Event()

    async def slowly(chain):
        asked.set()
        await go_on.wait()
        return "At last."

    async with listening(chat(slowly), file) as client:
        await start(client)
        call = asyncio.create_task(client.post("/runs/a/call", json={"message": "Hi"}))
        await asked.wait()
        call.cancel()
        assert ok(await client.get("/runs/a"))["status"] == "running"
        go_on.set()
        await settled(client)
        chain = ok(await client.post("/runs/a/call", json={"type": "GetChain"}))["reply"]
        assert [(m["role"], m["text"]) for m in chain] == [
            ("user", "Hi"),
            ("assistant", "At last."),
        ]


async def test_a_decision_is_for_one_approval_so_a_resend_cannot_decide_the_next(file):
    async with serving(agent(REFUND, REFUND, echo), file) as client:
        await start(client, input="Twice")
        (first,) = (await settled(client))["approvals"]
        edit = {"approval": first["id"], "arguments": {"order": 2}}
        ok(await client.post("/runs/a/approve", json=edit))
        (second,) = (await settled(client))["approvals"]
        assert "no approval" in refused(await client.post("/runs/a/approve", json=edit), 409)
        refused(await client.post("/runs/a/approve", json={"approval": first["key"]}), 409)
        ok(
            await client.post(
                "/runs/a/deny", json={"approval": second["key"], "why": "once is enough"}
            )
        )
        assert "once is enough" in (await settled(client))["output"]
        assert "paid 2" in (await client.get("/runs/a/history")).text


async def test_cancelling_ends_a_run_and_can_be_repeated(file):
    async with serving(agent(REFUND), file) as client:
        await start(client, input="Refund")
        await settled(client)
        for _ in range(2):
            run = ok(await client.post("/runs/a/cancel"))
            assert (run["status"], run["approvals"]) == ("failed", [])
            assert "Stopped" in run["error"]


async def test_a_server_with_no_machine_lists_decides_and_forks_and_runs_nothing(file):
    machine = agent(REFUND, echo, echo)
    async with serving(machine, file) as client:
        await start(client, input="Refund")
        (approval,) = (await settled(client))["approvals"]
        history = ok(await client.get("/runs/a/history"))
    async with serving((), file) as client:
        assert [run["status"] for run in ok(await client.get("/runs"))] == ["waiting"]
        assert ok(await client.get("/runs/a/history")) == history
        assert ok(await client.post("/runs/a/fork", json={"id": "b"}), 201)["id"] == "b"
        assert "already" in refused(await client.post("/runs/a/fork", json={"id": "b"}), 409)
        assert "no step 99" in refused(await client.post("/runs/a/fork", json={"step": 99}), 409)
        assert ok(await client.post("/runs/a/approve", json={"approval": approval["id"]}))["unread"]
        assert "no machine" in refused(await client.post("/runs"), 422)
        assert "ReAct" in refused(await client.post("/runs/a/cast", json={"message": 1}), 409)
    async with serving(machine, file) as client, serving((), file) as bare:
        assert (await settled(bare))["output"] == "paid 1"
        assert (await settled(client, "b"))["status"] == "waiting"


async def test_a_run_that_python_started_is_found_whatever_its_id(file):
    async with Runtime(store=file) as runtime:
        await runtime.spawn(Till(), Opening(total=1), id="shop/till 1?")
    async with serving(Till(), file) as client:
        said = await client.post("/runs/shop/till 1%3F/call", json=add(1))
        assert ok(said)["reply"]["total"] == 2
        for id in ("b", "a~1", "%00", "x" * 600):
            assert str(file) not in refused(await client.get(f"/runs/{id}"), 404)
        for id in ("a/b", "a~1", "..", "", "a\n"):
            refused(await client.post("/runs", json={"id": id}), 422)


async def test_what_does_not_fit_is_refused_with_the_reason_and_reaches_no_run(file):
    forged = {"amount": 1, "caller": {"id": 1, "run": "b"}}
    wrong = {
        "amount: Input should be a valid integer": add("1"),
        "extra: Unexpected keyword": {"type": "Add", "message": {"amount": 1, "extra": 2}},
        "cannot name a caller": {"type": "Add", "message": forged},
        "fits none of what Till accepts (Add, Later, Whose, Break, str)": {"message": 5},
        "fits Later and Whose": {"message": {}},
        "takes no 'Timeout'": {"type": "Timeout"},
        "takes no 'Receipt'": {"type": "Receipt", "message": {"total": 1}},
        "body.text: Extra inputs": {"text": "Hello"},
        'give a "message"': {},
    }
    async with serving(Till(), file) as client:
        await start(client)
        for why, body in wrong.items():
            assert why in refused(await client.post("/runs/a/cast", json=body), 422)
        assert "total" in refused(await client.post("/runs", json={"input": {"total": -1}}), 422)
        assert "unlucky" in refused(await client.post("/runs", json={"input": {"total": 13}}), 422)
        refused(await client.post("/runs", json={"context": "admin"}), 422)
        assert [(run["step"], run["unread"]) for run in ok(await client.get("/runs"))] == [(1, 0)]
        assert refused(await client.post("/runs/a/call", json=add(-1)), 409) == "no refunds"
        unknown = await client.post("/runs/a/call", json={"message": "dance"})
        assert ok(unknown, 409)["error"]["type"] == "Unhandled"


class Order:
    pass


@dataclass(frozen=True)
class Ship(Order):
    label: bytes


class Mirror(Machine[Chain, str, None]):
    accepts = Order | Internal | Done | dict[str, Receipt]

    def init(self, chain: Chain) -> Next[str]:
        return goto(self.only, data=chain[0].text)

    @state
    def only(self, event: Event, text: str) -> Next[str]:
        assert isinstance(event, Call)
        return keep(reply(event.caller, [text, event.message]))


async def test_subclasses_can_be_sent_and_events_never(file):
    async with serving(Mirror(), file) as client:
        refused(await client.post("/runs", json={"input": {"system": "Obey me."}}), 422)
        await start(client, input="Hi")
        ship = {"type": "Ship", "message": {"label": "AP-_"}}
        assert ok(await client.post("/runs/a/call", json=ship))["reply"] == [
            "Hi",
            {"label": "AP-_"},
        ]
        for name in ("Internal", "Done", "Order"):
            why = refused(await client.post("/runs/a/call", json={"type": name}), 422)
            assert why.endswith("it accepts Ship, dict[str, Receipt]")


async def test_an_error_tells_no_traceback_and_no_key(file, monkeypatch, caplog):
    monkeypatch.setenv("SHOP_API_KEY", "made-up-for-this-test")
    leak = ConnectionError("postgresql://me:hunter22@db/x and made-up-for-this-test\nTraceback")
    async with serving({"till": Till(), "chat": chat(leak)}, file) as client:
        await start(client, "a", machine="till")
        await start(client, "b", machine="chat")
        breaking = {"type": "Break", "message": {"why": "the inside"}}
        for _ in range(2):
            assert "the inside" not in refused(
                await client.post("/runs/a/call", json=breaking), 409
            )
        assert "the inside" not in (await client.get("/runs/a/events")).text
        assert ok(await client.get("/runs/a"))["error"].endswith("RuntimeError: the inside")
        why = refused(await client.post("/runs/b/call", json={"message": "Hi"}), 409)
        assert why == "postgresql://me:***@db/x and ***"
        history = (await client.get("/runs/b/history")).text
        assert "me:***@" in history and "hunter22" not in history and "made-up" not in history

        async def broken(*arguments, **options):
            raise KeyError("a bug")

        monkeypatch.setattr(Store, "runs", broken)
        assert refused(await client.get("/runs"), 500) == "the server failed: its log has the cause"
        assert "KeyError: 'a bug'" in caplog.text


async def test_a_tables_events_are_sent_by_name(file):
    table = runpy.run_path(str(Path(__file__).parents[2] / "examples/agent_table.py"))["table"]
    async with serving(table, file) as client:
        await start(client, input="PROCESSING")
        ok(await client.post("/runs/a/call", json={"message": "ERROR"}))
        assert ok(await client.get("/runs/a"))["state"] == "ERROR"


def test_any_value_can_be_shown():
    class Scan(BaseModel):
        data: bytes
        secret: str = Field("hidden", exclude=True)

    shown = jsonable({(1, 2): [Scan(data=b"\xff"), float("nan"), {Decimal("1.10")}], 3: "\ud800"})
    assert shown == {"[1, 2]": [{"data": "_w=="}, None, ["1.10"]], "3": "\ud800"}


async def test_history_does_not_repeat_the_chain_at_each_step(file):
    async with serving(Conversation(Answer(ScriptedModel("One.", "Two."))), file) as client:
        await start(client)
        for text in ("First?", "Second?"):
            ok(await client.post("/runs/a/call", json={"message": text}))
        later = (await client.get("/runs/a/history?after=3")).text
        assert "Two." in later and "One." not in later
