"""The contract, for real: SmolLM2-360M as `local`, and through each protocol of its server."""

from dataclasses import dataclass, replace

import pytest

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.local import PROMPT
from clickpen.llm.messages import Assistant, Document, Image, ToolCall, ToolResult
from clickpen.llm.model import request_options
from clickpen.llm.names import load_model
from clickpen.llm.output import parser_for
from tests.llm.providers import ADD, NOW
from tests.llm.test_local_fixtures import small_model

pytestmark = [pytest.mark.real_time, pytest.mark.timeout(1800)]  # the first run downloads

PREFIXES = ["local", "openai-chat", "openai", "anthropic", "ollama"]
FRANCE = Chain("Be brief.").user("What is the capital of France?")

every = pytest.mark.parametrize("prefix", PREFIXES)


def model_of(prefix, limit=24, **options):
    embedded = load_model(small_model(), max_tokens=limit)
    if prefix == "local":
        return embedded
    embedded.prepare()
    server = embedded._server
    url = server.address + ("" if prefix == "anthropic" else "/v1")
    options |= {"max_output_tokens" if prefix == "openai" else "max_tokens": limit}
    key = server.endpoint._key
    return load_model(f"{prefix}:smol", base_url=url, api_key=key, temperature=0, **options)


@every
async def test_text_is_streamed_and_a_repeated_prompt_counts_as_cached(prefix):
    pieces = []
    first = await model_of(prefix).complete(FRANCE, on_text=pieces.append)
    assert "Paris" in first.message.text and first.finish == "stop"
    assert len(pieces) > 1 and "".join(pieces) == first.message.text
    again = await model_of(prefix, 2).complete(FRANCE)
    assert first.usage.input_tokens == again.usage.input_tokens > again.usage.cached_tokens > 0
    assert (again.finish, again.usage.output_tokens) == ("length", 2)


@every
async def test_a_history_with_calls_and_a_text_document_is_taken(prefix):
    call = ToolCall("functions.now:0", "now", "{oops")
    chain = Chain().user("Time?").add(Assistant("", (call,)), ToolResult(call.id, "noon"))
    note = Document(b"The password is marmalade.", "text/plain")
    chain = chain.assistant("It is noon.").user("What is the password?", note)
    assert "marmalade" in (await model_of(prefix).complete(chain)).message.text.lower()


@every
async def test_an_image_is_refused_for_good(prefix):
    with pytest.raises(ModelError, match="image") as raised:
        await model_of(prefix).complete(Chain().user("Look", Image(b"\x89PNG", "image/png")))
    assert type(raised.value) is ModelError


@pytest.mark.parametrize("prefix", [prefix for prefix in PREFIXES if prefix != "openai"])
@pytest.mark.parametrize("opening", ["Bonjour! It is", "Bonjour! It is "])
async def test_a_prefill_is_continued_and_not_repeated(prefix, opening):
    pieces, model = [], model_of(prefix, 3, prefill=True)
    text = (await model.complete(FRANCE.prefill(opening), on_text=pieces.append)).message.text
    assert text.startswith("Bonjour! It is ") and text.count("Bonjour") == 1
    assert "  " not in text and "".join(pieces) == text != opening


async def test_a_prefill_cannot_be_had_with_prompted_tools():
    with pytest.raises(ModelError, match="cannot continue a prefill"):
        await model_of("local").complete(FRANCE.prefill("It is"), [NOW])


@pytest.mark.parametrize(("choice", "called"), [("now", ["now"]), ("none", [])])
async def test_the_embedded_model_follows_tool_choice(choice, called):
    with request_options(settings={"tool_choice": choice}):
        reply = await model_of("local").complete(Chain().user("Add 2 and 3."), [ADD, NOW])
    assert [call.name for call in reply.message.calls] == called


@dataclass
class Capital:
    city: str


# The server ignores the schema in its other two protocols.
@pytest.mark.parametrize("prefix", ["local", "openai-chat", "ollama"])
async def test_a_reply_is_held_to_its_type(prefix):
    capital, chain = await model_of(prefix).ask(FRANCE, Capital, corrections=0)
    assert isinstance(capital, Capital) and "Paris" in capital.city
    assert chain[:-1] == list(FRANCE)


def test_what_the_embedded_model_is_told_of_a_type_can_be_read_and_replaced():
    schema = parser_for(Capital).schema
    assert PROMPT.asking(FRANCE, schema)[-1].text.endswith('JSON of this form:\n{"city": string}')
    assert replace(PROMPT, output="Form: {schema}").asking(FRANCE, schema)[-1].text == (
        'Form: {"city": string}'
    )
    assert replace(PROMPT, output="").asking(FRANCE, schema) == FRANCE


async def test_a_chain_passes_from_each_provider_to_the_next():
    chain = Chain().user("My name is Ada.")
    for prefix in PREFIXES:
        chain = chain.after(await model_of(prefix, 10).complete(chain)).user("What is my name?")
    assert "Ada" in chain[-2].text and chain.usage.requests == len(PREFIXES)
