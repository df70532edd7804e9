"""Builds a scenario's callback modules as machines, from public names alone.

One of the corpus's milliseconds is one of our seconds, so that every deadline is exact.
"""

import math
import types
from dataclasses import dataclass

from clickpen import (
    Call,
    Caller,
    Cast,
    Crashed,
    Done,
    Enter,
    Info,
    Internal,
    InvalidTransition,
    Machine,
    Timeout,
    change_module,
    emit,
    event_timeout,
    fail,
    goto,
    keep,
    next_event,
    pop_module,
    postpone,
    push_module,
    repeat,
    reply,
    state,
    state_timeout,
    timeout,
)
from clickpen.core import InvalidAction

EVENTS = {"cast": Cast, "info": Info, "internal": Internal}
TIMERS = {"timeout": "event", "state_timeout": "state"}


@dataclass(frozen=True)
class Data:
    counter: int
    held: tuple[Caller, ...]


class Scenario:
    """`machine` runs the scenario, and `log` gets an entry for each callback as it is made."""

    def __init__(self, spec, mode):
        self.spec, self.log, self.clock = spec, [], 0
        rules = [rule for module in spec["modules"].values() for rule in module["rules"]]
        targets = [rule["do"][1] for rule in rules if rule["do"][0] == "next_state"]
        names = list(dict.fromkeys([spec["init"]["state"], *targets]))
        # With one handle_event a state may be any hashable value, so there it is a tuple.
        self.states = {n: f"s{i}" if mode == "methods" else ("in", n) for i, n in enumerate(names)}
        self.names = {ours: name for name, ours in self.states.items()}
        first = spec["init"]["module"]
        self.classes = {m: self._module(m, mode, {}) for m in spec["modules"] if m != first}
        fields = {f"module{i}": cls for i, cls in enumerate(self.classes.values())}
        body = {"__annotations__": fields, "init": lambda machine, input: self._init()}
        self.classes[first] = self._module(first, mode, body)
        self.machine = self.classes[first](*(cls() for cls in fields.values()))

    def _module(self, name, mode, body):
        states = list(self.states.values())

        def handle_event(machine, current, event, data):
            return self._handle(name, machine, current, event, data)

        def terminate(machine, outcome, current, data):
            self.log.append(["terminate", name, self.names[current], reason(outcome), data.counter])

        def method(current):
            return lambda machine, event, data: handle_event(machine, current, event, data)

        body = body | {"accepts": object, "terminate": terminate}
        body["state_enter"] = self.spec["modules"][name]["state_enter"]
        if mode == "methods":
            body |= {current: state(to=states)(method(current)) for current in states}
        else:
            body |= {"handle_event": handle_event, "edges": dict.fromkeys(states, states)}
        return types.new_class(name, (Machine[None, Data, str],), {}, lambda ns: ns.update(body))

    def _init(self):
        actions, held = self._actions(self.spec["init"], None, ())
        return goto(self.states[self.spec["init"]["state"]], *actions, data=Data(0, held))

    def _handle(self, module, machine, current, event, data):
        kind, content = self._read(event)
        caller = event.caller if isinstance(event, Call) else None
        entry = ["event", module, self.names[current], kind, content, data.counter]
        self.log.append((machine.now, entry + ([caller.id] if caller else [])))
        for rule in self.spec["modules"][module]["rules"]:
            on_state, on_kind, on_content = rule["on"]
            if (
                on_state in ("*", self.names[current])
                and (on_kind == kind or (on_kind == "*" and kind != "enter"))
                and on_content in ("*", content)
                and data.counter < rule.get("below", math.inf)
            ):
                actions, held = self._actions(rule, caller, data.held)
                return self._move(machine, rule["do"], actions, Data(data.counter + 1, held))
        return keep()

    def _read(self, event):
        match event:
            case Enter(previous):
                return "enter", self.names[previous]
            case Timeout(content, "named", name):
                return f"timeout:{name}", content
            case Timeout(content, kind):
                return {ours: name for name, ours in TIMERS.items()}[kind], content
            case Call(content) | Cast(content) | Info(content) | Internal(content):
                return type(event).__name__.lower(), content

    def _move(self, machine, do, actions, data):
        match do:
            case ["next_state", target]:
                return goto(self.states[target], *actions, data=data)
            case ["keep_state"]:
                return keep(*actions, data=data)
            case ["repeat_state"]:
                return repeat(*actions, data=data)
            case ["stop" | "stop_and_reply", "normal"]:
                return machine.stop("normal", *actions, data=data)
            case ["stop" | "stop_and_reply", why]:
                return fail(why, *actions, data=data)
            case ["raise", why]:
                raise RuntimeError(why)

    def _actions(self, owner, caller, held):
        actions = []
        for action in owner.get("actions", []):
            match action:
                case ["hold"]:
                    held = (*held, caller)
                case ["reply_held", value]:
                    actions += answer(held[0], value) if held else []
                    held = held[1:]
                case ["reply", value]:
                    actions += answer(caller, value)
                case _:
                    actions.append(self._action(action, caller))
        return actions, held

    def _action(self, action, caller):
        match action:
            case ["postpone", *yes]:
                return postpone(*yes)
            case ["next_event", "call", content]:
                return next_event(Call(content, caller))
            case ["next_event", kind, content] if kind in EVENTS:
                return next_event(EVENTS[kind](content))
            case ["next_event", kind, content] if kind in TIMERS:
                return next_event(Timeout(content, TIMERS[kind]))
            case ["next_event", kind, content]:
                return next_event(Timeout(content, "named", kind.removeprefix("timeout:")))
            case ["push_callback_module", module]:
                return push_module(self.classes[module])
            case ["change_callback_module", module]:
                return change_module(self.classes[module])
            case ["pop_callback_module"]:
                return pop_module()
            case [timer, when, *content]:
                after = {"cancel": None, "infinity": math.inf}.get(when, when)
                if timer in TIMERS:
                    return (event_timeout if timer == "timeout" else state_timeout)(after, *content)
                return timeout(timer.removeprefix("timeout:"), after, *content)

    def next_entries(self):
        """The oldest logged callback, after a clock entry if it was the first at its time."""
        entry = self.log.pop(0)
        if isinstance(entry, list):
            return [entry]
        now, entry = entry
        moved, self.clock = now != self.clock, now
        return [["clock", now], entry] if moved else [entry]

    def last_entries(self):
        """Callbacks that made no transition: one that raised or broke a rule, and terminate."""
        return [entry for _ in range(len(self.log)) for entry in self.next_entries()]


def answer(caller, value):
    # A subscriber cannot see replies, so a marker shows it their place among the transitions.
    return [reply(caller, value), emit(["reply", caller.id, value])]


def reason(outcome):
    if isinstance(outcome, Done):
        return outcome.value
    match outcome.error:
        case Crashed(error=InvalidTransition() as error) if "enter call" in str(error):
            return "bad_state_enter_return_from_state_function"
        case Crashed(error=InvalidAction() as error) if "enter call" in str(error):
            return "bad_state_enter_action_from_state_function"
        case Crashed(error=InvalidAction() as error) if "only module" in str(error):
            return "bad_action_from_state_function"
        case Crashed(error=error) | error:
            return str(error)
