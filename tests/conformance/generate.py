#!/usr/bin/env python3
"""Print random conformance scenarios, one per line, without traces.

A scenario depends only on the seed and its index. Each one draws its own mix
of features and leans on one of them, so the corpus has both simple machines
and tangled ones.
"""

import argparse
import json
import random

CONTENTS = ["x", "y", "z", "w"]
EXTERNAL = ["cast", "cast", "call", "call", "info"]
TIMERS = ["timeout", "state_timeout", "timeout:p", "timeout:q"]
FEATURES = {  # the share of scenarios that use each
    "postpone": 0.7,
    "insert": 0.7,
    "timers": 0.8,
    "zero": 0.6,
    "enter": 0.65,
    "modules": 0.4,
    "stop": 0.3,
    "illegal": 0.12,
}


def may_loop(transition, actions):
    """Whether a rule can cause more callbacks without any outside event."""
    return transition == ["repeat_state"] or any(
        a[0] in ("postpone", "next_event") or (a[0] in TIMERS and a[1] != "cancel") for a in actions
    )


class Builder:
    def __init__(self, rng):
        self.rng = rng
        self.uses = {name for name, share in FEATURES.items() if rng.random() < share}
        self.focus = rng.choice(["postpone", "insert", "timers", "zero", "enter", "modules"])
        self.uses |= {"zero", "timers", "insert"} if self.focus == "zero" else {self.focus}
        self.states = ["a", "b", "c", "d"][: rng.choice([2, 2, 3, 3, 4])]
        self.modules = ["m", "n", "o"][: rng.choice([2, 2, 3]) if "modules" in self.uses else 1]
        self.timers = rng.sample(TIMERS, rng.randint(2, 4)) if "timers" in self.uses else []
        self.limit = rng.randint(18, 45)

    def chance(self, share, feature=None):
        if feature == self.focus:
            share *= 1.8
        return (feature is None or feature in self.uses) and self.rng.random() < share

    def weighted(self, **weights):
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def content(self):
        return self.rng.choice(CONTENTS)

    def timer_action(self):
        timer = self.rng.choice(self.timers)
        zero = 16 if self.focus == "zero" else 4 if "zero" in self.uses else 0
        form = self.weighted(start=9, zero=zero, update=2 + zero / 3, cancel=1.2, infinity=1.2)
        if form == "cancel":
            return [timer, "cancel"]
        time = {"start": self.rng.randint(10, 160), "zero": 0}.get(form, form)
        return [timer, time, self.content()]

    def module_action(self, module):
        # Popping from the first module usually empties the stack, so it is rare.
        pop = 0.15 if module == self.modules[0] else 5
        verb = self.weighted(push=4, change=0.5 if module == self.modules[0] else 2.5, pop=pop)
        if verb == "pop":
            return ["pop_callback_module"]
        others = [m for m in self.modules if m != module or self.chance(0.2)]
        return [f"{verb}_callback_module", self.rng.choice(others or [module])]

    def actions(self, module, type_):
        rng, actions = self.rng, []
        entering = type_ == "enter"
        if self.timers:
            count = rng.choice([0, 0, 0, 1, 1, 2, 2]) + (self.focus in ("timers", "zero"))
            actions += [self.timer_action() for _ in range(count)]
        if type_ != "init" and self.chance(0.2):
            actions.append(["reply_held", rng.randint(10, 99)])
        # A call is postponed, answered, held or passed on: never two of them.
        if not entering and self.chance(0.27, "postpone"):
            actions.append(["postpone"])
            if self.chance(0.1):
                actions.append(["postpone", False])
        elif type_ == "call":
            fate = self.weighted(reply=5, hold=4, forward=0.7 if "insert" in self.uses else 0)
            actions.append(
                {
                    "reply": ["reply", rng.randint(10, 99)],
                    "hold": ["hold"],
                    "forward": ["next_event", "call", self.content()],
                }[fate]
            )
        if entering:
            if self.chance(0.1, "postpone"):
                actions.append(["postpone", False])
            if self.chance(0.3, "illegal"):
                illegal = [["postpone"], ["next_event", "internal", self.content()]]
                actions.append(rng.choice([*illegal, self.module_action(module)]))
        else:
            if self.chance(0.35, "insert"):
                types = ["internal"] * 8 + ["cast", "cast", "info"] + self.timers[:1]
                for _ in range(rng.choice([1, 1, 2, 2, 3])):
                    actions.append(["next_event", rng.choice(types), self.content()])
            if self.chance(0.35, "modules"):
                actions += [self.module_action(module) for _ in range(rng.choice([1, 1, 1, 2]))]
        rng.shuffle(actions)
        return actions

    def ending(self, type_):
        verb = self.weighted(stop=3, stop_and_reply=4, crash=1.5)
        if verb == "crash":
            return ["raise", "boom"], []
        replies = []
        if verb == "stop_and_reply":
            replies = [["reply_held", self.rng.randint(10, 99)] for _ in range(2)]
            if type_ == "call":
                replies.insert(self.rng.randint(0, 2), ["reply", self.rng.randint(10, 99)])
        return [verb, self.rng.choice(["normal", "shutdown", "failed"])], replies

    def transition(self, state, type_):
        if type_ != "enter":
            verb = self.weighted(next_state=6, keep_state=3.5, repeat_state=1)
            targets = [s for s in self.states if s != state or self.chance(0.3)]
            return [verb, self.rng.choice(targets)] if verb == "next_state" else [verb]
        if self.chance(0.12, "illegal"):
            return ["next_state", self.rng.choice(self.states)]
        if state != "*" and self.chance(0.15):
            return ["next_state", state]
        return ["repeat_state"] if self.chance(0.12, "enter") else ["keep_state"]

    def rule(self, module, type_):
        rng = self.rng
        state = "*" if self.chance(0.4) else rng.choice(self.states)
        content = rng.choice(self.states) if type_ == "enter" else self.content()
        if self.chance(0.65 if type_ in EXTERNAL else 0.85):
            content = "*"
        transition, actions = self.transition(state, type_), self.actions(module, type_)
        rule = {"on": [state, type_, content]}
        if type_ == "enter" and transition == ["repeat_state"]:
            rule["below"] = rng.randint(3, 12)
        elif may_loop(transition, actions) or self.chance(0.15):
            rule["below"] = rng.randint(self.limit // 2, self.limit)
        rule["do"] = transition
        return {**rule, "actions": actions} if actions else rule

    def stop_rule(self, types):
        type_ = self.rng.choice(types)
        transition, replies = self.ending(type_)
        rule = {"on": [self.rng.choice(self.states[1:]), type_, "*"], "do": transition}
        return {**rule, "actions": replies} if replies else rule

    def module(self, name):
        rng = self.rng
        state_enter = self.chance(0.8, "enter")
        size = rng.randint(6, 11) if len(self.modules) == 1 else rng.randint(4, 6)
        others = ["*"] + self.timers + ["internal"] * (2 if "insert" in self.uses else 0)
        types = ["cast", "call"] + [rng.choice(EXTERNAL + others) for _ in range(size - 2)]
        if self.chance(0.5):
            types.append("*")
        if state_enter or self.chance(0.3, "enter"):
            types += ["enter"] * rng.randint(1, 2)
        rules = [self.rule(name, type_) for type_ in types]
        # Specific rules go first, so that wildcards do not hide them.
        rules.sort(key=lambda rule: (rule["on"][1] == "*", rule["on"].count("*")))
        if "stop" in self.uses:
            rules.insert(rng.randint(len(rules) // 2, len(rules)), self.stop_rule(types))
        return {"state_enter": state_enter, "rules": rules}

    def event(self):
        return [self.rng.choice(EXTERNAL), self.content()]

    def step(self):
        form = self.weighted(event=5, batch=2, advance=3.5 if self.timers else 0.2)
        if form == "batch":
            return ["batch", [self.event() for _ in range(self.rng.randint(2, 4))]]
        return ["advance", self.rng.randint(5, 150)] if form == "advance" else self.event()

    def scenario(self, name):
        modules = {module: self.module(module) for module in self.modules}
        init = {"module": self.modules[0], "state": self.states[0]}
        if self.chance(0.55) and (actions := self.actions(self.modules[0], "init")):
            init["actions"] = actions
        script = [self.step() for _ in range(self.rng.randint(7, 13))]
        if self.timers:
            script.append(["advance", 400])
        return {"name": name, "modules": modules, "init": init, "script": script}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=int, required=True)
    args = parser.parse_args()
    for index in range(args.count):
        name = f"random_{args.seed}_{index:04d}"
        scenario = Builder(random.Random(name)).scenario(name)
        print(json.dumps(scenario, separators=(",", ":")))


if __name__ == "__main__":
    main()
