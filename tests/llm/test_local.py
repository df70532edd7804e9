"""The embedded model, for real: llama.cpp and SmolLM2-360M over HTTP."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

import pytest

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.local import Prompt
from clickpen.llm.messages import ToolResult
from clickpen.llm.model import request_options
from clickpen.llm.names import load_model
from clickpen.llm.tools import Tool
from tests.fake_openai import FakeOpenAI
from tests.llm.test_local_fixtures import SMALL, small_model

pytestmark = [pytest.mark.real_time, pytest.mark.timeout(1800)]  # the first run downloads

QUESTION = Chain().user("What is 1234 * 5678?")


@pytest.fixture
def name():
    return small_model()


@pytest.fixture
def weights(name):
    from clickpen.llm.local.files import locate

    return locate(SMALL)


def calculator(expression: str) -> int:
    """Do arithmetic with + - * / and brackets."""
    left, right = expression.split("*")
    return int(left) * int(right)


def clock(timezone: str | None = None) -> str:
    """The current date and time."""
    raise AssertionError("the model has no reason to look at the clock")


async def test_the_model_calls_the_calculator_and_answers_with_its_result(name):
    model, tools, pieces = load_model(name), [Tool(calculator), Tool(clock)], []
    first = await model.complete(QUESTION, tools, on_text=pieces.append)
    (call,) = first.message.calls
    assert call.name == "calculator"
    chain = QUESTION.add(first.message, ToolResult(call.id, await tools[0].run(call.arguments)))
    second = await model.complete(chain, tools, on_text=pieces.append)
    assert "7006652" in second.message.text.replace(",", "")
    assert len(pieces) > 1
    assert "".join(pieces) == second.message.text
    assert "{" not in second.message.text
    assert second.usage.input_tokens > second.usage.cached_tokens > 0


async def test_with_no_tools_it_is_plain_chat(name):
    reply = await load_model(name).complete(Chain().user("What is the capital of France?"))
    assert "Paris" in reply.message.text
    assert reply.usage.input_tokens < 50


async def test_a_long_reply_is_cut_off_and_marked(name):
    reply = await load_model(name, max_tokens=3).complete(Chain().user("Tell me a story."))
    assert (reply.finish, reply.usage.output_tokens) == ("length", 3)


@dataclass
class Pizza:
    size: Literal["small", "large"]
    slices: int


async def test_arguments_follow_a_schema_with_definitions(name):
    def order(pizza: Pizza, note: str | None = None) -> None:
        """Order a pizza."""

    def paint(pizza) -> None:
        """Paint a picture."""

    paint.__annotations__["pizza"] = dataclass(type("Pizza", (), {"__annotations__": {"x": int}}))
    tools = [Tool(order), Tool(paint)]
    chain = Chain().user("Order a large pizza in 8 slices.")
    prompt = Prompt('Always reply {"tool": "order", "arguments": ...}')
    (call,) = (await load_model(name, prompt=prompt).complete(chain, tools)).message.calls
    assert isinstance(tools[0].validate(call.arguments)["pizza"], Pizza)


TEMPLATE = """\
{%- if tools %}<|im_start|>system
You can call these tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call one like this:
<tool_call>
{"name": NAME, "arguments": ARGUMENTS}
</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role | replace("tool", "user") }}
{% if message.role == "tool" %}The tool says: {% endif %}{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def copy_with_template(weights, target, template):
    """The template is padded with a comment, so that the tensors stay aligned to 32 bytes."""
    with weights.open("rb") as old, target.open("wb") as new:
        head = old.read(8 << 20)
        start = head.index(b"tokenizer.chat_template") + len(b"tokenizer.chat_template") + 4
        length = int.from_bytes(head[start : start + 8], "little")
        text = ("{#" + " " * ((length - len(template) - 4) % 32) + "#}" + template).encode()
        new.write(
            head[:start] + len(text).to_bytes(8, "little") + text + head[start + 8 + length :]
        )
        shutil.copyfileobj(old, new)


async def test_a_template_with_tools_gets_native_calls(weights, tmp_path):
    path = tmp_path / "native.gguf"
    copy_with_template(weights, path, TEMPLATE)
    unused, tool = Prompt("word " * 10_000), Tool(calculator)  # it would not fit the context
    # These weights never learnt to call tools, so they need the push.
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 100}
    eager = load_model(f"local:{path}", prompt=unused, **forced)
    first = await eager.complete(QUESTION, [tool])
    (call,) = first.message.calls
    assert (call.name, list(json.loads(call.arguments))) == ("calculator", ["expression"])

    unwilling = load_model(f"local:{path}", **forced | {"tool_choice": "none"})
    with request_options(settings={"tool_choice": "calculator"}):
        named = await unwilling.complete(QUESTION, [Tool(clock), tool])
    assert {call.name for call in named.message.calls} == {"calculator"}
    assert named.usage.input_tokens == first.usage.input_tokens  # The clock was not offered.

    chain = QUESTION.add(first.message, ToolResult(call.id, "7006652"))
    second = await load_model(f"local:{path}", tool_choice="none").complete(chain, [tool])
    assert "7006652" in second.message.text.replace(",", "")
    eager._server.stop()
    path.unlink()


async def test_a_chain_beyond_the_context_size_is_refused(name):
    with pytest.raises(ChainTooLong, match=r"8192 tokens.*shorten the chain"):
        await load_model(name).complete(Chain().user("word " * 9000))


@pytest.mark.parametrize("kept", [0, 10, 100_000, 20_000_000])
def test_a_truncated_file_is_one_line_and_nothing_on_the_terminal(weights, tmp_path, capfd, kept):
    with weights.open("rb") as file:
        (tmp_path / "cut.gguf").write_bytes(file.read(kept))
    with pytest.raises(ModelError, match=r"^[^\n]*cut\.gguf[^\n]*GGUF file[^\n]*$"):
        load_model(f"local:{tmp_path}/cut.gguf").prepare()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("source", ["missing.gguf", "models/missing.gguf", "./a/b/c.gguf", "smol"])
def test_a_missing_file_is_reported(name, source):
    with pytest.raises(ModelError, match="there is no model file"):
        load_model(f"local:{source}").prepare()


async def test_models_of_one_file_share_a_server_that_wants_its_key(name, weights):
    one, other = load_model(name), load_model(f"local:{weights}", temperature=1)
    await asyncio.gather(asyncio.to_thread(one.prepare), asyncio.to_thread(other.prepare))
    assert one._server is other._server
    assert urlsplit(one._server.address).hostname == "127.0.0.1"
    stranger = load_model("openai-chat:m", base_url=f"{one._server.address}/v1", api_key="guess")
    with pytest.raises(ModelError, match="answered 401"):
        await stranger.complete(QUESTION)


async def test_a_server_that_dies_is_reported_and_started_again(name):
    model = load_model(name, max_tokens=50)

    def kill(text):
        model._server.process.kill()

    with pytest.raises(ModelUnavailable, match=r"the server of .* stopped"):
        await model.complete(Chain().user("Tell me a story."), on_text=kill)
    assert (await model.complete(Chain().user("Say hi."))).message.text


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("ending", ["Ctrl-C", "kill"])
def test_a_program_is_quiet_uses_no_proxy_and_takes_its_server_with_it(name, ending):
    program = f"""
import asyncio
from clickpen.llm.chain import Chain
from clickpen.llm.names import load_model
model = load_model({name!r}, ignore_eos=True)
try:
    say = lambda _: print(model._server.address, flush=True)
    asyncio.run(model.complete(Chain().user("Tell me a story."), on_text=say))
except KeyboardInterrupt:
    raise SystemExit(130)
"""
    with FakeOpenAI() as proxy:
        proxies = {f"{scheme}_proxy": proxy.url[:-3] for scheme in ("http", "https", "all")}
        with subprocess.Popen(
            [sys.executable, "-W", "error", "-c", program],
            env=os.environ | proxies | {"no_proxy": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            address = urlsplit(process.stdout.readline().strip())
            with socket.create_connection((address.hostname, address.port), timeout=30) as idle:
                process.send_signal(signal.SIGINT if ending == "Ctrl-C" else signal.SIGKILL)
                assert process.communicate()[1] == ""
                with suppress(ConnectionResetError):
                    idle.recv(1)  # returns when the server has gone
    assert process.returncode == (130 if ending == "Ctrl-C" else -signal.SIGKILL)
    assert proxy.connections == 0
    with pytest.raises(ConnectionError):
        for _ in range(100):  # a process that dies closes its sockets one by one
            socket.create_connection((address.hostname, address.port)).close()
            time.sleep(0.05)
