import asyncio
import json

import pytest

from clickpen import Answer, Budget, Chain, Orchestrate, run
from clickpen.flows import Subtask
from clickpen.llm import Image, ModelError
from clickpen.testing import ScriptedModel
from tests.flows.watching import Shout, watch


def plan(*subtasks):
    return json.dumps({"value": subtasks})


def echo(chain):
    return chain[-1].text


async def work(chain):
    await asyncio.sleep(len(chain.question))
    if chain.question.startswith("bad"):
        raise ModelError(f"{chain.question} broke")
    return f"did {chain.question}"


def boss(*lines, **options):
    return Orchestrate(ScriptedModel(*lines), Answer(ScriptedModel(*[work] * 9)), **options)


async def test_workers_run_side_by_side_and_are_merged_in_order():
    seen = await watch(boss(plan("longest", "a", "bad"), echo, merge="{results}"), "Do it")
    assert seen.outcome.output.split("\n\n") == [
        "Subtask: longest\nResult: did longest",
        "Subtask: a\nResult: did a",
        "Subtask: bad\nFailed: bad broke",
        "Question: Do it",
    ]
    assert (asyncio.get_running_loop().time(), seen.outcome.usage.requests) == (7, 4)
    assert seen.said[0] == Subtask("longest", 1)


async def test_it_fails_when_every_worker_does():
    with pytest.raises(ModelError, match="bad one broke"):
        await run(boss(plan("bad one", "bad")), "Do it")


async def test_plan_that_is_too_wide_goes_back_to_the_model():
    flow = boss(plan(*"abc"), plan(*"ab"), "merged", max_subtasks=2)
    assert await run(flow, "Do it") == "merged"
    assert "at most 2 items" in flow.model.chains[1][-1].text


async def test_task_that_is_not_split_goes_whole_to_the_worker():
    outcome = await run(boss(plan("reworded")), "it", full=True)
    assert [m.text for m in outcome.chain] == ["it", "did it"]


async def test_recursion_stops_at_the_depth_limit_though_the_model_would_go_on():
    def model(chain):
        if "Split" in chain[-1].text:
            return plan(f"{chain.question}l", f"{chain.question}r")
        return "+".join(line[8:] for line in chain[-1].text.splitlines() if "Result: " in line)

    flow = Orchestrate(ScriptedModel(*[model] * 99), Shout(), max_depth=3, max_subtasks=2)
    outcome = await run(flow, "x", full=True)
    assert outcome.output == "XLLL+XLLR+XLRL+XLRR+XRLL+XRLR+XRRL+XRRR"
    assert outcome.usage.requests == 14


def test_limits_that_allow_a_flood_are_refused():
    with pytest.raises(ValueError, match="at most 1,000 workers"):
        Orchestrate(ScriptedModel(), max_depth=5, max_subtasks=4)


async def test_workers_have_the_system_prompt_and_attachments_and_finished_parts_are_kept():
    flow, picture = boss(plan("a", "far too long")), Image(b"x", "image/png")
    seen = await watch(Budget(flow, seconds=5), Chain("No prices.").user("Do it", picture))
    assert flow.worker.model.chains[0] == Chain("No prices.").user("a", picture)
    assert seen.error.chain[-1].text == "Subtask: a\nResult: did a"
