import json
from pathlib import Path

import pytest

from tests.cli.command import clickpen, one_line

MACHINES = """
from __future__ import annotations
from dataclasses import dataclass
from decimal import Decimal
from clickpen import *

@dataclass(frozen=True)
class Order:
    price: Decimal
    count: int

class Till(Machine[Order, Order, Order]):
    def init(self, order):
        return goto(self.adding, internal(), data=order)

    @state
    def adding(self, event, order):
        print("adding")
        if order.count < 0:
            return fail("count is negative")
        return self.stop(Order(order.price / order.count, 1), emit("added"))

class Greeter(Machine[str, None, str, int]):
    greeting: str

    def init(self, name):
        return self.stop(f"{self.greeting}, {name} of {self.context + 1}")

    @state
    def never(self, event, data): ...

greeter = Greeter("Héllo")
wrapped = Notify(greeter, lambda notice: None)
"""


@pytest.fixture
def here(tmp_path):
    (tmp_path / "m.py").write_text(MACHINES, "utf-8")
    (tmp_path / "typo.py").write_text(
        MACHINES.replace("@state\n", "@state(to=['ading'])\n"), "utf-8"
    )
    (tmp_path / "broken.py").write_text("def (")
    return lambda *arguments: clickpen(*arguments, cwd=tmp_path)


def test_input_and_result_of_a_declared_type_are_json(here):
    done = here("run", "m.py:Till", '{"price": "3.00", "count": 2}')
    assert (json.loads(done.stdout), done.stderr) == (
        {"price": "1.50", "count": 1},
        "adding\nadded\n",
    )


def test_text_is_taken_as_it_is_and_the_context_as_its_type(here):
    assert here("run", "m.py:greeter", "42", "--context", "1").stdout == "Héllo, 42 of 2\n"


def test_context_is_read_as_the_type_that_a_flow_inside_a_wrapper_asks_for(here):
    done = here("run", "m.py:wrapped", "x", "--context", "1")
    assert done.stdout == "Héllo, x of 2\n"


def test_file_saved_on_windows_gives_the_same_result(here, tmp_path):
    (tmp_path / "my machines.PY").write_text(MACHINES, "utf-8-sig", newline="\r\n")
    assert here("run", "my machines.PY:greeter", "x", "--context", "1").stdout == "Héllo, x of 2\n"


def test_failure_is_reported_with_status_1(here):
    done = here("run", "m.py:Till", '{"price": 1, "count": -1}', "--json", "--id", "x")
    expected = {"id": "x", "status": "failed", "output": None, "error": "count is negative"}
    assert (done.returncode, json.loads(done.stdout)) == (1, expected)


def test_bug_in_the_users_machine_shows_its_line_and_the_transitions(here):
    done = here("run", "m.py:Till", '{"price": 1, "count": 0}')
    assert done.returncode == 1
    for part in ("order.price / order.count", "Till: init -> adding", "Till.adding crashed on"):
        assert part in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "gone.py:Till"], "there is no file gone.py"),
        (["run", "m.py:Til"], "no machine called Til; its machines are: Till, Greeter, greeter"),
        (["run", "m.py"], "write m.py:NAME"),
        (["run", "m.py:Greeter", "x"], "write `machine = Greeter(...)`"),
        (["run", "m.py:Till"], "the input is missing"),
        (["run", "m.py:Till", '{"price": 1}'], "count: Field required"),
        (["run", "m.py:Till", '{"price": 1, "count": 1, "cuont": 2}'], "cuont"),
        (["run", "m.py:greeter", "x"], "--context is missing"),
        (["graph", "typo.py:Till"], "typo.py, line 12: InvalidMachine: Till.adding declares"),
        (["graph", "broken.py:Till"], "SyntaxError: invalid syntax (broken.py, line 1)"),
    ],
)
def test_wrong_usage_gets_one_line_and_status_2(arguments, message, here):
    assert message in one_line(here(*arguments), 2)


def test_graph_draws_nested_flows_with_no_model():
    done = clickpen("graph", f"{Path(__file__).parents[2]}/examples/deadline.py:desk")
    assert done.stdout.startswith("stateDiagram-v2\n")
    assert "answering_agent_reasoning --> answering_agent_calling_tools" in done.stdout
