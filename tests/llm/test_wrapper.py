"""A model around another gives the text, the stream and the usage that the inner one would."""

from dataclasses import replace

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from clickpen import Chain, Model, load_model
from clickpen.llm import (
    Assistant,
    ModelUnavailable,
    ModelWrapper,
    request_options,
    stream_reasoning,
)
from clickpen.llm.model import length_advice, model_label
from clickpen.otel import instrument, uninstrument
from clickpen.testing import ScriptedModel

OPENED = Chain().user("Count").prefill("One, ")


class Completing(Model):
    def __init__(self, inner):  # It does not call `super().__init__`.
        self.inner = inner

    async def request(self, chain, tools, schema, on_text):
        return await self.inner.complete(chain, tools, schema=schema, on_text=on_text)


class Requesting(Completing):
    async def request(self, chain, tools, schema, on_text):
        return await self.inner.request(chain, tools, schema, on_text)


class RemovingThePrefill(Completing):
    async def request(self, chain, tools, schema, on_text):
        reply = await self.inner.complete(chain, tools, schema=schema)
        on_text(text := reply.message.text[len(chain.opening) :])
        return replace(reply, message=Assistant(text))


class AskingOnTheSide(Requesting):
    async def request(self, chain, tools, schema, on_text):
        aside = await ScriptedModel("es").complete(Chain().user("Safe?").prefill("Y"))
        assert aside.message.text == "Yes"
        return await super().request(chain, tools, schema, on_text)


STYLES = [Completing, Requesting, RemovingThePrefill, AskingOnTheSide, ModelWrapper]


@pytest.mark.parametrize("outer", STYLES)
@pytest.mark.parametrize("middle", [lambda model: model, Completing, ModelWrapper])
@pytest.mark.parametrize("rest", ["two", "One, again"])
async def test_prefill_comes_once_and_options_pass_through(outer, middle, rest):
    inner, pieces, reasoning = ScriptedModel(lambda chain: stream_reasoning("Hm") or rest), [], []
    with request_options(settings={"seed": 1}, on_reasoning=reasoning.append):
        reply = await outer(middle(inner)).complete(OPENED, on_text=pieces.append)
    assert reply.message.text == "".join(pieces) == f"One, {rest}"
    assert (inner.settings, reasoning) == ([{"seed": 1}], ["Hm"])


@pytest.mark.parametrize("base", [Completing, ModelWrapper])
async def test_a_wrapper_may_change_the_text(base):
    class Shouting(base):
        async def request(self, chain, tools, schema, on_text):
            reply = await super().request(chain, tools, schema, on_text)
            return replace(reply, message=Assistant(reply.message.text.upper()))

    text = (await Shouting(ScriptedModel("two")).complete(OPENED)).message.text
    assert text == ("One, TWO" if base is ModelWrapper else "ONE, TWO")


@pytest.mark.parametrize("wrapper", [Completing, ModelWrapper])
async def test_the_inner_model_keeps_its_fallback(wrapper):
    class Spare(ScriptedModel):
        pass

    inner = ScriptedModel(ModelUnavailable("down"), fallback=Spare("two"))
    reply = await wrapper(inner).complete(OPENED)
    assert (reply.message.text, reply.usage.models) == ("One, two", ("Spare",))


@pytest.mark.parametrize("outer", STYLES)
@pytest.mark.parametrize("middle", [lambda model: model, Completing, ModelWrapper])
async def test_a_wrapped_request_has_one_span_and_a_question_on_the_side_has_its_own(outer, middle):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(provider)
    try:
        await outer(middle(ScriptedModel("two"))).complete(OPENED)
    finally:
        uninstrument()
    assert len(exporter.get_finished_spans()) == (2 if outer is AskingOnTheSide else 1)


def test_a_wrapper_has_the_inner_models_name_and_abilities():
    wrapper = ModelWrapper("openai:m")
    assert (model_label(wrapper), wrapper.takes_schema_with_tools()) == ("openai:m", True)
    assert length_advice(wrapper) == length_advice(wrapper.inner)
    assert not ModelWrapper("openai:m", fallback=load_model("local")).takes_schema_with_tools()
