import contextlib
import json
import os
import signal
import subprocess

import pytest

from tests.cli.command import COMMAND, clickpen, environment, one_line, posix
from tests.fake_openai import FakeOpenAI, calls, error
from tests.llm.test_local_fixtures import small_model

MULTIPLY = calls(("calculator", {"expression": "1234 * 5678"}))
TOOLS = """
import asyncio, time
from clickpen import tool
from neighbour import GREETING

print("loading")

@tool
def greet(name: str) -> str:
    print("greeting")
    return f"{GREETING}, {name}"

@tool
def hang() -> None:
    print("hanging", flush=True)
    time.sleep(3600)

@tool
async def hang_aside() -> None:
    await asyncio.to_thread(time.sleep, 3600)

def unmarked(): ...
"""


def asking(server):
    return ["ask", "Well?", "--model", "openai-chat:fake", "--base-url", server.url]


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "neighbour.py").write_text("GREETING = 'Hello'")
    (tmp_path / "tools.py").write_text(TOOLS)
    return tmp_path / "tools.py"


@pytest.mark.timeout(3600)  # the first run downloads
def test_embedded_model_answers_by_calling_the_calculator():
    done = clickpen("ask", "What is 1234 * 5678?", CLICKPEN_MODEL=small_model())
    assert "> calculator(" in done.stderr and "< 7006652" in done.stderr
    assert (done.returncode, "7006652" in done.stdout.replace(",", "")) == (0, True)


def test_piped_output_is_the_answer_alone():
    with FakeOpenAI(MULTIPLY, "It is [b]7006652[/b] ✓") as server:
        done = clickpen(*asking(server))
    assert (done.returncode, done.stdout) == (0, "It is [b]7006652[/b] ✓\n")
    assert done.stderr == '> calculator({"expression": "1234 * 5678"})\n< 7006652\n'
    assert [t["function"]["name"] for t in server.requests[0]["tools"]] == ["calculator", "clock"]


def test_tools_file_replaces_the_built_in_ones_and_a_hung_one_times_out(tools):
    with FakeOpenAI(
        calls(("greet", {"name": "you"}), ("hang", {}), ("hang_aside", {})), "Done."
    ) as server:
        done = clickpen(*asking(server), "--tools", tools, "--tool-timeout", 1, "--json", "--id", 7)
    assert json.loads(done.stdout) == {
        "id": "7",
        "status": "done",
        "output": "Done.",
        "error": None,
    }
    offered = [t["function"]["name"] for t in server.requests[0]["tools"]]
    assert offered == ["greet", "hang", "hang_aside"]
    greeted, hung, _ = (message["content"] for message in server.requests[1]["messages"][-3:])
    assert greeted == "Hello, you" and "outcome is unknown" in hung


def test_turn_limit_fails_with_status_1():
    with FakeOpenAI(*[MULTIPLY] * 5) as server:
        done = clickpen(*asking(server), "--max-turns", 2, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["status"], len(server.requests)) == (1, "failed", 2)
    assert "limit of 2 turns" in report["error"] and "--max-turns" in report["error"]


def test_transient_errors_are_retried_in_one_layer_only():
    with FakeOpenAI(*[error(503, "overloaded")] * 20) as server:
        assert "overloaded" in one_line(clickpen(*asking(server)), 1)
    assert len(server.requests) == 4


def test_bad_key_fails_at_once_and_is_not_shown():
    with FakeOpenAI("never", key="right") as server:
        line = one_line(clickpen(*asking(server), OPENAI_API_KEY="sk-wrong-key-1234"), 1)
    assert "key" in line and "sk-wrong" not in line
    assert len(server.requests) == 1


def test_unreachable_server_gets_one_line():
    with FakeOpenAI() as server:
        pass
    assert server.url in one_line(clickpen(*asking(server)), 1)


def test_missing_key_gets_one_line():
    assert "OPENAI_API_KEY" in one_line(clickpen("ask", "Hi", "--model", "openai-chat:x"), 1)


@pytest.mark.parametrize(("model", "module"), [("local", "xllamacpp"), ("openai-chat:x", "openai")])
def test_missing_extra_gets_one_line(model, module, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    done = clickpen("ask", "Hi", "--model", model, PYTHONPATH=str(tmp_path))
    assert f"[{model.partition('-')[0]}]" in one_line(done, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "--tools", "nowhere.py"], "there is no file nowhere.py"),
        (["Hi", "--tools", "neighbour.py"], "mark functions with @tool"),
        (["Hi", "--model", "gpt-4"], "unknown model 'gpt-4': use openai:NAME, openai-chat:NAME"),
        (["Hi", "--tool-timeout", "0"], "above 0"),
        ([" "], "the question is empty"),
    ],
)
def test_wrong_usage_gets_one_line_and_status_2(arguments, message, tools):
    assert message in one_line(clickpen("ask", *arguments, cwd=tools.parent), 2)


@posix
def test_ctrl_c_exits_cleanly_while_a_tool_hangs(tools):
    with FakeOpenAI(calls(("hang", {}))) as server:
        command = [*COMMAND, *asking(server), "--tools", tools]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, **pipes, text=True, env=environment()) as process:
            assert any("hanging" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            out, err = process.stdout.read(), process.stderr.read()
    assert (process.returncode, out) == (130, "")
    assert err.endswith("clickpen: interrupted\n") and "Traceback" not in err


@posix
def test_terminal_shows_states_calls_and_text_once_and_obeys_no_escape_codes():
    ours, theirs = os.openpty()
    with FakeOpenAI(MULTIPLY, "It is 7006652.\x1b]0;title\x07") as server:
        env, screen = environment(TERM="dumb"), b""
        with subprocess.Popen([*COMMAND, *asking(server)], stdout=theirs, stderr=theirs, env=env):
            os.close(theirs)
            with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO
                while piece := os.read(ours, 4096):
                    screen += piece
    os.close(ours)
    assert screen.decode().splitlines() == [
        "[reasoning]",
        "[calling_tools]",
        "[waiting]",
        '> calculator({"expression": "1234 * 5678"})',
        "< 7006652",
        "[observing]",
        "[reasoning]",
        r"It is 7006652.\x1b]0;title\x07",
        "[observing]",
        "[done]",
    ]
