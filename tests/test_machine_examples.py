"""The examples that need no model, each run as a script and checked by what it prints."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def printed(capsys, caplog):
    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        out, err = capsys.readouterr()
        assert (err, caplog.text) == ("", "")
        return [" ".join(line.split()) for line in out.splitlines()]

    return run


def test_pen_clicks_writes_and_refills_by_state(printed):
    assert printed("click_pen.py") == [
        "retracted write refused: click first",
        "retracted click the tip comes out",
        "extended write a fine line, 1 left",
        "extended write a fine line, 0 left",
        "extended write refused: out of ink",
        "extended refill refused: not with the tip out",
        "extended click the tip goes in",
        "retracted refill full again",
        "retracted click the tip comes out",
        "extended write a fine line, 1 left",
    ]


def test_early_questions_wait_for_coffee_and_a_broken_machine_is_a_crash(printed):
    start = [
        "asked: Review my patch?",
        "asked: Lunch at noon?",
        "init -> unpacking",
        "Internal('unpack_bag') -> waiting_for_coffee",
    ]
    assert printed("morning_routine.py") == [
        "Monday",
        *start,
        "Done(make_coffee) -> drinking",
        "Timeout(state) -> working",
        "answered: Review my patch? Sure, you are number 1.",
        "answered: Lunch at noon? Sure, you are number 2.",
        "Tuesday",
        *start,
        "crashed in waiting_for_coffee: the coffee machine is broken",
        "no answer: Review my patch?",
        "no answer: Lunch at noon?",
    ]


def test_each_day_gets_its_module_until_the_alarm_and_all_share_the_data(printed):
    weekday = ["working, alarm: up at once", "back to waking"]
    weekend = ["relaxing, alarm: up, with a groan", "back to waking"]
    assert printed("weekday_weekend.py") == [
        *("Friday: a weekday", "working, plans: earn 3 coins, to have 3", *weekday),
        *("Saturday: weekend!", "relaxing, plans: spend 2 coins, to have 1", *weekend),
        *("Sunday: weekend!", "relaxing, plans: a walk, which is free", *weekend),
        *("Monday: a weekday", "working, plans: earn 3 coins, to have 4", *weekday),
    ]


def test_scraper_restarts_alone_and_then_with_its_branch_but_never_the_archive(printed, caplog):
    caplog.set_level("NOTSET", "clickpen")  # so that the level which the example sets is undone
    crash = ["the caller gets NotRunning", "scraper crashes: cannot parse the page"]
    back = ["scraper starts", "got news, page 1 of this life"]
    assert printed("supervised.py") == [
        *("Start, in order", "archive starts", "browser starts", "scraper starts"),
        *("got home, page 1 of this life", "got about, page 2 of this life"),
        *("A crash, and a restart", *crash, "restarting scraper, after Crashed", *back),
        *("One crash too many, and an escalation", *crash, "browser stops"),
        *("restarting crawler, after TooManyRestarts", "browser starts", *back),
        *("Shutdown, in reverse", "scraper stops", "browser stops", "archive stops"),
    ]


def test_agent_takes_every_edge_is_refused_once_and_never_sleeps(printed):
    start = ["IDLE + USER_INPUT -> LISTENING", "LISTENING + USER_INPUT -> PROCESSING"]
    lines = printed("agent_table.py")
    assert lines[: lines.index("stateDiagram-v2")] == [
        "A turn that goes well:",
        *start,
        "PROCESSING + COMPLETE -> RESPONDING",
        "RESPONDING + COMPLETE -> IDLE",
        "A turn that fails:",
        *start,
        "PROCESSING + ERROR -> ERROR",
        "refused: State.ERROR does not allow Event.USER_INPUT: it allows Event.RESET",
        "ERROR + RESET -> IDLE",
        "Unreachable: SLEEPING",
        "",
    ]
