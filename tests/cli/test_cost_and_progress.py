"""Cost, attachments and the kinds of progress, in the command."""

from pathlib import Path

import pytest

from clickpen import Chain
from clickpen.cli.output import error_line
from clickpen.flows import ReplyCutOff
from clickpen.llm import Usage
from tests.cli.command import posix, terminal
from tests.streamer import ANSWER, PICTURE_DATA


@pytest.fixture
def target(tmp_path):
    source = (Path(__file__).parents[1] / "streamer.py").read_text("utf-8")
    (tmp_path / "camera.py").write_text(f"{source}\nagent = streamer()\n", "utf-8")
    return f"{tmp_path / 'camera.py'}:agent"


def test_show_has_the_cost_and_what_was_sent(cli, target):
    assert "screen.png" in cli("run", target, "Where?", "--store", "runs.db", "--id", "a").stderr
    text, shown = cli("show", "a").stdout, cli("show", "a", "--json")
    assert "Usage: 2 requests, 200,000 tokens in, 10 out" in text
    assert "Cost: $0.20 (Thinker)" in text and "screen.png" in text
    assert "sent with model Thinker; tools: screenshot; temperature=0.25" in text
    assert shown.json["output"]["usage"]["dollars"] == 0.2
    assert PICTURE_DATA not in text + shown.stdout
    early = cli("show", "a", "--step", 2).stdout
    assert "Sent for step 2\n  system: Be brief.\n  user: Where?" in early
    assert "Cost: $0.10" in early


@posix
def test_a_terminal_shows_reasoning_and_progress_on_lines_of_their_own(target):
    with terminal("run", target, "Where?") as screen:
        screen.expect("(thinking) Let me see.\r\n")
        screen.expect("~ {'percent': 50}")
        screen.expect(f"(thinking) Let me see.\r\n{ANSWER}")


def test_more_turns_are_not_advised_for_replies_that_are_cut_off():
    assert error_line(ReplyCutOff("raise max_tokens", Chain(), Usage())) == "raise max_tokens"
