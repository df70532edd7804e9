import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from clickpen import Chain, Model
from clickpen.llm import Assistant, ModelError, ModelUnavailable, Reply, ToolCall
from clickpen.testing import ScriptedModel

HI = Chain().user("Hi")


async def slowly(chain):
    await asyncio.sleep(10)
    return str(round(asyncio.get_running_loop().time()))


async def test_requests_take_turns_in_order_and_a_cancelled_one_loses_no_place():
    model = ScriptedModel(*[slowly] * 9, max_concurrent=2)
    asked = [asyncio.create_task(model.ask(HI)) for _ in range(6)]
    await asyncio.sleep(5)
    asked.pop(2).cancel()  # it waits
    asked.pop(0).cancel()  # it runs
    assert [text for text, _ in await asyncio.gather(*asked)] == ["10", "15", "20", "25"]


def test_limit_is_shared_among_threads_with_loops_of_their_own():
    inside, most = threading.Semaphore(1), []

    def alone(chain):
        most.append(inside.acquire(blocking=False))
        time.sleep(0.005)
        inside.release()
        return "ok"

    model = ScriptedModel(*[alone] * 12, max_concurrent=1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: asyncio.run(model.ask(HI)), range(12)))
    assert most == [True] * 12


async def test_fallback_stands_in_for_an_unavailable_model_but_hides_no_bad_key():
    model = ScriptedModel(ModelUnavailable("down"), ModelError("key"), fallback=ScriptedModel("B"))
    assert (await model.complete(HI)).message.text == "B"
    with pytest.raises(ModelError, match="key"):
        await model.complete(HI)


async def test_fallback_does_not_finish_another_models_sentence():
    class Breaking(ScriptedModel):
        async def request(self, chain, tools, schema, on_text):
            on_text("Hel")
            raise ModelUnavailable("lost")

    model, pieces = Breaking(fallback=ScriptedModel("Hello")), []
    with pytest.raises(ModelUnavailable):
        await model.complete(HI, on_text=pieces.append)
    assert pieces == ["Hel"]


@pytest.mark.parametrize("id", ["", "same"])
async def test_calls_from_a_model_of_ones_own_get_ids_that_differ(id):
    class Careless(Model):
        async def request(self, chain, tools, schema, on_text):
            return Reply(Assistant(calls=(ToolCall(id, "f"), ToolCall("same", "g"))))

    ids = {call.id for call in (await Careless().complete(HI)).message.calls}
    assert len(ids - {""}) == 2
