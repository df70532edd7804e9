"""The replies that the explorer tries for a model: answers, calls and failures.

Requests and replies pass through the agent's pure hooks, as they do in a real run.
"""

from __future__ import annotations

import json
import random
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from clickpen.core.blueprint import MachineInfo
from clickpen.core.events import Done, Failed
from clickpen.flows.answer import Answer
from clickpen.flows.conversation import Conversation
from clickpen.flows.protocol import Outcome
from clickpen.flows.request import DetailedReply, ModelRequest, SentRequest, TypedReply
from clickpen.flows.task_kinds import first_of
from clickpen.flows.tool_loop import ToolLoop
from clickpen.injection import MemoryScope
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import Assistant, Reply, ToolCall
from clickpen.llm.output import Attempt, represent
from clickpen.testing.explorer.adversary import Adversary, Observers
from clickpen.testing.explorer.endings import (
    SAMPLE_USAGE,
    Ending,
    required_samples,
)
from clickpen.testing.explorer.user_code import is_users
from clickpen.testing.explorer.views import tool_rounds
from clickpen.testing.explorer.wording import show, show_call
from clickpen.testing.simulation import RunningTask

WALK_REPLIES = 12  # A random walk chooses among this many replies with calls.
_CALLS = "the model calls "
_CALL = re.compile(r"(?: and )?([\w-]+)(\()?")


class Replies:
    """Lists the endings of a model's task. Unless `pairs` is True, a reply has at most one call."""

    def __init__(self, observers: Observers, adversary: Adversary, *, pairs: bool) -> None:
        self._observers, self._adversary, self.pairs = observers, adversary, pairs
        self._scenario, self._runner = observers.scenario, observers.runner
        self._cache: dict[object, Any] = {}

    def of(
        self,
        member: MachineInfo,
        running: RunningTask,
        context: object,
        given: list[Ending],
        only: random.Random | str | None,
    ) -> list[Ending]:
        """`only` limits the calls to a random few, or to those that one label names."""
        endings = given or self._replies(member, running.args, only)
        return self._through_hooks(member, running, context, endings)

    def attempts(self, chain: Chain, output: Any) -> list[Ending]:
        """Return the endings of an `Answer`'s request."""
        values = self._texts() if output is str else self._samples(output, "an Answer's output")
        return _attempts(chain, values)

    def requests(self, member: MachineInfo, running: RunningTask, context: object) -> list[Chain]:
        """Return a request's chain as the agent's pure hooks would send it."""
        chain = first_of(Chain, running.args)
        sent = self._prepared(member, running, context)
        return [chain] if sent is None else [o.value[0].chain for o in sent if isinstance(o, Done)]

    def _samples(self, hint: Any, what: str) -> list[Any]:
        if id(hint) not in self._cache:
            self._cache[id(hint)] = hint, required_samples(hint, what)
        found: list[Any] = self._cache[id(hint)][1]
        return found

    def _texts(self) -> list[str]:
        """Return a model's answers. A long one takes a conversation over its `summarize_at`."""
        if "texts" not in self._cache:
            machines = (info.machine for info in self._observers.tools)
            limits = [m.summarize_at for m in machines if isinstance(m, Conversation) and m.model]
            size = max(filter(None, limits), default=0)
            self._cache["texts"] = [*self._adversary.answers, *(["Long. " * size] if size else [])]
        texts: list[str] = self._cache["texts"]
        return texts

    def _replies(self, member: MachineInfo, args: tuple[Any, ...], only: Any) -> list[Ending]:
        chain, bound = first_of(Chain, args), self._scenario.max_tool_rounds
        with_tools = next((arg for arg in reversed(args) if isinstance(arg, bool)), True)
        texts = self._texts() if with_tools else ["An answer."]
        endings = [Ending(_answer_label(t), Done(Reply(Assistant(t), SAMPLE_USAGE))) for t in texts]
        if with_tools and (bound is None or tool_rounds(chain) < bound):
            endings += self._calling(member, len(chain), only)
        unusable = {
            "the model refuses": Reply(Assistant("No."), SAMPLE_USAGE, "refusal"),
            "the model is cut off": Reply(Assistant("An ans"), SAMPLE_USAGE, "length"),
        }
        endings += [Ending(label, Done(reply), True) for label, reply in unusable.items()]
        return endings + _MODEL_ERRORS + (self._typed_replies(member.machine) if with_tools else [])

    def _calling(self, member: MachineInfo, length: int, only: Any) -> list[Ending]:
        """Return the replies with calls: each call, each ordered pair, and an unknown tool."""
        if not (calls := self._adversary.calls(member)):
            return []
        tools = self._observers.tools[member]
        plainest = {name: self._adversary.arguments(tool)[0] for name, tool in tools.items()}

        def ending(requests: Sequence[tuple[str, str]]) -> Ending:
            made = tuple(ToolCall(f"call_{length}_{n}", *call) for n, call in enumerate(requests))
            names = (n if plainest.get(n, "{}") == text else f"{n}({text})" for n, text in requests)
            story = _CALLS + " and ".join(show_call(n, json.loads(text)) for n, text in requests)
            reply = Done(Reply(Assistant(calls=made), SAMPLE_USAGE))
            return Ending(_CALLS + " and ".join(names), reply, story=story)

        unknown = [("no_such_tool", "{}")]
        if isinstance(only, str):
            named = _calls_in(only, plainest) if only.startswith(_CALLS) else None
            return [ending(named)] if named else []
        if only is not None:
            by_tool = [[call for call in calls if call[0] == name] for name in tools]
            groups = [*filter(None, by_tool), unknown]
            sizes = (1 + n % 3 // 2 for n in range(WALK_REPLIES))
            return [ending([only.choice(only.choice(groups)) for _ in range(n)]) for n in sizes]
        if (member, length) not in self._cache:
            pairs = product(calls, repeat=2) if self.pairs else ()
            self._cache[member, length] = [*map(ending, (*zip(calls), *pairs, unknown))]
        endings: list[Ending] = self._cache[member, length]
        return endings

    def _typed_replies(self, machine: object) -> list[Ending]:
        """Return the replies of a model that takes the agent's output type beside its tools."""
        if not (isinstance(machine, ToolLoop) and machine._direct):
            return []
        if (output := machine.typed_output()) is str:
            return []

        def typed(text: str, read: TypedReply) -> Done:
            return Done(DetailedReply(Assistant(text), SAMPLE_USAGE, typed=read))

        endings = [
            Ending(f"the model answers {show(v)}", typed(represent(v) or '""', TypedReply(v)))
            for v in self._samples(output, "an agent's output")
        ]
        invalid = typed("Not valid.", TypedReply(None, "a sample"))
        return [*endings, Ending("the model's reply is not valid", invalid, True)]

    def _prepared(
        self, member: MachineInfo, running: RunningTask, context: object
    ) -> list[Done | Failed] | None:
        """Return what an agent's prompt, `when` and hooks make of a request, if it has any."""
        agent, args = member.machine, running.args
        if not isinstance(agent, ToolLoop | Answer) or is_users(
            getattr(agent, running.task.method)
        ):
            return None
        is_loop, requester = isinstance(agent, ToolLoop), agent._requester
        if not (requester.hooks or (isinstance(agent, ToolLoop) and agent._toolset.hides_some)):
            return None
        tools = agent._toolset.all if isinstance(agent, ToolLoop) and args[1] else ()
        purpose: Any = "summary" if is_loop and running.task.method == "ask_summary" else "reply"
        request = ModelRequest(args[0], tools, agent.model or "", purpose=purpose)
        conditions = [tool._when.function for tool in tools if tool._when]

        def sampled(function: object) -> list[Any]:
            return ["A prompt." if function is agent.system else function in conditions or None]

        with MemoryScope(request.chain.memory):
            work = partial(requester.prepare, request, context)
            return [outcome for outcome, *_ in self._runner.outcomes(work, context, sampled)]

    def _through_hooks(
        self, member: MachineInfo, running: RunningTask, context: object, endings: list[Ending]
    ) -> list[Ending]:
        if (prepared := self._prepared(member, running, context)) is None:
            return endings
        if isinstance(outcome := prepared[0], Failed):
            return [Ending(f"a hook raises {show(outcome.error)}", outcome)]
        (request, system), requester = outcome.value, member.machine._requester  # type: ignore[attr-defined]
        sent = SentRequest(request.chain, tuple(tool.name for tool in request.tools), "", {})

        def hooked(ending: Ending) -> Ending:
            if not isinstance(reply := getattr(ending.outcome, "value", None), Reply):
                return ending
            with MemoryScope(request.chain.memory):
                work = partial(requester.review, reply, context)
                seen, *_ = next(self._runner.outcomes(work, context, lambda function: [None]))
            if isinstance(seen, Done):
                parts = seen.value.message, seen.value.usage, seen.value.finish
                seen = Done(DetailedReply(*parts, sent, system, getattr(reply, "typed", None)))
            return ending._replace(outcome=seen)

        return list(map(hooked, endings))


_MODEL_ERRORS = [
    Ending("the model is unavailable", Failed(ModelUnavailable("overloaded")), True),
    Ending("the model rejects the request", Failed(ModelError("bad request")), True),
    Ending("the model finds the chain too long", Failed(ChainTooLong("too long")), True),
]


def _answer_label(value: object) -> str:
    if isinstance(value, str) and value.startswith("Long. "):
        return "the model answers at length"
    return "the model answers" if value == "An answer." else f"the model answers {show(value)}"


def _calls_in(label: str, plainest: dict[str, str]) -> list[tuple[str, str]] | None:
    """Read the calls back from a label, such as `the model calls a and b({"n":1})`."""
    calls, at = [], len(_CALLS)
    while found := _CALL.match(label, at):
        text, at = plainest.get(found[1], "{}"), found.end()
        if found[2]:
            try:
                end = json.JSONDecoder().raw_decode(label, at)[1]
            except ValueError:
                return None
            text, at = label[at:end], end + 1
        if found[1] not in (*plainest, "no_such_tool"):
            return None
        calls.append((found[1], text))
    return calls


def _attempts(chain: Chain, values: list[Any]) -> list[Ending]:
    def attempt(reply: Reply, value: object, problem: str | None = None) -> Done:
        return Done(Attempt(chain.after(reply), reply, value, problem))

    endings = []
    for value in values:
        reply = Reply(Assistant(represent(value).strip() or json.dumps("")), SAMPLE_USAGE)
        endings.append(Ending(_answer_label(value), attempt(reply, value)))
    invalid = attempt(Reply(Assistant("Not valid."), SAMPLE_USAGE), None, "a sample")
    refusal = attempt(Reply(Assistant("No."), SAMPLE_USAGE, "refusal"), None, "it was a refusal")
    endings.append(Ending("the model's reply is not valid", invalid, True))
    endings.append(Ending("the model refuses", refusal, True))
    return endings + _MODEL_ERRORS


def summaries(chain: Chain, keep: int) -> list[Ending]:
    start = Chain(chain.system, memory=chain.memory).note("A summary.")
    kept = [m if len(m.text) < 1_000 else replace(m, text="Long.") for m in chain.last(keep)]
    summarised = Done(Outcome(None, start.add(*kept) if chain else chain, SAMPLE_USAGE))
    return [Ending("the model summarises", summarised), _MODEL_ERRORS[0]]
