"""A `Ref` whose event loop cannot answer raises, and does not hang."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from clickpen import Runtime
from clickpen.runtime import ref as refs
from tests.serve.served import Add, Till

FORKING = """
import asyncio, multiprocessing
from clickpen import Machine, Runtime, goto, keep, reply, state

class Echo(Machine):
    accepts = str
    def init(self, _): return goto(self.on)
    @state
    def on(self, event, _): return keep(reply(event.caller, "the parent goes on"))

def child(ref):
    for use in (ref.call_sync, ref.cast_sync, lambda _: asyncio.run(ref.result())):
        try:
            use("x")
        except RuntimeError as error:
            print(error, flush=True)

async def main():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Echo())
        process = multiprocessing.get_context("fork").Process(target=child, args=[ref])
        process.start()
        process.join(20)
        process.kill()
        print(await ref.call("x"))

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_ref_inherited_through_fork_says_so():
    *errors, last = subprocess.check_output([sys.executable, "-c", FORKING], text=True).splitlines()
    assert ["came through a fork" in error for error in errors] == [True] * 3
    assert last == "the parent goes on"


@pytest.mark.real_time
async def test_call_sync_keeps_its_timeout_while_the_loop_is_blocked(monkeypatch):
    monkeypatch.setattr(refs, "_LOOP_GRACE", 0)
    async with Runtime() as runtime:
        ref = await runtime.spawn(Till())
        with ThreadPoolExecutor() as pool, pytest.raises(TimeoutError, match="loop is held up"):
            pool.submit(ref.call_sync, Add(1), timeout=0.05).result(20)
        assert (await ref.call(Add(0))).total in (0, 1)
