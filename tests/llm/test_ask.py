import asyncio
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator
from typing_extensions import TypeAliasType

from clickpen import Chain
from clickpen.llm import (
    Assistant,
    InvalidOutput,
    ModelError,
    ModelRefused,
    ModelUnavailable,
    Reply,
    UnsendableChain,
    Usage,
)
from clickpen.testing import ScriptedModel, calls


class Mood(Enum):
    GLAD = "glad"


@dataclass(frozen=True)
class Approve:
    why: str


@dataclass(frozen=True)
class Reject:
    why: str


class Title(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def short(cls, text):
        if len(text) > 5:
            raise ValueError("at most five letters")
        return text


class Tree(BaseModel):
    children: list["Tree"]


@pytest.mark.parametrize(
    ("output", "said", "value"),
    [
        (Title, '{"text": "Hi"}', Title(text="Hi")),
        (Title, '```json\n{"text": "Hi"}\n```', Title(text="Hi")),
        (Approve, '{"why": "fine"}', Approve("fine")),
        (Mood, '{"value": "glad"}', Mood.GLAD),
        (Literal["a", "b"], '{"value": "b"}', "b"),
        (list[Approve], '{"value": [{"why": "x"}]}', [Approve("x")]),
        (bool, '{"value": false}', False),
        (Approve | None, '{"value": null}', None),
        (Approve | Reject, '{"value": {"Reject": {"why": "x"}}}', Reject("x")),
        (Approve | Reject | int, '{"value": 3}', 3),
        (Tree, '{"value": {"children": [{"children": []}]}}', Tree(children=[Tree(children=[])])),
    ],
)
async def test_answer_is_a_value_of_the_type_asked_for(output, said, value):
    model = ScriptedModel(said)
    assert await model.ask("Well?", output) == (value, Chain().user("Well?").assistant(said))
    assert model.schemas[0].json["type"] == "object"


async def test_text_needs_no_schema_and_the_chain_counts_the_cost():
    model = ScriptedModel(*[Reply(Assistant("Hi"), Usage(1, 7, 2))] * 2)
    _, chain = await model.ask(Chain("Be brief.").user("Hello"))
    text, chain = await model.ask(chain.user("Again"))
    assert (text, chain.usage, model.schemas) == ("Hi", Usage(2, 14, 4), [None, None])


async def test_users_own_validator_goes_back_to_the_model():
    model = ScriptedModel('{"text": "Far too long"}', '{"text": "Short"}')
    value, chain = await model.ask("A title?", Title)
    assert value.text == "Short"
    assert "text: Value error, at most five letters" in chain[2].text
    assert (len(chain), chain.question) == (4, "A title?")


@pytest.mark.parametrize(
    ("said", "problem"),
    [
        ("Sure!", "Invalid JSON"),
        (" ", "empty"),
        (calls(("f", {})), "empty"),
        (Reply(Assistant('{"text": "Hi"}'), finish="length"), "cut off"),
    ],
)
async def test_corrections_are_bounded(said, problem):
    model = ScriptedModel(*[said] * 9)
    with pytest.raises(InvalidOutput, match=problem) as caught:
        await model.ask("Well?", Title, corrections=3)
    assert len(model.chains) == caught.value.chain.usage.requests == 4


async def test_refusal_is_not_corrected():
    with pytest.raises(ModelRefused, match="No"):
        await ScriptedModel(Reply(Assistant("No"), finish="refusal")).ask("Well?", Title)


async def test_type_says_how_it_is_written_into_the_chain():
    class Outline(BaseModel):
        parts: list[str]

        def represent(self):
            return " / ".join(self.parts)

    _, chain = await ScriptedModel('{"parts": ["a", "b"]}').ask("Outline", Outline)
    assert chain[-1] == Assistant("a / b")


async def test_only_passing_failures_are_retried():
    model = ScriptedModel(ModelUnavailable("busy", 30), "ok", ModelError("bad key"), "never")
    assert (await model.ask("Hi"))[0] == "ok"
    assert asyncio.get_running_loop().time() == 30
    with pytest.raises(ModelError, match="bad key"):
        await model.ask("Hi")


async def test_prefill_begins_the_reply_once():
    pieces = []
    chain = Chain().user("A colour?").prefill("It is")
    text, chain = await ScriptedModel(" red.").ask(chain, on_text=pieces.append)
    assert text == "".join(pieces) == "It is red."
    assert chain == Chain().user("A colour?").assistant("It is red.")


async def test_what_cannot_be_asked_is_refused_before_any_request():
    model, chain = ScriptedModel(), Chain().user("Hi")
    with pytest.raises(TypeError, match="cannot be asked for"):
        await model.ask(chain, asyncio.Lock)
    with pytest.raises(ModelError, match="both a prefill and a type"):
        await model.ask(chain.prefill("{"), Title)
    with pytest.raises(UnsendableChain, match=r"chain\.prefill"):
        await model.ask(chain.assistant("Hello"))
    with pytest.raises(TypeError, match="takes a Chain"):
        await model.ask([{"role": "user", "content": "Hi"}])


class Review(BaseModel):
    safe: bool = True


async def test_answer_under_the_wrong_keys_is_not_read_as_the_defaults():
    model = ScriptedModel('{"value": {"safe": false}}', '{"safe": false}')
    assert (await model.ask("Safe?", Review))[0] == Review(safe=False)


async def test_classes_of_one_shape_are_told_apart_or_refused():
    alias = TypeAliasType("alias", Approve | Reject)
    model = ScriptedModel('{"value": {"Reject": {"why": "x"}}}')
    assert (await model.ask("Well?", alias))[0] == Reject("x")
    with pytest.raises(TypeError, match="Approve and Reject have the same fields"):
        await model.ask("Well?", list[Approve | Reject])


async def test_prompt_that_leaves_out_its_placeholder_still_gets_the_data():
    model = ScriptedModel("A summary.")
    chain = await model.summarize(
        Chain().user("old").user("new"), keep=1, prompt="Sum up.", lead=""
    )
    assert model.chains[0][0].text == "Sum up.\n\nConversation: user: old"
    assert "A summary." in chain[0].text
