"""A test a line: each trace, in both callback modes, through `step` and through the runtime."""

import asyncio
import contextlib
import json
from pathlib import Path

import pytest

from clickpen import Cast, Failure, Info, Runtime
from clickpen.core import effects
from clickpen.runtime import Emitted, Transition
from clickpen.testing import run_virtual
from tests.conformance.scenario import Scenario
from tests.driver import Driver

CORPUS = [Path(__file__).with_name(name) for name in ("named.jsonl", "random.jsonl")]


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("corpus")
    specs = []
    for path in [chosen] if chosen else CORPUS:
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            try:
                specs += [json.loads(line)] if line.strip() else []
            except ValueError as error:
                pytest.fail(f"{path}, line {number}, is not JSON: {error}", pytrace=False)
    assert specs, f"{chosen} has no scenarios"
    metafunc.parametrize("spec", specs, ids=[spec["name"] for spec in specs])


def test_trace_is_that_of_gen_statem(spec):
    for mode in ("methods", "handle_event"):
        assert through_step(Scenario(spec, mode)) == spec["expected"], mode
        assert run_virtual(through_runtime(Scenario(spec, mode))) == spec["expected"], mode


def messages(step):
    return step[1] if step[0] == "batch" else [step]


def through_step(scenario):
    run, trace = Driver(scenario.machine), []

    def note():
        for effect in run.effects:
            if isinstance(effect, Transition) and effect.event != "init":
                trace.extend(scenario.next_entries())
            elif isinstance(effect, effects.Respond) and hasattr(effect.outcome, "value"):
                trace.append(["reply", effect.caller.id, effect.outcome.value])
        trace.extend(scenario.last_entries())
        run.effects.clear()

    note()
    for index, step in enumerate(scenario.spec["script"]):
        if run.snapshot.outcome:
            break
        trace.append(["step", index])
        scenario.clock = run.now
        for kind, content in messages(step):
            if kind in ("advance", "call"):
                getattr(run, kind)(content)
            else:
                run.signal(Cast(content) if kind == "cast" else Info(content))
        note()
    return trace


async def through_runtime(scenario):
    trace, answers, tasks = [], [], []

    async def follow(stream):
        with contextlib.suppress(Failure):
            async for update in stream:
                if isinstance(update, Transition) and update.event != "init":
                    trace.extend(scenario.next_entries())
                elif isinstance(update, Emitted):
                    trace.append(update.value)
        trace.extend(scenario.last_entries())

    async def call(number, content):
        with contextlib.suppress(Failure):
            answers.append(["reply", number, await ref.call(content)])

    async def idle():
        for _ in range(8):
            await asyncio.sleep(0)

    async with Runtime() as runtime:
        ref, calls = await runtime.spawn(scenario.machine), 0
        follower = asyncio.create_task(follow(ref.stream()))
        await idle()
        for index, step in enumerate(scenario.spec["script"]):
            if follower.done():
                break
            trace.append(["step", index])
            scenario.clock = asyncio.get_running_loop().time()
            for kind, content in messages(step):
                calls += kind == "call"
                if kind == "advance":
                    await asyncio.sleep(content)
                else:
                    sending = (
                        call(calls, content) if kind == "call" else getattr(ref, kind)(content)
                    )
                    tasks.append(asyncio.create_task(sending))
            await idle()
        whole = list(trace)  # leaving the runtime stops the machine, which the corpus does not
    await asyncio.gather(follower, *tasks)
    assert answers == [entry for entry in whole if entry[0] == "reply"]
    return whole
