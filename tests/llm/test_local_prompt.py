"""Tool calls for a model whose template has none: what it is shown, and how it is read."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.local import PROMPT, Prompt
from clickpen.llm.local.prompt import JsonReplyParser
from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult, User
from clickpen.llm.tools import Tool


def convert(amount: float, to: str = "EUR") -> float:
    """Convert money.

    Args:
        to: A currency code.
    """
    return amount


CALLS = (ToolCall("a", "convert", '{"amount": 1}'), ToolCall("b", "convert", "{oops"))
CHAIN = Chain("Be brief.").add(
    User("One."),
    User("Two."),
    Assistant("", CALLS),
    ToolResult("b", "bad {JSON}", error=True),
    ToolResult("a", "0.9"),
    Assistant("0.9 €"),
    User("Thanks."),
)


def test_a_chain_becomes_alternating_turns_with_each_result_after_its_call():
    shown = Prompt("Tools:").render(CHAIN, [Tool(convert)])
    assert shown.system == (
        "Be brief.\n\nTools:\nconvert(amount, to?): Convert money. to: A currency code."
    )
    assert list(shown) == [
        User("One.\n\nTwo."),
        Assistant('{"tool": "convert", "arguments": {}}'),
        User("Error: bad {JSON}"),
        Assistant('{"tool": "convert", "arguments": {"amount": 1}}'),
        User("Result: 0.9"),
        Assistant('{"tool": "none", "answer": "0.9 €"}'),
        User("Thanks."),
    ]


def test_with_no_tools_nothing_is_added():
    chain = Chain("Be brief.").user("Hi").assistant("Hello").user("Bye")
    assert PROMPT.render(chain, []) == chain
    assert User("Result: 0.9") in list(PROMPT.render(CHAIN, []))


def test_the_examples_can_be_replaced():
    mine = replace(PROMPT, examples=(User("Ping"), Assistant("Pong")))
    shown = mine.render(Chain().user("Hi"), [Tool(convert)])
    assert list(shown) == [
        User("Ping"),
        Assistant('{"tool": "none", "answer": "Pong"}'),
        User("Hi"),
    ]


def test_an_example_gives_way_to_a_real_tool_of_its_name():
    def parcel(weight: int) -> str:
        """Price a parcel."""
        return ""

    def shown(function):
        chain = PROMPT.render(Chain().user("Hi"), [Tool(function)])
        return "\n".join([chain.system, *(message.text for message in chain)])

    assert "parcel(code)" in shown(convert)
    assert '"tool": "parcel"' in shown(convert)
    assert "parcel(code)" not in shown(parcel)
    assert '"tool": "parcel"' not in shown(parcel)


def read(text, size=1, finish="stop"):
    parser = JsonReplyParser()
    pieces = [parser.add(text[start : start + size]) for start in range(0, len(text), size)]
    return "".join(pieces), parser.reply(Reply(Assistant(text), finish=finish), {"call_1"})


@given(st.text(), st.booleans(), st.sampled_from([None, 2]), st.integers(1, 9))
def test_an_answer_streams_without_its_json_wherever_it_is_split(answer, ascii, indent, size):
    streamed, reply = read(
        json.dumps({"tool": "none", "answer": answer}, ensure_ascii=ascii, indent=indent), size
    )
    assert streamed == answer
    assert reply.message == Assistant(answer)


def test_a_call_streams_nothing():
    streamed, reply = read('{"tool": "quiz", "arguments": {"answer": "é"}}')
    assert streamed == ""
    assert reply.message == Assistant("", (ToolCall("call_2", "quiz", '{"answer": "é"}'),))


@pytest.mark.parametrize(
    ("text", "kept"), [('{"tool": "none", "answer": "So\\', "So"), ('{"tool": "con', "")]
)
def test_a_reply_that_was_cut_off_keeps_its_text_and_calls_nothing(text, kept):
    assert read(text, finish="length")[1] == Reply(Assistant(kept), finish="length")


def test_a_reply_of_neither_form_is_refused():
    with pytest.raises(ModelError, match="neither a tool call nor an answer"):
        read("Hello")
