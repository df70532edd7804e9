"""The report's last lines: how far the search went, and what it assumes."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from clickpen.flows.conversation import Conversation
from clickpen.testing.explorer.adversary import Adversary, Observers
from clickpen.testing.explorer.samples import MAX_COMBINATIONS
from clickpen.testing.explorer.search import Search
from clickpen.testing.explorer.user_code import name_in_words
from clickpen.testing.explorer.wording import plural, printable


def summary(
    search: Search | None, findings: int, given: bool, undecided: int, walks: int, has_tools: bool
) -> list[str]:
    found = plural(findings, "finding") if findings else "Nothing found"
    if search is None or search.cut == "findings":
        return [f"{found}. The search stopped there."]
    scenario, since = search.checker.scenario, " after the given steps" if given else ""
    size = f"{plural(len(search.flags), 'situation')}, {plural(search.checker.steps, 'step')}"
    messages = scenario.max_messages if search.choices.has_messages else 0
    limits = f"{plural(messages, 'message')}, {plural(scenario.max_failures, 'failure')}"
    limits += f" and {plural(scenario.max_restarts, 'restart')}"
    if search.cut:
        bound = f"{search.cut}={getattr(scenario, search.cut):,}"
        depth = plural(max(0, search.depth - 1), "step")
        lines = [
            f"{found}, but the search is NOT complete: {bound} cut it ({size}).",
            f"It tried every ordering of up to {depth}{since}, with up to {limits}.",
        ]
        if "chain" in search.checker.precision.exact and scenario.max_tool_rounds is None:
            lines.append(
                "Your code reads the chain, which has no end: use past or max_tool_rounds=."
            )
    else:
        lines = [
            f"{found}. The search is complete: every ordering{since} with up to {limits} ({size})."
        ]
    if has_tools and not (findings or search.checker.rules or scenario.invariants):
        lines.append("No rule or invariant was given, so nothing was checked of what tools may do.")
    if undecided:
        lines.append(f"For {plural(undecided, 'situation')}, a way to an end was not decided.")
    if walks:
        lines.append(f"{plural(walks, 'random walk')} went beyond that (seed={scenario.seed}).")
    return lines


def assumptions(observers: Observers, adversary: Adversary, search: Search) -> Iterator[str]:
    scenario, runner, rules = observers.scenario, observers.runner, search.checker.rules
    tools = {name: tool for each in observers.tools.values() for name, tool in each.items()}
    given = [name for name in ("input", "context", "calls") if not scenario.is_sampled(name)]
    given = ["messages" if name == "calls" else name for name in given] + sorted(scenario.outcomes)
    yours = f", or those that you gave for {_listed(given)}" if given else ""
    yield f"inputs, messages and what tasks return or raise are samples of their types{yours}"
    if observers.exist:
        yield (
            f"a result, a context or a memory has at most {MAX_COMBINATIONS} samples, and the "
            "fields of a result vary one at a time"
        )
    if search.choices.has_messages:
        yield f"the run gets at most {plural(scenario.max_messages, 'message')} from outside"
    if tools:
        most = "two calls" if search.choices.outcomes.replies.pairs else "one call"
        rounds = scenario.max_tool_rounds
        bound = "" if rounds is None else f", and {plural(rounds, 'reply')} to a question have any"
        yield f"a reply has at most {most}{bound}".replace("replys", "replies")
        counts = {name: len(adversary.arguments(tool)) for name, tool in tools.items()}
        varied = _listed(f"{count} for {name}" for name, count in counts.items() if count > 1)
        if varied:
            yield (
                f"arguments are samples ({varied}): those that you gave, or each choice, bound and "
                f"constant with its neighbours, one at a time above {MAX_COMBINATIONS} "
                "combinations, and any others that were found to change a verdict"
            )
    yield "a task or tool that is marked idempotent really is"
    if runner.sampled:
        names = _listed(map(_function_name, runner.sampled.values()))
        yield (
            "these functions may do I/O, so they did not run. They may give any verdict, but "
            f"change nothing: {names}. To run one, list it in pure=[...]"
        )
    if runner.ran:
        names = _listed(map(_function_name, runner.ran.values()))
        yield f"these functions, which really ran, depend only on their arguments: {names}"
    if rules and rules.free:
        yield (
            "a Guardrail enforces its rules. The search let these give any verdict after any "
            f"past, and only the walks really ran them: {_listed(r.name for r in rules.free)}"
        )
    machines = [info.machine for info in observers.tools]
    if "contracts" not in search.checker.precision.exact:
        if any(isinstance(machine, Conversation) for machine in machines):
            yield "a message that a Conversation would only queue may as well come after the turn"
        if search.choices.unseen:
            yield "a Notify's retries and reminders change nothing else"
    if any(getattr(m, "summarize_at", None) for m in machines if not isinstance(m, Conversation)):
        yield "an agent summarises only on ChainTooLong, or if short samples reach summarize_at"


def listing(assumed: list[str]) -> list[str]:
    indents = {"initial_indent": "  - ", "subsequent_indent": "    "}
    lines = [textwrap.fill(printable(line), 100, **indents) for line in assumed]  # type: ignore[arg-type]
    return ["It assumes that:", *lines] if lines else []


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _function_name(function: object) -> str:
    name = name_in_words(function)
    return f"the lambda {name}" if name.startswith("at line") else name
