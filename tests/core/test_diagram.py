import re

from clickpen import Machine, ReAct, diagram, goto, state
from clickpen.testing import ScriptedModel
from tests.core.test_definition import Lamp, Week
from tests.machines import Probe


def lines(machine):
    return [line.strip() for line in diagram(machine).splitlines()]


def test_draws_the_declared_edges():
    assert lines(Probe()) == ["stateDiagram-v2", "[*] --> a", "a --> b", "b --> a"]


def test_draws_states_that_are_values_or_classes():
    assert {"[*] --> OFF", "ON --> Dimmed", "Dimmed --> OFF"} <= set(lines(Lamp()))


def test_draws_a_flow_inside_the_state_that_runs_it():
    class Desk(Machine):
        routes: dict

        def init(self, input):
            return goto(self.answering)

        @state(runs=["routes"])
        def answering(self, event, data): ...

    drawn = diagram(Desk({"math": ReAct(ScriptedModel()), "other": Probe(inner=Probe())}))
    assert (
        '    state "answering" as answering {\n        state "routes#91;math#93; (ReAct)"' in drawn
    )
    assert "answering_routes_math_waiting --> answering_routes_math_observing" in drawn
    assert "answering_routes_other_inner_a --> answering_routes_other_inner_b" in drawn


def test_draws_edges_between_modules():
    assert {"awake --> weekend_resting", "weekend_resting --> asleep"} <= set(lines(Week()))


def test_names_stay_text():
    names = ['a" as x\n[*] --> y', "<b>%%{init}%%", "state", "a b", "a_b", "direction LR", "é"]

    class Odd(Lamp):
        edges = dict.fromkeys(names, names)

    declared = r'state "([\w ().,\'-]|#\d+;)+" as \w+'
    for line in lines(Odd())[1:]:
        assert re.fullmatch(rf"{declared}|(\w+|\[\*\]) --> \w+", line), line
        assert "direction LR" not in line
    assert len({line.split(" --> ")[1] for line in lines(Odd()) if " --> " in line}) == len(names)
