import pytest

from clickpen import Chain, Model
from clickpen.llm import Assistant, ModelWrapper, Price, Reply, Usage
from clickpen.llm.counters import model_counters


class Metered(Model):
    async def request(self, chain, tools, schema, on_text):
        return Reply(Assistant("ok"), Usage(1, 500, 100, 200))


class OwnWrapper(Model):
    def __init__(self, inner):
        self.inner = inner

    async def request(self, chain, tools, schema, on_text):
        return await self.inner.complete(chain, tools, schema=schema, on_text=on_text)


def totals():
    names = "replies", "input_tokens", "output_tokens", "cached_tokens", "dollars"
    return [sum(getattr(each, name) for each in model_counters().values()) for name in names]


@pytest.mark.parametrize("wrap", [lambda model: model, ModelWrapper, OwnWrapper])
async def test_each_reply_is_counted_once_with_its_tokens_and_cost(wrap):
    model, before = wrap(Metered(price=Price(input=2, output=10))), totals()
    await model.complete(Chain().user("Hi"))
    await model.ask("Hi")
    added = [after - start for after, start in zip(totals(), before, strict=True)]
    assert added == pytest.approx([2, 1000, 200, 400, 0.004])
    assert model_counters()["Metered"].replies >= 2
