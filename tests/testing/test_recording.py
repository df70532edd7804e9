import asyncio
import json
from dataclasses import dataclass

import pytest

from clickpen import Chain, Model, ReAct, load_model, run, run_sync, tool
from clickpen.llm import (
    Assistant,
    ChainTooLong,
    HostedTool,
    Image,
    ModelError,
    ModelUnavailable,
    Price,
    Reply,
    Tool,
    ToolCall,
    ToolResult,
    request_options,
)
from clickpen.testing import crash_test, recorded, run_virtual
from tests.fake_openai import HANG, FakeOpenAI, error
from tests.fake_server import Say
from tests.llm.providers import ADD, CLAUDE, EVERY, HELLO, KEY, RESPONSES, add, each
from tests.llm.test_local_fixtures import small_model

pytestmark = pytest.mark.real_time


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "tapes" / "one.json"


def served(server, **options):
    return load_model("openai-chat:gpt", base_url=server.url, **options)


def record(file, work, *replies, run=asyncio.run):
    """Gives the model, whose server has gone."""
    with FakeOpenAI(*replies) as server, recorded(file, record=True):
        run(work(model := served(server)))
    return model


def complaint_of(file, work):
    with pytest.raises(AssertionError) as raised, recorded(file):
        asyncio.run(work)
    return str(raised.value)


@each(*EVERY)
def test_agent_gets_the_same_chain_with_native_blocks_and_nothing_is_sent(provider, file):
    script = Say("Adding.", (("add", {"a": 2}),), thinking="Hm."), Say("It is\nthree, é.")
    with provider.fake(*script, key=KEY) as server:
        agent = ReAct(provider.model(server, api_key=KEY), tools=[add], system="One.\nTwo.")
        with recorded(file, record=True):
            first = run_virtual(run(agent, "2 + 1?", full=True))
        with recorded(file):
            again = run_sync(agent, "2 + 1?", full=True)
        assert len(server.requests) == 2
    assert (again, again.usage, again.output) == (first, first.usage, "It is\nthree, é.")
    assert provider is not CLAUDE or "Hm." in again.chain[1].native.json
    text = file.read_text("utf-8")
    assert KEY not in text and "127.0.0.1" not in text and "é" in text
    assert (text.count('"Two."'), text.count("2 + 1?"), text.count("Add two numbers")) == (1, 1, 1)


def test_pieces_errors_and_a_stream_that_breaks_come_again(file):
    async def work(model):
        seen.append([])
        for _ in range(4):
            try:
                seen[-1].append(await model.complete(HELLO, on_text=seen[-1].append))
            except ModelError as failure:
                seen[-1].append((type(failure), str(failure), vars(failure)))

    seen, long = [], error(400, "no", "context_length_exceeded")
    replies = (
        error(429, retry_after="7"),
        Say("half a", then="cut"),
        long,
        Say("one two", finish="length"),
    )
    model = record(file, work, *replies, run=run_virtual)  # The 429 pauses the model for 7 s.
    with recorded(file):
        run_virtual(work(model))
    assert seen[0] == seen[1]
    busy, half, a, cut, too_long, one, two, reply = seen[1]
    assert (busy[0], busy[2], cut[0]) == (ModelUnavailable, {"retry_after": 7}, ModelUnavailable)
    assert (half + a, too_long[0], one + two, reply.finish) == (
        "half a",
        ChainTooLong,
        "one two",
        "length",
    )


class Slow(Model):
    async def request(self, chain, tools, schema, on_text):
        await asyncio.sleep(float(chain.question))
        return Reply(Assistant(chain.question))


def test_parallel_requests_match_by_content_and_end_in_their_order_on_virtual_time(file):
    async def work(*questions):
        asked = [asyncio.create_task(Slow().ask(question)) for question in questions]
        return [(await each)[0] for each in asyncio.as_completed(asked)]

    with recorded(file, record=True, models=[Slow]):
        assert run_virtual(work("0.3", "0", "0")) == ["0", "0", "0.3"]
    with recorded(file, models=[Slow]):
        assert run_virtual(work("0", "0.3", "0")) == ["0", "0", "0.3"]


def test_request_that_was_cancelled_waits_to_be_cancelled_again(file):
    async def work(model, patience=0.3):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(model.complete(HELLO), patience)

    model = record(file, work, HANG)
    with recorded(file):
        run_virtual(work(model))
    with pytest.raises(AssertionError, match="was cancelled after"), recorded(file):
        run_virtual(work(model, 3600))


@dataclass
class Sum:
    total: int


def test_changed_prompt_tool_schema_or_model_is_shown_alone(file):
    def ask(model, system="Be brief.\nBe kind.\nBe right.", tools=(ADD,), question="Hello"):
        return model.complete(Chain(system).user(question), tools)

    def plus(a: int, b: int = 2) -> int:
        """Add two numbers."""

    model = record(file, ask, "Hi")
    assert complaint_of(file, ask(model, system="Be brief.\nBe rude.\nBe right.")) == (
        "request 1, to openai-chat:gpt, is not in tapes/one.json. "
        "It differs from the nearest there in:\n"
        "  system (- recorded, + now)\n"
        "      Be brief.\n"
        "    - Be kind.\n"
        "    + Be rude.\n"
        "      Be right.\n"
        "If that is intended, record it with pytest --clickpen-record, "
        "or with recorded(path, record=True)."
    )
    changed = complaint_of(file, ask(model, tools=[Tool(tool(plus, name="add"))]))
    assert "tool add.parameters.properties.b.default\n    recorded: 1\n    now:      2" in changed
    assert "now:      (nothing)" in complaint_of(file, ask(model, tools=()))
    assert "now:      'Hi\\x1b'" in complaint_of(file, ask(model, question="Hi\x1b"))
    assert "now:      'anthropic:c'" in complaint_of(file, ask(load_model("anthropic:c")))
    record(file, lambda model: model.ask("Add", Sum), '{"total": 1}')
    assert "  schema." in complaint_of(file, model.ask("Add", list[Sum]))


@pytest.mark.parametrize("asked", ["Un\ncafe\u0301", "Un \ncaf\xe9", "Un\r\ncaf\xe9"])
def test_difference_that_cannot_be_seen_is_spelt_out(file, asked):
    model = record(file, lambda model: model.ask("Un\ncaf\xe9"), "Oui")
    shown = f"recorded: 'Un\\ncaf\\xe9'\n    now:      {asked!a}"
    assert shown in complaint_of(file, model.ask(asked))


def test_attachment_counts_by_its_digest_and_odd_text_survives(file):
    def ask(model, data=b"picture"):
        return model.ask(Chain().user("\udc80\r\n\x00\u2028", Image(data, "image/png")))

    model = record(file, ask, "Seen")
    with recorded(file):
        assert asyncio.run(ask(model))[0] == "Seen"
    assert "Image image/png sha256:" in complaint_of(file, ask(model, b"another"))


def test_swallowed_surplus_and_unmade_requests_all_fail(file):
    async def ask(model, times=1):
        await asyncio.gather(*(model.ask("Hi") for _ in range(times)), return_exceptions=True)

    model = record(file, ask, "Hello")
    assert "All those have been used" in complaint_of(file, ask(model, 2))
    assert "1 of the 1 requests in tapes/one.json were not" in complaint_of(file, ask(model, 0))


def test_missing_file_is_never_recorded_unasked_and_a_failed_recording_replaces_none(file):
    with FakeOpenAI("Hello", error(401)) as server:
        assert "there is no recording" in complaint_of(file, served(server).ask("Hi"))
        assert (server.connections, file.exists()) == (0, False)
        with recorded(file, record=True):
            asyncio.run(served(server).ask("Hi"))
        good = file.read_bytes()
        with pytest.raises(ModelError, match="401"), recorded(file, record=True):
            asyncio.run(served(server).ask("Hi"))
    assert file.read_bytes() == good


def test_keys_that_stray_into_a_prompt_or_reply_are_left_out(file, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", token := "tok-0123456789abcdef")
    with FakeOpenAI(f"You said {KEY}", key=KEY) as server, recorded(file, record=True):
        asyncio.run((model := served(server, api_key=KEY)).ask(f"Use {token} or {KEY}"))
    assert KEY not in file.read_text() and token not in file.read_text()
    monkeypatch.setenv("SHOP_TOKEN", token := "another-one-in-the-build")
    with recorded(file):
        assert asyncio.run(model.ask(f"Use {token} or {KEY}"))[0] == "You said ***"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_may_be_edited_and_saved_on_windows(file, encoding):
    model = record(file, lambda model: model.ask("Hi"), "Good day")
    file.write_text(file.read_text().replace("day", "evening"), encoding, newline="\r\n")
    pieces = []
    with recorded(file):
        assert asyncio.run(model.ask("Hi", on_text=pieces.append))[0] == "Good evening"
    assert pieces == ["Good ", "evening"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('  "format"', '<<<<<<< HEAD\n  "format"', "not valid JSON: .* line 3"),
        ('"recording"', '"saved run"', "is no recording"),
        ('"format": 1', '"format": 2', "has format 2"),
        ('"reply"', '"replay"', r"damaged at \['exchanges'\]\[0\]\['replay'\]"),
        ('"stop"', '"halt"', "'stop', 'length' or 'refusal'"),
        ('"messages"', '"continues": 1, "messages"', "exchange 1 continues 1"),
        ('"model"', '"modle"', "unknown key 'modle'"),
        ('"5 3"', '"5, 3"', "not lengths"),
    ],
)
def test_damaged_file_is_named(file, old, new, message):
    record(file, lambda model: model.ask("Hi"), "Good day")
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"one.json .*{message}"), recorded(file):
        pass


def test_crash_test_asks_once_for_each_reply(file):
    async def scenario(runtime):
        return (await (await runtime.spawn(agent, "2 + 1?", id="r")).result()).output

    with FakeOpenAI(Say(calls=(("plus", {"a": 2}),)), "Three.") as server:
        plus = tool(lambda a: 3, name="plus", idempotent=True)
        agent = ReAct(served(server), tools=[plus])
        for recording in (True, False):
            with recorded(file, record=recording):
                assert crash_test(scenario) == "Three."
    assert len(json.loads(file.read_text())["exchanges"]) == len(server.requests) == 2


@pytest.mark.timeout(1800)  # the first run downloads
def test_embedded_model_is_recorded_on_virtual_time_and_replayed_without_being_loaded(file):
    def calculator(expression: str) -> int:
        """Do arithmetic with + - * / and brackets."""
        left, right = expression.split("*")
        return int(left) * int(right)

    def ask(model):
        return run_virtual(run(ReAct(model, tools=[calculator]), "What is 1234 * 5678?", full=True))

    name = small_model()
    with recorded(file, record=True):
        first = ask(name)
    with recorded(file):
        assert ask(model := load_model(name)) == first
    assert first.chain[2].text == "7006652" and model._server is None


def test_settings_hosted_tools_result_files_reasoning_and_cost_are_recorded(file):
    async def work(model, choice="add", uses=1, picture=b"one"):
        remote = HostedTool({"type": "remote", "max_uses": uses, "authorization": "open sesame"})
        chain = HELLO.add(Assistant("", (ToolCall("a", "add"),)))
        chain = chain.add(ToolResult("a", "2", attachments=(Image(picture, "image/png"),)))
        reasoning = []
        with request_options(settings={"tool_choice": choice}, on_reasoning=reasoning.append):
            usage = (await model.complete(chain, [ADD, remote])).usage
        return "".join(reasoning), usage.cache_write_tokens, usage.models, usage.dollars

    with RESPONSES.fake(Say("ok", thinking="Let me see")) as server, recorded(file, record=True):
        first = asyncio.run(work(RESPONSES.model(server, price=Price(1, 2))))
    dearer = RESPONSES.model(server, price=Price(10, 20))
    with recorded(file):
        assert asyncio.run(work(dearer)) == first
    assert first[:3] == ("Let me see", 3, ("gpt",)) and first[3] > 0
    assert "open sesame" not in file.read_text("utf-8")
    assert "tool_choice" in complaint_of(file, work(dearer, choice="auto"))
    assert "max_uses" in complaint_of(file, work(dearer, uses=2))
    assert "shown" in complaint_of(file, work(dearer, picture=b"two"))


@pytest.mark.parametrize("together", [True, False])
def test_a_typed_agent_makes_the_requests_that_were_recorded(file, together):
    def ask(server, takes):
        return run_sync(
            ReAct(served(server, schema_with_tools=takes), tools=[add], output=Sum), "?"
        )

    script = ['{"total": 3}'] if together else ["Three.", '{"total": 3}']
    with FakeOpenAI(*script) as server, recorded(file, record=True):
        assert ask(server, together) == Sum(3)
    with recorded(file):
        assert ask(server, not together) == Sum(3)
    assert len(server.requests) == len(script)


def test_a_file_from_0_1_replays_though_descriptions_have_gained_lines(file):
    def ask(doc):
        def rain(town: str): ...

        rain.__doc__ = doc
        return lambda model: model.complete(HELLO, [rain])

    model, fuller = (
        record(file, ask("Rain."), "ok"),
        ask("Rain.\n\nArgs:\n  town: It.\nNote:\n  Slow."),
    )
    assert "tool rain" in complaint_of(file, fuller(model))
    contents = json.loads(file.read_text())
    del contents["full_descriptions"]
    file.write_text(json.dumps(contents))
    with recorded(file):
        assert asyncio.run(fuller(model)).message.text == "ok"
    assert "tool rain" in complaint_of(file, ask("Snow.")(model))
