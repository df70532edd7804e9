"""Guardrail: checking_input -> working -> checking_output, and back to working to correct.

Nothing goes ahead of its check. The flow gets input only after it has passed, be it at the start or
mid-turn, and a tool starts only after its call has. With output checks the flow is muted, since a
draft or a tool's result has not been checked, and the text is published once it has passed. A check
that raises fails the run.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import takewhile
from operator import is_
from typing import Any, Literal, TypeAlias

from clickpen.core.actions import consult, delegate, refuse, reply, task
from clickpen.core.errors import Failure, altered
from clickpen.core.events import Call, Done, Event
from clickpen.core.machine import AnyMachine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.snapshot import SEPARATOR
from clickpen.core.states import state
from clickpen.flows.agent import Agent, as_chain, check_flow, input_for
from clickpen.flows.protocol import AfterModel, BeforeTool, Outcome, Steering
from clickpen.functions import apply, context_of
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelRefused
from clickpen.llm.messages import Assistant, Message, ToolCall, Usage, User
from clickpen.llm.output import InvalidOutput, represent
from clickpen.llm.reading import fill


@dataclass(frozen=True)
class Rewrite:
    """A check's verdict: go on with this instead. For a tool call, it is the new arguments."""

    value: Any


@dataclass(frozen=True)
class Block:
    """A check's verdict: end the run with `Blocked`."""

    reason: str


@dataclass(frozen=True)
class SendBack:
    """A check's verdict: tell the model what is wrong, and have it try again."""

    feedback: str


Verdict: TypeAlias = Rewrite | Block | SendBack | None
Stage: TypeAlias = Literal["input", "output", "tool"]


class Blocked(Failure):
    """A check stopped the run, at the `stage` of its input, its output or a tool call."""

    def __init__(self, stage: Stage, reason: str) -> None:
        super().__init__(f"the {'tool call' if stage == 'tool' else stage} was blocked: {reason}")
        self.stage, self.reason = stage, reason


@dataclass(frozen=True)
class Guarding(Outcome[Any]):
    asked: Chain | None = None  # the input, once it has passed
    corrected: int = 0
    waiting: dict[str, BeforeTool | Steering] = field(default_factory=dict)


class Guardrail(Agent[str | Chain, Guarding, Any]):
    """Runs a flow between checks: functions that give None to pass, or a verdict."""

    initial = ("checking_input",)
    leading = "working"
    answers = BeforeTool | AfterModel | Steering
    raises = Agent.raises | Blocked

    flow: AnyMachine
    _: KW_ONLY
    input: Sequence[Callable[..., Any]] = ()
    output: Sequence[Callable[..., Any]] = ()
    tools: Sequence[Callable[..., Any]] = ()
    corrections: int = 2
    correction: str = "That answer cannot be given: {feedback} Answer again."

    def __post_init__(self) -> None:
        check_flow(self.flow, "a Guardrail's flow")
        for name in ("input", "output", "tools"):
            checks = getattr(self, name)
            checks = tuple(checks) if isinstance(checks, Iterable) else (None,)
            if not all(map(callable, checks)):
                raise TypeError(f"a Guardrail's {name} is a list of functions: {name}=[check]")
            object.__setattr__(self, name, checks)

    def init(self, input: str | Chain) -> Next[Guarding]:
        chain = as_chain(input)
        check = task(self.check_input, chain, idempotent=True)
        return goto(self.checking_input, check, data=Guarding(None, chain, Usage()))

    @state(to=["working"])
    def checking_input(self, event: Event, data: Guarding) -> Next[Guarding]:
        match event:
            case Done(Chain() as chain):
                return self._work(replace(data, chain=chain, asked=chain))
            case Done(Block(reason) | SendBack(reason)):  # there is no work to send back yet
                return fail(Blocked("input", reason))
        return self.otherwise("checking_input", event, data)

    @state(to=["checking_output", "done"], runs=["flow"])
    def working(self, event: Event, data: Guarding) -> Next[Guarding]:
        match event:
            case Call(BeforeTool() as request) if not self.tools:
                return keep(reply(request, None))
            case Call(BeforeTool(call) as request):
                key = _key(request)
                check = task(self.check_call, call, key=key, idempotent=True)
                return keep(check, data=replace(data, waiting=data.waiting | {key: request}))
            case Call(Steering() as request) if self.input and request.is_open(self.run_id):
                key = _key(request)  # fetch the messages here, so as to check them first
                fetch = consult(Steering(), key=key)
                return keep(fetch, data=replace(data, waiting=data.waiting | {key: request}))
            case Done((User(), *_) as messages, key) if key in data.waiting:
                return keep(task(self.check_steering, tuple(messages), key=key, idempotent=True))
            case Done(Blocked() as blocked, key) if key in data.waiting:
                return fail(blocked)
            case Done(Block(reason), key) if key in data.waiting:
                return fail(Blocked("tool", reason))
            case Done(ruling, key) if key in data.waiting:
                waiting = dict(data.waiting)
                request = waiting.pop(key)
                if isinstance(ruling, SendBack):
                    answer = refuse(request, ruling.feedback)
                elif isinstance(request, Steering):
                    answer = reply(request, tuple(ruling or ()))
                else:
                    answer = reply(request, ruling)
                return keep(answer, data=replace(data, waiting=waiting))
            case Done(result):
                data = self.received(data, result)
                if not self.output:
                    return self.finish(data)
                check = task(self.check_output, data.output, idempotent=True)
                return goto(self.checking_output, check, data=replace(data, waiting={}))
        return self.otherwise("working", event, data)

    @state(to=["working", "done"])
    def checking_output(self, event: Event, data: Guarding) -> Next[Guarding]:
        match event:
            case Done(Rewrite(output)):
                chain = self._checked(data).assistant(represent(output))
                return self.finish(replace(data, output=output, chain=chain))
            case Done(SendBack(feedback)) if data.corrected < self.corrections:
                chain = data.chain.note(fill(self.correction, feedback=feedback))
                return self._work(replace(data, chain=chain, corrected=data.corrected + 1))
            case Done(Block(reason) | SendBack(reason)):
                return fail(Blocked("output", reason))
        return self.otherwise("checking_output", event, data)

    def _work(self, data: Guarding) -> Next[Guarding]:
        input = input_for(self.flow, data.chain)
        begin = delegate(self.flow, input, progress="mute" if self.output else "live")
        return goto(self.working, begin, data=data)

    def _checked(self, data: Guarding) -> Chain:
        """The chain without what the model has said in this run, but for its tool calls."""
        trusted = Counter(data.asked or ())
        kept: list[Message] = []
        for message in data.chain:
            if trusted[message] > 0:
                trusted[message] -= 1
            elif isinstance(message, Assistant):
                message = replace(message, text="")
                if not message.calls:
                    continue
            elif isinstance(message, User) and message.note:  # feedback may quote a draft
                continue
            kept.append(message)
        # What comes before the first change stays shared, so that a store does not write it again.
        same = sum(1 for _ in takewhile(bool, map(is_, data.chain, kept)))
        start = data.chain.fork(same)
        return start.add(*kept[len(start) :])

    def give_up(self, state: str, error: Exception, data: Guarding) -> Next[Guarding]:
        if self.output and isinstance(error, ModelRefused):
            error = ModelRefused("the model refused to answer")  # less what it had said
        if self.output and isinstance(error, InvalidOutput):
            error = altered(error, chain=self._checked(data))
        return super().give_up(state, error, data)

    def settle(self, state: str, data: Guarding, inner: Any) -> Outcome[None]:
        data = self.absorb(state, data, inner)
        if data.asked is None:  # input that has not passed must not reach a later chain
            return Outcome(None, data.chain.fork(_start_of_question(data.chain)), data.usage)
        return Outcome(None, self._checked(data) if self.output else data.chain, data.usage)

    async def check_input(self, chain: Chain) -> Chain | Block | SendBack:
        """Check the user's last question, which may be several messages in a row."""
        start = _start_of_question(chain)
        passed = chain[start:]
        for index, message in enumerate(passed):
            if isinstance(message, User) and not message.note:
                verdict = await self._judge(self.input, message.text, _as_text)
                if not isinstance(verdict, Rewrite):
                    return verdict
                passed[index] = replace(message, text=verdict.value)
        return chain.fork(start).add(*passed).prefill(chain.opening)

    async def check_steering(self, messages: tuple[User, ...]) -> Chain | Blocked:
        passed = await self.check_input(Chain().add(*messages))
        match passed:
            case Block(reason) | SendBack(reason):
                return Blocked("input", reason)
        return passed

    async def check_call(self, call: ToolCall) -> ToolCall | Block | SendBack:
        def as_call(arguments: object) -> ToolCall:
            if not isinstance(arguments, dict):
                raise TypeError("a tool call is rewritten as a dict: Rewrite(call.args | {...})")
            return replace(call, arguments=json.dumps(arguments, ensure_ascii=False))

        verdict = await self._judge(self.tools, call, as_call)
        return verdict.value if isinstance(verdict, Rewrite) else verdict

    async def check_output(self, output: Any) -> Rewrite | Block | SendBack:
        verdict = await self._judge(self.output, output, lambda value: value)
        if isinstance(verdict, Rewrite) and isinstance(verdict.value, str):
            self.progress(verdict.value)
        return verdict

    async def _judge(
        self, checks: Sequence[Callable[..., Any]], value: Any, convert: Callable[[Any], Any]
    ) -> Rewrite | Block | SendBack:
        """The first verdict against the value, or else the value as the checks have left it."""
        for check in checks:
            match verdict := await apply(check, value, self.context):
                case Rewrite(new):
                    value = convert(new)
                case Block() | SendBack():
                    return verdict
                case None:
                    pass
                case _:
                    raise TypeError(
                        "a check returns None to pass, or else Rewrite(value), Block(reason) or "
                        f"SendBack(feedback), not {type(verdict).__name__}"
                    )
        return Rewrite(value)

    def context_types(self) -> Iterable[Any]:
        checks = (*self.input, *self.output, *self.tools)
        return [hint for check in checks for hint in context_of(check).values()]


def _key(request: BeforeTool | Steering) -> str:
    assert request.caller
    return f"{request.caller.run}{SEPARATOR}{request.caller.id}"


def _start_of_question(chain: Chain) -> int:
    """Where the user's last messages in a row begin. A summary before them is left out."""
    start = len(chain)
    for index, message in zip(reversed(range(start)), reversed(chain.messages), strict=True):
        if isinstance(message, User):
            start = start if message.note else index
        elif start < len(chain):
            break
    return start


def _as_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"input is rewritten as text, not as {type(value).__name__}")
    return value
