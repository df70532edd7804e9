import asyncio
import time

import pytest

from clickpen import Chain
from clickpen.llm import UnsendableChain
from clickpen.testing import ScriptedModel, calls, run_virtual


async def test_scripted_model_refuses_a_chain_with_an_open_call():
    model, chain = ScriptedModel(calls(("f", {})), "never"), Chain().user("go")
    chain = chain.add((await model.complete(chain)).message)
    with pytest.raises(UnsendableChain):
        await model.complete(chain)


async def test_script_that_runs_out_says_so():
    with pytest.raises(AssertionError, match="has 0 replies, and this is request 1, after User"):
        await ScriptedModel().complete(Chain().user("go"))


def test_years_pass_and_fractions_still_add_up():
    async def main():
        await asyncio.sleep(10**8)
        for _ in range(10):
            await asyncio.sleep(0.1)
        return asyncio.get_running_loop().time()

    assert run_virtual(main()) == pytest.approx(10**8 + 1, abs=1e-4)


async def test_clock_does_not_jump_past_a_working_thread():
    async with asyncio.timeout(3600):
        await asyncio.to_thread(time.sleep, 0.05)
    assert 0 < asyncio.get_running_loop().time() < 3600
