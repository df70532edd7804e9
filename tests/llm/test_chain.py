import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickpen import Chain
from clickpen.llm import Assistant, ToolCall, ToolResult, UnsendableChain, User

ASKED = Chain().user("go").add(Assistant(calls=(ToolCall("1", "f"), ToolCall("2", "g"))))


def test_extending_leaves_every_earlier_stage_as_it_was():
    start = Chain("Be brief.").user("Hi")
    one, other = start.assistant("Hello"), start.assistant("Hey")
    assert list(start) == [User("Hi")]
    assert (one[-1].text, other[-1].text, one.system) == ("Hello", "Hey", "Be brief.")


def test_open_calls_are_those_without_a_result():
    assert [call.id for call in ASKED.add(ToolResult("2", "ok")).open_calls] == ["1"]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: ASKED.user("hello"), r"no result yet for f \('1'\), g \('2'\)"),
        (lambda: ASKED.check(), "no result yet"),
        (lambda: ASKED.add(ToolResult("1", "a"), ToolResult("1", "b")), "no call with the id '1'"),
        (lambda: Chain().add(Assistant(calls=(ToolCall("1", "f"),) * 2)), "the same id"),
        (lambda: Chain("system only").check(), "no messages"),
    ],
)
def test_unsendable_chain_is_refused(wrong, message):
    with pytest.raises(UnsendableChain, match=message):
        wrong()


def test_other_libraries_shapes_are_refused():
    with pytest.raises(TypeError, match=r"Chain\(\).add"):
        Chain([User("Hi")])
    with pytest.raises(TypeError, match="User, Assistant and ToolResult"):
        Chain().add({"role": "user", "content": "Hi"})


ids = st.sampled_from("abc")
messages = st.one_of(
    st.just(User("hi")),
    st.lists(ids, max_size=3).map(lambda ids: Assistant("", tuple(ToolCall(i, "f") for i in ids))),
    ids.map(lambda id: ToolResult(id, "ok")),
)


@given(st.lists(messages, max_size=20))
def test_whatever_add_takes_is_sendable_once_its_open_calls_are_closed(candidates):
    chain = Chain().user("start")
    for message in candidates:
        try:
            chain = chain.add(message)
        except UnsendableChain:
            continue
    chain = chain.add(*(ToolResult(call.id, "closed") for call in chain.open_calls))
    chain.check()
    asked = [call.id for m in chain if isinstance(m, Assistant) for call in m.calls]
    assert sorted(asked) == sorted(m.call_id for m in chain if isinstance(m, ToolResult))
