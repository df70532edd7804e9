"""Guardrail: checking_input -> working -> checking_output, and back to working to correct.

Checks come first. The flow gets only input that has passed, at the start or mid-turn, and a tool
starts only after its call has passed. With output checks the flow is muted, because drafts and tool
results are unchecked, and the text is published after it passes. A check that raises fails the run.

Rules are not tasks of this flow: `enforcer` applies them in the step that would start a call.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import takewhile
from operator import is_
from typing import Any, Generic, Union

from clickpen.core.actions import consult, delegate, refuse, reply, task
from clickpen.core.blueprint import Blueprint, blueprint
from clickpen.core.errors import replace_error
from clickpen.core.events import Call, Done, Event
from clickpen.core.joining import RunningFlow
from clickpen.core.machine import InnerFlow, Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.snapshot import SEPARATOR
from clickpen.core.states import state
from clickpen.flows.protocol import (
    AfterModel,
    BeforeAnswer,
    BeforeTool,
    Outcome,
    RuleBlocked,
    Steering,
    builtin_task,
)
from clickpen.flows.rule import Rule, checked_rules
from clickpen.flows.summary import with_history
from clickpen.flows.verdicts import Block, Blocked, Rewrite, SendBack
from clickpen.flows.wrapper import (
    T,
    Wrapper,
    as_chain,
    check_flow,
    input_for,
    input_so_far,
    takes_text,
)
from clickpen.injection import call_with_context, unwrap, without_memory
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelRefused
from clickpen.llm.messages import Assistant, Message, ToolCall, Usage, User
from clickpen.llm.output import InvalidOutput, represent
from clickpen.llm.text import fill_prompt


@dataclass(frozen=True)
class GuardrailData(Outcome[Any]):
    asked: Chain | None = None  # the input, once it has passed its checks
    corrected: int = 0
    waiting: dict[str, BeforeTool | BeforeAnswer | Steering] = field(default_factory=dict)


class Guardrail(Wrapper[Any, GuardrailData, T], Generic[T]):
    """Run a flow between checks. A check is a function that returns a verdict, or None to pass."""

    initial = ("checking_input", "working")
    main_state = "working"
    answers = BeforeTool | BeforeAnswer | AfterModel | Steering | RuleBlocked
    raises = Wrapper.raises | Blocked

    flow: InnerFlow[T]
    _: KW_ONLY
    input: Sequence[Callable[..., Any]] = ()
    output: Sequence[Callable[..., Any]] = ()
    tools: Sequence[Callable[..., Any]] = ()
    rules: Sequence[Rule] = ()
    corrections: int = 2
    correction: str = "That answer cannot be given: {feedback} Answer again."

    def __post_init__(self) -> None:
        rules = checked_rules(self.rules)
        vars(self).update(rules=rules, _guard_rules=rules)
        if rules and isinstance(self.flow, Machine) and not (self.input or self.output):
            input = self.flow._types[0]  # Rules alone can guard any machine.
            input = Union[str, Chain, input] if takes_text(self.flow) else input  # noqa: UP007
        else:
            check_flow(self.flow, "a Guardrail's flow")
            input = str | Chain
        vars(self)["_types"] = input, *self._types[1:]
        if rules:
            from clickpen.flows.enforcer import call_parameters
            from clickpen.flows.task_kinds import tools_of

            flows = blueprint(self.flow).machines.values()
            parameters = call_parameters(flows)
            for rule in rules:
                rule.check_fit(parameters, "the Guardrail's flow")
                rule._check_aliases(tool for flow in flows for tool in tools_of(flow).values())
        for name in ("input", "output", "tools"):
            checks = getattr(self, name)
            checks = tuple(checks) if isinstance(checks, Iterable) else (None,)
            if not all(map(callable, checks)):
                raise TypeError(f"a Guardrail's {name} is a list of functions: {name}=[check]")
            if misplaced := [check.name for check in checks if isinstance(check, Rule)]:
                raise TypeError(f"{misplaced[0]} is a rule: list it in rules=, and not in {name}=")
            object.__setattr__(self, name, checks)

    def init(self, input: Any) -> Next[GuardrailData]:
        if self.rules and not (isinstance(input, str | Chain) and takes_text(self.flow)):
            data = GuardrailData(None, Chain(), Usage(), Chain())
            return goto(self.working, delegate(self.flow, input), data=data)
        chain = as_chain(input)
        check = task(self.check_input, chain, idempotent=True)
        return goto(self.checking_input, check, data=GuardrailData(None, chain, Usage()))

    def join_running(self, running: RunningFlow) -> Next[GuardrailData]:
        """Check what comes from now on. The model has seen the input, so that is not checked."""
        chain, usage = input_so_far(self.flow, running)
        start = delegate(self.flow, None, progress="mute" if self.output else "live")
        return goto(self.working, start, data=GuardrailData(None, chain, usage, asked=chain))

    @state(to=["working"])
    def checking_input(self, event: Event, data: GuardrailData) -> Next[GuardrailData]:
        match event:
            case Done(Chain() as chain):
                return self._start_flow(replace(data, chain=chain, asked=chain))
            case Done(Block(reason) | SendBack(reason)):  # Input cannot be sent back to a model.
                return fail(Blocked("input", reason))
        return self.otherwise("checking_input", event, data)

    @state(to=["checking_output", "done"], runs=["flow"])
    def working(self, event: Event, data: GuardrailData) -> Next[GuardrailData]:
        match event:
            case Call(BeforeTool() as request) if not self.tools:
                return keep(reply(request, None))
            case Call(RuleBlocked(name, reason)) if name in (rule.name for rule in self.rules):
                return fail(Blocked("tool", reason))
            case Call(BeforeTool(call) as request):
                key = _request_key(request)
                check = task(self.check_call, call, key=key, idempotent=True)
                return keep(check, data=replace(data, waiting=data.waiting | {key: request}))
            case Call(Steering() as request) if self.input and request.is_open(self.run_id):
                key = _request_key(request)  # Fetch the messages here, so that they can be checked.
                fetch = consult(Steering(), key=key)
                return keep(fetch, data=replace(data, waiting=data.waiting | {key: request}))
            case Call(BeforeAnswer() as request) if not self.input:
                return keep(reply(request, None))
            case Call(BeforeAnswer(message) as request):
                key = _request_key(request)
                check = task(self.check_steering, (message,), key=key, idempotent=True)
                return keep(check, data=replace(data, waiting=data.waiting | {key: request}))
            case Done((User(), *_) as messages, key) if key in data.waiting:
                return keep(task(self.check_steering, tuple(messages), key=key, idempotent=True))
            case Done(Blocked() as blocked, key) if key in data.waiting:
                return fail(blocked)
            case Done(Block(reason), key) if key in data.waiting:
                return fail(Blocked("tool", reason))
            case Done(verdict, key) if key in data.waiting:
                waiting = dict(data.waiting)
                request = waiting.pop(key)
                if isinstance(verdict, SendBack):
                    answer = refuse(request, verdict.feedback)
                elif isinstance(request, Steering):
                    answer = reply(request, tuple(verdict or ()))
                elif isinstance(request, BeforeAnswer):
                    answer = reply(request, verdict[0])
                else:
                    answer = reply(request, verdict)
                return keep(answer, data=replace(data, waiting=waiting))
            case Done(result) if not (len(data.chain) or isinstance(result, Outcome)):
                return self.finish(replace(data, output=result))  # Its machine has no chain.
            case Done(result):
                data = self.merge_result(data, result)
                if not self.output:
                    return self.finish(data)
                check = task(self.check_output, data.output, idempotent=True)
                return goto(self.checking_output, check, data=replace(data, waiting={}))
        return self.otherwise("working", event, data)

    @state(to=["working", "done"])
    def checking_output(self, event: Event, data: GuardrailData) -> Next[GuardrailData]:
        match event:
            case Done(Rewrite(output)):
                chain = self._redacted_chain(data).assistant(represent(output))
                return self.finish(replace(data, output=output, chain=chain))
            case Done(SendBack(feedback)) if data.corrected < self.corrections:
                chain = data.chain.note(fill_prompt(self.correction, feedback=feedback))
                return self._start_flow(replace(data, chain=chain, corrected=data.corrected + 1))
            case Done(Block(reason) | SendBack(reason)):
                return fail(Blocked("output", reason))
        return self.otherwise("checking_output", event, data)

    def _start_flow(self, data: GuardrailData) -> Next[GuardrailData]:
        input = input_for(self.flow, data.chain)
        start = delegate(self.flow, input, progress="mute" if self.output else "live")
        return goto(self.working, start, data=data)

    def _redacted_chain(self, data: GuardrailData) -> Chain:
        """Return the chain without the model's unchecked text of this run. Tool calls stay."""
        if data.asked:  # An agent's summary is unchecked too, so the history must come back.
            data = replace(data, chain=with_history(data.chain, data.asked))
        trusted = Counter(data.asked or ())
        kept: list[Message] = []
        for message in data.chain:
            if trusted[message] > 0:
                trusted[message] -= 1
            elif isinstance(message, Assistant):
                message = replace(message, text="")
                if not message.calls:
                    continue
            elif isinstance(message, User) and message.note:  # Feedback may quote a draft.
                continue
            kept.append(message)
        # The unchanged prefix stays shared, so that a store does not write it again.
        shared = sum(1 for _ in takewhile(bool, map(is_, data.chain, kept)))
        start = data.chain.fork(shared)
        return start.add(*kept[len(start) :])

    def give_up(self, state: str, error: Exception, data: GuardrailData) -> Next[GuardrailData]:
        if self.output and isinstance(error, ModelRefused):
            error = ModelRefused("the model refused to answer")  # The refusal's text is unchecked.
        if self.output and isinstance(error, InvalidOutput):
            error = replace_error(error, chain=self._redacted_chain(data))
        return super().give_up(state, error, data)

    def settle(self, state: str, data: GuardrailData, inner: Any) -> Outcome[None]:
        data = self.merge_chain(state, data, inner)
        if data.asked is None:  # Input that has not passed must not reach a later chain.
            return Outcome(None, data.chain.fork(_start_of_question(data.chain)), data.usage)
        return Outcome(None, self._redacted_chain(data) if self.output else data.chain, data.usage)

    @builtin_task
    async def check_input(self, chain: Chain) -> Chain | Block | SendBack:
        """Check the user's last question, which may be several messages in a row."""
        start = _start_of_question(chain)
        passed = chain[start:]
        for index, message in enumerate(passed):
            if isinstance(message, User) and not message.note:
                verdict = await self._run_checks(self.input, message.text, _as_text)
                if not isinstance(verdict, Rewrite):
                    return verdict
                passed[index] = replace(message, text=verdict.value)
        return chain.fork(start).add(*passed).prefill(chain.opening)

    @builtin_task
    async def check_steering(self, messages: tuple[User, ...]) -> Chain | Blocked:
        passed = await self.check_input(Chain().add(*messages))
        match passed:
            case Block(reason) | SendBack(reason):
                return Blocked("input", reason)
        return passed

    @builtin_task
    async def check_call(self, call: ToolCall) -> ToolCall | Block | SendBack:
        def as_call(arguments: object) -> ToolCall:
            if not isinstance(arguments, dict):
                raise TypeError("a tool call is rewritten as a dict: Rewrite(call.args | {...})")
            return replace(call, arguments=json.dumps(arguments, ensure_ascii=False))

        verdict = await self._run_checks(self.tools, call, as_call)
        return verdict.value if isinstance(verdict, Rewrite) else verdict

    @builtin_task
    async def check_output(self, output: Any) -> Rewrite | Block | SendBack:
        verdict = await self._run_checks(self.output, output, lambda value: value)
        if isinstance(verdict, Rewrite) and isinstance(verdict.value, str):
            self.progress(verdict.value)
        return verdict

    async def _run_checks(
        self, checks: Sequence[Callable[..., Any]], value: Any, convert: Callable[[Any], Any]
    ) -> Rewrite | Block | SendBack:
        """Return the first `Block` or `SendBack`, or else the value after all rewrites."""
        for check in checks:
            verdict = await call_with_context(check, value, self.context)
            if isinstance(verdict, Block | SendBack):
                return verdict
            if isinstance(verdict, Rewrite):
                value = convert(verdict.value)
            elif verdict is not None:
                raise TypeError(
                    "a check returns None to pass, or else Rewrite(value), Block(reason) or "
                    f"SendBack(feedback), not {type(verdict).__name__}"
                )
        return Rewrite(value)

    def _guard_names(self) -> list[str]:
        """Name the checks of tool calls, so that a waiting call can tell which are new."""
        return [getattr(f := unwrap(check), "__name__", type(f).__name__) for check in self.tools]

    def context_types(self) -> Iterable[Any]:
        checks = (*self.input, *self.output, *self.tools)
        injectors = (*map(without_memory, checks), *(rule._injector for rule in self.rules))
        return [hint for injector in injectors for hint in injector.context_types]

    def _make_enforcer(self, plan: Blueprint) -> object:
        if not self.rules:
            return None
        from clickpen.flows.enforcer import Enforcer

        return Enforcer(plan)

    def live_types(self) -> Iterable[Any]:
        checks = (*self.input, *self.output, *self.tools)
        return [cls for check in checks for cls in without_memory(check).live_types]


def _request_key(request: BeforeTool | BeforeAnswer | Steering) -> str:
    assert request.caller
    return f"{request.caller.run}{SEPARATOR}{request.caller.id}"


def _start_of_question(chain: Chain) -> int:
    """Return the index of the user's last consecutive messages, after any summary before them."""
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
