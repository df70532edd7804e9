"""Each example, as a user runs it, with a scripted model in place of the default one."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from clickpen import diagram, run
from clickpen.flows import Blocked
from clickpen.llm import ModelError, StageFailed
from clickpen.testing import ScriptedModel, calls

EXAMPLES = Path(__file__).parent.parent / "examples"
LOOK_UP = calls(("order_status", {"order": 1042}))


def echo(chain):
    return chain[-1].text


@pytest.fixture
def example(monkeypatch):
    def load(name, *lines, main=False):
        load.model = ScriptedModel(*(json.dumps(x) if isinstance(x, dict) else x for x in lines))
        for module in ("clickpen", "clickpen.flows.wrapper"):
            monkeypatch.setattr(f"{module}.load_model", lambda *_, **__: load.model)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__" if main else None)

    return load


OUTLINE = {"title": "Tides", "sections": ["Moon", "Sun"]}


def test_article_builder_writes_from_the_whole_chain_and_translates_from_none(example, capsys):
    example("article_builder.py", OUTLINE, "The sea moves.", "La mer bouge.", main=True)
    _, writing, translating = example.model.chains
    assert writing[1].text == "Tides\n- Moon\n- Sun"
    assert [m.text for m in translating] == ["Translate this into French:\n\nThe sea moves."]
    assert capsys.readouterr().out.endswith("assistant: The sea moves.\n\nLa mer bouge.\n")


def test_article_builders_error_names_its_stage(example):
    with pytest.raises(StageFailed, match="the stage 'article' failed: ModelError: no quota"):
        example("article_builder.py", OUTLINE, ModelError("no quota"), main=True)


def test_topic_analyzer_uses_the_domains_data_and_prompt(example, capsys):
    topic = {"domain": "finance", "search_terms": ["inflation"]}
    example("topic_analyzer.py", topic, {"summary": "It falls.", "key_points": ["a"]}, main=True)
    asked = example.model.chains[1]
    assert "financial analyst" in asked.system
    assert asked[0].text.startswith(
        "Facts:\nInflation lowers what a fixed sum of money can buy.\n\n"
    )
    assert capsys.readouterr().out == "finance (inflation)\nIt falls.\n- a\n"


def test_parallel_review_bears_one_failure_and_takes_the_majority(example, capsys):
    votes = [{"value": verdict} for verdict in ("reject", "approve", "reject")]
    example("parallel_review.py", "Unsafe.", ModelError("down"), "Easy.", *votes, main=True)
    assert capsys.readouterr().out.splitlines() == [
        "security: Unsafe.",
        "cost: (not reviewed: down)",
        "maintenance: Easy.",
        "verdict: reject",
    ]


async def test_deadline_answers_or_gives_up(example):
    names = example("deadline.py", LOOK_UP, echo)
    desk = names["desk"]
    assert await run(desk, "Where is order 1042?") == "Order 1042 left the depot this morning."
    assert "A person will write" in await run(names["Desk"](desk.agent, 0), "Well?")


async def test_help_desk_guards_routes_and_reflects(example):
    accepted = {"feedback": "", "accepted": True}
    desk = example("help_desk.py", "Hi!", LOOK_UP, "Card 4242 4242 4242 4242", accepted)["desk"]
    assert await run(desk, "Hello") == "Hi!"
    assert await run(desk, "Hi, where is order 1042?") == "Card [card]"
    with pytest.raises(Blocked):
        await run(desk, "My password is pen")
    assert len(example.model.chains) == 4


def test_help_desk_is_short_and_draws_as_one_diagram(example):
    assert len((EXAMPLES / "help_desk.py").read_text("utf-8").splitlines()) < 25
    drawn = diagram(example("help_desk.py")["desk"])
    for flow in ("Router", "Answer", "Reflect", "ReAct"):
        assert f"({flow})" in drawn


async def test_trip_planner_splits_twice(example):
    def model(chain):
        if "Split" in chain[-1].text:
            return json.dumps({"value": [f"{chain.question} 1", f"{chain.question} 2"]})
        return "An idea."

    outcome = await run(example("trip_planner.py", *[model] * 16)["planner"], "Trip", full=True)
    assert (outcome.output, outcome.usage.requests) == ("An idea.", 10)


async def test_airline_cancels_only_what_was_looked_up_and_may_be_cancelled(example):
    fresh, basic = ({"reservation_id": id} for id in ("FRESH2", "BASIC1"))
    cancel = calls(("cancel_reservation", fresh), ("cancel_reservation", basic))
    look_up = calls(("get_reservation_details", fresh), ("get_reservation_details", basic))
    names = example("airline.py", cancel, look_up, cancel, "One is cancelled.")
    chain = (await run(names["guarded"], "Yes, cancel both.", full=True)).chain
    assert chain[2].text == chain[3].text == "Not run: Look the reservation up first."
    statuses = [names["RESERVATIONS"][id].status for id in ("FRESH2", "BASIC1")]
    assert statuses == ["cancelled", "booked"]
