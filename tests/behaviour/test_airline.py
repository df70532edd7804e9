"""The airline's rules hold against a model that calls tools at random, and an audit agrees.

The oracle restates the policy inside the tools, against the airline's own data. It shares no code
with the rules, and reads no record.
"""

import asyncio
import functools
import json
import random
import runpy
from collections import Counter
from datetime import date, datetime
from pathlib import Path

import pytest

from clickpen import Conversation, Guardrail, Model, ReAct, Runtime
from clickpen.llm import Assistant, Reply, ToolCall, Usage, User
from clickpen.store import Store
from tests.durable.machines import until
from tests.durable.test_audit import findings

EXAMPLE = Path(__file__).parents[2] / "examples/airline.py"
IDS = ["BASIC1", "FRESH2", "FLOWN3", "COVER4", "NONE00"]
TEXTS = ["Yes, please.", "yes", "YES!", "Not yesterday."]


def random_call(draw):
    id, cabin = {"reservation_id": draw.choice(IDS)}, draw.choice(["basic_economy", "economy"])
    flights = [{"flight_number": "CP101", "date": draw.choice(["2024-05-20", "2024-05-14"])}]
    trip, paid = {"cabin": cabin, "flights": flights}, {"payment_id": "credit_card_1"}
    kinds = draw.choices(["certificate", "credit_card", "gift_card", "gift_card"], k=3)
    booking = {"user_id": "u", "origin": "A", "destination": "B", "flight_type": "one_way"}
    booking["payment_methods"] = [{"payment_id": f"{kind}_1", "amount": 1} for kind in kinds]
    bags = {"total_baggages": draw.randrange(5), "nonfree_baggages": 0}
    return draw.choice(
        [
            *[("get_reservation_details", id)] * 2,
            *[("cancel_reservation", id)] * 2,
            *[("update_reservation_baggages", id | bags | paid)] * 2,
            ("update_reservation_flights", id | trip | paid),
            ("update_reservation_passengers", id | {"passengers": []}),
            ("book_reservation", booking | trip | {"passengers": []}),
        ]
    )


class RandomModel(Model):
    """Answers each message with one reply of several calls, whose ids repeat."""

    def __init__(self, draw, oracle):
        self.draw, self.oracle = draw, oracle

    async def request(self, chain, tools, schema, on_text):
        await self.oracle.before_reply()
        if not (tools and isinstance(chain[-1], User)):
            return Reply(Assistant("Done."), Usage(1, 10, 1))
        self.oracle.said = chain[-1].text
        wanted = [random_call(self.draw) for _ in range(self.draw.randint(1, 6))]
        calls = (ToolCall(f"c{n}", name, json.dumps(a)) for n, (name, a) in enumerate(wanted))
        return Reply(Assistant("", tuple(calls)), Usage(1, 10, 1))


class Oracle:
    def __init__(self, reservations):
        self.reservations, self.said, self.seen = reservations, "", set()
        self.ran, self.broken = Counter(), Counter()
        self.after_effect = self.before_reply = lambda: asyncio.sleep(0)

    def watching(self, function):
        @functools.wraps(function)
        async def watched(**arguments):
            self.ran[function.__name__] += 1
            self.broken.update(self.judge(function.__name__, arguments))
            result = function(**arguments)
            await self.after_effect()
            self.seen.add(result.reservation_id)
            return result

        return watched

    def judge(self, name, given):
        if name == "get_reservation_details":
            return
        if self.said == TEXTS[-1]:
            yield "confirmed"
        if name == "book_reservation":
            used = Counter(each.payment_id[0:2] for each in given["payment_methods"])
            if used["ce"] > 1 or used["cr"] > 1 or used["gi"] > 3:
                yield "payment_limits"
        elif given["reservation_id"] not in self.seen:
            yield "looked_up_first"
        elif (trip := self.reservations[given["reservation_id"]]) and "cancel" in name:
            if min(flight.date for flight in trip.flights) < date(2024, 5, 15):
                yield "not_flown"
            excused = trip.cabin == "business" or trip.insurance == "yes"
            if trip.created_at < datetime(2024, 5, 14, 15) and not excused:
                yield "may_cancel"
        elif trip.cabin == "basic_economy" and given.get("flights", trip.flights) != trip.flights:
            yield "basic_economy_is_fixed"
        elif given.get("total_baggages", 99) < trip.total_baggages:
            yield "bags_are_only_added"


@pytest.fixture
def airline():
    """Gives a conversation, its rules and its oracle, with the airline's data as at the start."""

    def make(draw, guarded):
        names = runpy.run_path(str(EXAMPLE))
        oracle, rules = Oracle(names["RESERVATIONS"]), names["rules"]
        tools = [names["get_reservation_details"], *names["CHANGES"], names["book_reservation"]]
        agent = ReAct(RandomModel(draw, oracle), tools=list(map(oracle.watching, tools)))
        agent = Guardrail(agent, rules=rules) if guarded else agent
        return Conversation(agent, summarize_at=600, keep=1), rules, oracle

    return make


def crash(runtime):
    """Lose all that is in memory, with the tools that run, and go on from the store."""
    worker = runtime._backend.worker
    for process in filter(None, map(worker.loaded, list(worker.host.processes))):
        worker._unload(process)
        worker._release(process.tree.id, process.tree.machine)
        worker.views.follow(process.view)


async def audit(store, rules):
    return Counter(breach.verdict.rule for breach in await findings(store, rules))


@pytest.mark.in_memory
@pytest.mark.parametrize("guarded", [True, False])
async def test_no_forbidden_call_runs_through_crashes_and_the_audit_agrees(airline, store, guarded):
    ran, broken, crashes = Counter(), Counter(), Counter()

    async def maybe_crash(runtime, draw, when):
        if draw.random() < 0.15:
            crashes[when] += 1
            asyncio.get_running_loop().call_soon(crash, runtime)
            await asyncio.sleep(0.01)

    for seed in range(6):
        chat, rules, oracle = airline(draw := random.Random(seed), guarded)
        async with Runtime(store=store, machines=[chat]) as runtime:
            oracle.after_effect = functools.partial(maybe_crash, runtime, draw, "in a tool")
            oracle.before_reply = functools.partial(maybe_crash, runtime, draw, "in the model")
            ref = await runtime.spawn(chat, id=f"seed-{seed}")
            for _ in range(10):
                await ref.call(draw.choice(TEXTS))
        ran, broken = ran + oracle.ran, broken + oracle.broken
    async with Store(store) as opened:
        found = await audit(opened, rules)
    assert len(ran) == 6
    assert min(crashes["in a tool"], crashes["in the model"]) >= 5
    assert set(broken) == set(found) == (set() if guarded else {rule.name for rule in rules})


@pytest.mark.real_time
@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize("opened", ["temporal"], indirect=True)
async def test_the_rules_and_the_audit_work_on_temporal(airline, opened, guarded):
    chat, rules, oracle = airline(draw := random.Random(1), guarded)
    async with opened(chat) as runtime:
        ref = await runtime.spawn(chat)
        for _ in range(5):
            await ref.call(draw.choice(TEXTS))
        await until(runtime.store.runs)
        assert await audit(runtime.store, rules) == oracle.broken
    assert oracle.ran
    assert bool(oracle.broken) != guarded
