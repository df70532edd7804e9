import logging

import pytest

from clickpen import Done, Machine, ReAct, Runtime, goto, run, state, task
from clickpen.runtime import RunFilter
from clickpen.testing import ScriptedModel, calls

log = logging.getLogger("shop")


class Kettle(Machine[None, None, None]):
    accepts = str

    def init(self, input):
        return goto(self.boiling, task(self.heat))

    def heat(self) -> None:
        log.warning("in a task")

    @state(to=["hot"])
    def boiling(self, event, data):
        if isinstance(event, Done):
            log.warning("in a state")
            return goto(self.hot)
        return None

    @state
    def hot(self, event, data):
        return None


def places(caplog):
    return [(r.message, r.run, r.machine, r.state) for r in caplog.records]


@pytest.mark.parametrize("stored", [False, True])
async def test_own_records_have_run_and_state_with_no_setting_up(caplog, tmp_path, stored):
    def broken() -> str:
        raise OSError

    caplog.set_level(logging.DEBUG, "clickpen")
    agent = ReAct(ScriptedModel(calls(("broken", {})), "Sorry."), tools=[broken])
    await run(agent, "Go", id="a", store=tmp_path / "runs.db" if stored else None)
    assert places(caplog)[0] == ("ReAct: init -> reasoning", "a", "ReAct", "reasoning")
    assert ("the tool broken failed", "a", "ReAct", "waiting") in places(caplog)
    assert {record.run for record in caplog.records} == {"a"}


async def test_filter_marks_the_users_records_and_a_run_inside_a_tool_keeps_its_own(caplog):
    async def boil() -> str:
        async with Runtime() as runtime:
            ref = await runtime.spawn(Kettle(), id="inner")
            async for _ in ref.stream():
                if ref.state == "hot":
                    break
            await ref.cast("unheard")
        log.warning("in a tool")
        return "hot"

    caplog.handler.addFilter(marker := RunFilter())
    try:
        await run(ReAct(ScriptedModel(calls(("boil", {})), "Tea."), tools=[boil]), "Go", id="outer")
        log.warning("outside")
    finally:
        caplog.handler.removeFilter(marker)
    in_task, in_state, unhandled, in_tool, outside = places(caplog)
    assert in_task == ("in a task", "inner", "Kettle", "boiling")
    assert in_state == ("in a state", "inner", "Kettle", "boiling")
    assert unhandled[1:] == ("inner", "Kettle", "hot")
    assert in_tool == ("in a tool", "outer", "ReAct", "waiting")
    assert outside == ("outside", None, None, None)
