from pathlib import Path

import pytest

from clickpen import Question
from clickpen.cli.terminal import format_question
from tests.cli.command import hear, posix, started, terminal
from tests.fake_openai import FakeOpenAI, calls

KEPT = "--store", "runs.db", "--id", "a"


def test_a_question_ends_the_command_and_only_a_fitting_answer_continues_it(cli):
    command = "run", "shop.py:painter", "choose Walls", *KEPT
    done = cli(*command, "--json")
    (question,) = done.json["questions"]
    assert (done.returncode, done.json["status"], done.json["waiting"]) == (3, "waiting", [])
    assert (question["text"], question["schema"]["enum"]) == ("Walls?", ["red", "blue"])
    assert "`clickpen answer a TEXT --store runs.db`" in done.stderr
    assert "Walls?" in cli("runs").stdout
    assert "choose asks: Walls? [red / blue]" in cli("show", "a").stdout
    for wrong, status, why in [
        (("answer", "a", "green"), 2, "one of: red, blue. The question still waits"),
        (("answer", "a", " "), 2, "empty"),
        (("answer", "a"), 2, "either"),
        (("answer", "a", "red", "--decline"), 2, "either"),
        (("answer", "a", "red", "--question", "other"), 1, "'other' is not waiting"),
        (("approve", "a"), 1, "use `answer`"),
    ]:
        refused = cli(*wrong)
        assert refused.returncode == status and why in refused.stderr
    assert cli("runs", "--json").json["output"][0]["questions"] == [question]
    assert cli("answer", "a", "Blue", "--by", "mo").stdout == "answered: Walls?\n"
    assert cli("answer", "a", "red").returncode == 1
    assert cli(*command).stdout == "blue\n"
    assert "'blue'" in (shown := cli("show", "a").stdout) and "'mo'" in shown


def test_one_of_several_questions_is_named_and_may_be_declined(cli):
    command = "run", "shop.py:painter", "choose Walls Doors", *KEPT
    walls, doors = cli(*command, "--json").json["questions"]
    assert "choose one with --question" in cli("answer", "a", "red").stderr
    assert cli("answer", "a", "red", "--question", walls["key"]).returncode == 0
    assert cli("answer", "a", "--decline", "--question", doors["id"]).returncode == 0
    assert "declined to answer" in cli(*command).stdout


def test_an_approval_cannot_be_answered(cli, ledger):
    cli("run", "shop.py:agent", "refund 200", *KEPT)
    refused = cli("answer", "a", "yes")
    assert (refused.returncode, ledger()) == (1, []) and "`approve` or `deny`" in refused.stderr


def test_the_next_line_of_a_chat_answers_and_a_bad_one_stops_the_input(cli):
    done = cli("chat", "shop.py:team", input="Hi\nchoose Doors\n/decline\n")
    assert done.returncode == 0 and done.stdout.endswith("The user declined to answer.\n")
    assert "* door is speaking" in done.stderr and "* painter takes over from door" in done.stderr
    command = "chat", "shop.py:painter", *KEPT
    done = cli(*command, input="choose Walls\nRED\nchoose Doors\ngreen\nblue\n")
    assert (done.returncode, done.stdout) == (3, "red\n")
    assert "? Doors? [red / blue]" in done.stderr and "up to line 3," in done.stderr
    assert cli(*command, input="blue\n").stdout == "blue\n"


def test_ask_takes_a_file_that_imports_ask_user(cli):
    Path("asking.py").write_text("from clickpen import ask_user\n")
    with FakeOpenAI(calls(("ask_user", {"question": "Who?\x1b[2J"})), "Hello.") as server:
        model = "--model", "openai-chat:fake", "--base-url", server.url
        command = "ask", "Greet me", "--tools", "asking.py", *model, *KEPT
        done = cli(*command)
        assert done.returncode == 3 and "Who?" in done.stderr and "\x1b" not in done.stderr
        cli("answer", "a", "Ada")
        assert cli(*command).stdout == "Hello.\n"


@posix
def test_a_terminal_prompts_until_the_answer_fits_and_a_worker_announces_questions(cli):
    with terminal("run", "shop.py:painter", "choose Walls Doors", *KEPT) as user:
        user.expect("? Walls? [red / blue]")
        user.expect("for later)> ", "green\n")
        user.expect("answer with one of: red, blue")
        user.expect("for later)> ", "red\n")
        user.expect("? Doors?")
        user.expect("for later)> ", "\x04")
        user.expect("clickpen answer a TEXT")
        assert user.process.wait() == 3
    assert [q["text"] for q in cli("show", "a", "--json").json["output"]["questions"]] == ["Doors?"]
    cli("chat", "shop.py:studio", "--store", "runs.db", "--id", "b")
    with started("worker", "shop.py:studio") as worker:
        cli("send", "b", "choose Floors")
        hear(worker, "b: choose asks: Floors? [red / blue]")


@pytest.mark.parametrize(
    ("schema", "hint"),
    [
        ({"type": "integer"}, "a whole number"),
        ({"type": "number"}, "a number"),
        ({"type": "number", "minimum": 1}, 'JSON that fits {"type": "number", "minimum": 1}'),
    ],
)
def test_a_question_says_what_answer_it_takes(schema, hint):
    asked = Question("a~1", "ask", "How many?", schema, "", "", (), 0)
    assert format_question(asked) == f"How many? [{hint}]"
