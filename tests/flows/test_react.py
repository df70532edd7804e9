import ast
import asyncio
import inspect
from dataclasses import dataclass

import pytest

from clickpen import (
    Call,
    Cast,
    Chain,
    Context,
    Crashed,
    Done,
    Dropped,
    Failed,
    Failure,
    IdempotencyKey,
    ReAct,
    Runtime,
    Timeout,
    delegate,
    fail,
    goto,
    keep,
    postpone,
    refuse,
    reply,
    run,
    timeout,
    tool,
)
from clickpen.flows import BeforeModel, BeforeTool, GetAnswer, TurnLimit
from clickpen.llm import (
    Assistant,
    ModelError,
    ModelRefused,
    ModelUnavailable,
    Reply,
    ToolCall,
    ToolResult,
    UnsendableChain,
    Usage,
    User,
)
from clickpen.runtime import Progress, Retrying, Transition
from clickpen.testing import ScriptedModel, calls
from tests.driver import Driver
from tests.machines import Probe
from tests.test_api import exported


def add(a: int, b: int) -> int:
    return a + b


ADD = ("add", {"a": 1, "b": 2})


def now():
    return asyncio.get_running_loop().time()


def results(chain):
    return [message.text for message in chain if isinstance(message, ToolResult)]


class Naps:
    def __init__(self):
        self.started, self.cancelled = [], []

    async def nap(self, seconds: int):
        self.started.append(seconds)
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            self.cancelled.append(seconds)
            raise
        return f"slept {seconds}"


def naps(*lengths, name="nap"):
    return calls(*((name, {"seconds": seconds}) for seconds in lengths))


async def test_passes_through_its_states_and_ends_with_output_chain_and_usage():
    model = ScriptedModel(calls(ADD), Reply(Assistant("It is 3."), Usage(1, 10, 4)))
    async with Runtime() as runtime:
        ref = await runtime.spawn(ReAct(model, tools=[add]), "1 + 2?")
        moves = [u async for u in ref.stream() if isinstance(u, Transition)]
        outcome = await ref.result()
    assert " ".join(move.target for move in moves if move.source != move.target) == (
        "reasoning calling_tools waiting observing reasoning observing done"
    )
    assert (outcome.output, outcome.usage) == ("It is 3.", Usage(2, 10, 4))
    assert outcome.chain == Chain().user("1 + 2?").add(
        Assistant(calls=(ToolCall("call_1_1", "add", '{"a": 1, "b": 2}'),)),
        ToolResult("call_1_1", "3"),
        Assistant("It is 3."),
    )


async def test_run_gives_the_output_and_the_model_sees_no_hidden_prompt():
    model = ScriptedModel("Hi!", "Again!")
    assert await run(ReAct(model), "Hello") == "Hi!"
    assert model.chains == [Chain().user("Hello")]
    outcome = await run(ReAct(model, system="Be brief."), Chain("Old").user("More"), full=True)
    assert outcome.chain == Chain("Be brief.").user("More").assistant("Again!")


async def test_tools_run_side_by_side_up_to_the_cap_and_results_keep_the_calls_order():
    model = ScriptedModel(naps(9, 1, 5, 2), "ok")
    await run(ReAct(model, tools=[Naps().nap], max_parallel=2), "go")
    assert results(model.chains[1]) == ["slept 9", "slept 1", "slept 5", "slept 2"]
    assert now() == 9  # 1, 5 and 2 took turns beside 9


async def test_timeout_keeps_what_finished_and_tells_the_truth_about_the_rest():
    sleeper = Naps()
    said = Assistant(calls=naps(1, 99).calls + naps(98, 2, name="safe").calls)
    model = ScriptedModel(said, "ok")
    tools = [sleeper.nap, tool(sleeper.nap, name="safe", idempotent=True)]
    await run(ReAct(model, tools=tools, tool_timeout=10, max_parallel=2), "go")
    assert results(model.chains[1]) == [
        "slept 1",
        "The call timed out. Its outcome is unknown: it may or may not have taken effect.",
        "The call timed out. It is safe to repeat.",
        "Not run: the call timed out before it started.",
    ]
    assert (now(), sleeper.cancelled) == (10, [99, 98])


async def test_tools_crash_goes_back_as_its_type_and_message():
    def explode():
        raise KeyError("no such order")

    def leave():
        raise SystemExit(2)

    model = ScriptedModel(calls(("explode", {}), ("leave", {}), ADD), "Sorry.")
    assert await run(ReAct(model, tools=[explode, leave, add]), "go") == "Sorry."
    assert results(model.chains[1]) == ["KeyError: 'no such order'", "SystemExit: 2", "3"]
    assert [message.error for message in list(model.chains[1])[2:]] == [True, True, False]


async def test_p19_broken_arguments_never_run_the_tool_and_retries_are_bounded():
    ran = []

    def delete(path: str = "everything"):
        ran.append(path)

    model = ScriptedModel(*[calls(("delete", '{"path": "a.t'))] * 9)
    with pytest.raises(TurnLimit):
        await run(ReAct(model, tools=[delete], max_turns=3), "go")
    assert (ran, len(model.chains)) == ([], 3)
    assert "delete did not run. arguments: Invalid JSON" in results(model.chains[1])[0]


async def test_p20_unknown_tool_gets_the_list_and_costs_a_turn():
    lookup = tool(add, name="lookup")
    model = ScriptedModel(calls(("lokup", {})), "ok")
    outcome = await run(ReAct(model, tools=[lookup]), "go", full=True)
    assert results(outcome.chain) == ["There is no tool called 'lokup'. The tools are: lookup."]
    with pytest.raises(TurnLimit):
        await run(ReAct(ScriptedModel(calls(("lokup", {}))), tools=[lookup], max_turns=1), "go")


async def test_p17_p18_turn_limit_is_distinct_and_work_can_continue_from_it():
    model = ScriptedModel(*[Reply(calls(ADD), Usage(1, 5, 1))] * 3, "3")
    agent = ReAct(model, tools=[add], max_turns=3)
    with pytest.raises(TurnLimit, match="limit of 3 turns") as caught:
        await run(agent, "go")
    assert len(model.chains) == 3
    assert (results(caught.value.chain), caught.value.usage) == (["3"] * 3, Usage(3, 15, 3))
    assert await run(agent, caught.value.chain) == "3"


@pytest.mark.parametrize(
    ("first", "kept"),
    [(" \n", []), (Reply(Assistant("It is"), finish="length"), [Assistant("It is")])],
)
async def test_empty_or_cut_off_reply_is_not_the_answer(first, kept):
    model = ScriptedModel(first, "It is 3.")
    assert await run(ReAct(model, nudge="Again."), "go") == "It is 3."
    assert list(model.chains[1]) == [User("go"), *kept, User("Again.", note=True)]


async def test_calls_of_a_cut_off_reply_never_run():
    sleeper = Naps()
    model = ScriptedModel(Reply(naps(1), finish="length"), "ok")
    await run(ReAct(model, tools=[sleeper.nap]), "go")
    assert sleeper.started == []
    assert results(model.chains[1]) == ["Not run: the call was cut off before it started."]


async def test_refusal_is_an_error_and_not_an_answer():
    with pytest.raises(ModelRefused, match="I cannot"):
        await run(ReAct(ScriptedModel(Reply(Assistant("I cannot"), finish="refusal"))), "go")


async def test_stop_condition_can_be_replaced():
    def first_result(turn):
        return turn.results[0].text if turn.results else None

    model = ScriptedModel("No tool needed.", calls(ADD))
    assert await run(ReAct(model, tools=[add], stop_condition=first_result), "go") == "3"


async def test_reasoning_and_observing_prompts_are_visible_in_the_chain():
    def final(turn):
        return turn.observation if (turn.observation or "").startswith("FINAL") else None

    model = ScriptedModel(calls(ADD), "Not yet.", calls(ADD), "FINAL 3")
    agent = ReAct(
        model, tools=[add], reasoning_prompt="Act.", observing_prompt="Well?", stop_condition=final
    )
    outcome = await run(agent, "go", full=True)
    assert (
        "|".join(m.text for m in outcome.chain) == "go|Act.||3|Well?|Not yet.|Act.||3|Well?|FINAL 3"
    )
    assert (outcome.output, outcome.usage.requests) == ("FINAL 3", 4)


async def test_results_and_errors_are_capped_and_can_be_encoded():
    def flood(fails: bool):
        if fails:
            raise OSError("y" * 500)
        return "\udc80" + "x" * 499

    model = ScriptedModel(calls(("flood", {"fails": False}), ("flood", {"fails": True})), "ok")
    await run(ReAct(model, tools=[flood], max_result=10), "go")
    assert results(model.chains[1]) == [
        "?xxxxxxxxx\n[cut off: 500 characters in all]",
        "OSError: y\n[cut off: 509 characters in all]",
    ]


@dataclass(frozen=True)
class Customer:
    name: str


async def test_tool_gets_the_context_and_a_key_of_its_own():
    keys = set()

    def who(customer: Context[Customer], key: IdempotencyKey):
        keys.add(key)
        return len(customer.name)

    model = ScriptedModel(calls(("who", {}), ("who", {})), "ok")
    agent = ReAct(model, tools=[who])
    await run(agent, "go", context=Customer("acme"))
    assert (results(model.chains[1]), len(keys)) == (["4", "4"], 2)
    assert "acme" not in repr(model.chains)
    with pytest.raises(TypeError, match="ReAct needs a context of type Customer"):
        await run(agent, "go")


async def test_transient_errors_are_retried_with_backoff_and_cost_no_turn():
    model = ScriptedModel(ModelUnavailable("busy", retry_after=20), ModelUnavailable("busy"), "ok")
    assert await run(ReAct(model, max_turns=1), "go") == "ok"
    assert 20.75 <= now() <= 21


@pytest.mark.parametrize(
    ("error", "tries"), [(ModelError("bad key"), 1), (ModelUnavailable(""), 4)]
)
async def test_model_error_ends_the_run_and_the_work_so_far_is_kept(error, tries):
    model = ScriptedModel(calls(ADD), *[error] * 9)
    async with Runtime() as runtime:
        ref = await runtime.spawn(ReAct(model, tools=[add]), "go")
        with pytest.raises(type(error)):
            await ref.result()
    assert (len(model.chains), results(ref.partial.chain)) == (1 + tries, ["3"])


async def test_p23_retry_is_marked_in_the_stream_and_history_has_the_text_once():
    class Flaky(ScriptedModel):
        failed = False

        async def request(self, chain, tools, schema, on_text):
            if not self.failed:
                self.failed = True
                on_text("Hel")
                raise ModelUnavailable("connection lost")
            return await super().request(chain, tools, schema, on_text)

    async with Runtime() as runtime:
        ref = await runtime.spawn(ReAct(Flaky("Hello")), "go")
        seen = [u async for u in ref.stream() if isinstance(u, Progress | Retrying)]
        outcome = await ref.result()
    assert [(type(u), getattr(u, "value", None), u.attempt) for u in seen] == [
        (Progress, "Hel", 1),
        (Retrying, None, 1),
        (Progress, "Hello", 2),
    ]
    assert list(outcome.chain) == [User("go"), Assistant("Hello")]


def test_calls_for_the_answer_wait_as_postponed_events():
    agent = Driver(ReAct(ScriptedModel(), tools=[add]), "go")
    agent.call(GetAnswer())
    agent.finish("ask_model", Reply(Assistant(calls=(ToolCall("1", "add"),))))
    agent.call(GetAnswer())
    agent.finish("1", ToolResult("1", "3"))
    assert (len(agent.snapshot.frames[0].postponed), agent.answers) == (2, {})
    agent.finish("ask_model", Reply(Assistant("It is 3.")))
    assert agent.answers == {1: "It is 3.", 2: "It is 3."}


def test_restart_tells_the_model_that_an_unsafe_call_has_an_unknown_outcome():
    agent = Driver(ReAct(ScriptedModel(), tools=[add]), "go")
    agent.finish("ask_model", Reply(Assistant(calls=(ToolCall("1", "add"),))))
    agent.restart()
    assert "may or may not have taken effect" in results(agent.task("ask_model").args[0])[0]


async def test_p1_cancel_closes_the_call_and_the_next_message_is_sendable():
    def conversation(self, state, event, chain):
        match event:
            case Cast("cancel"):
                return goto(self.b)
            case Dropped(so_far):
                return keep(data=so_far.chain)
            case Cast(text):
                return goto(self.a, delegate(self.inner, chain.user(text)))
            case Done(outcome):
                return self.stop(outcome.output)

    sleeper, model = Naps(), ScriptedModel(naps(3600), "Hi!")
    async with Runtime() as runtime:
        ref = await runtime.spawn(
            Probe(conversation, inner=ReAct(model, tools=[sleeper.nap])), Chain()
        )
        await ref.cast("nap")
        await asyncio.sleep(1)
        await ref.cast("cancel")
        await ref.cast("hello")
        assert await ref.result() == "Hi!"
    assert "was cancelled" in model.chains[1][-2].text
    assert model.chains[1][-1] == User("hello")
    assert (sleeper.started, sleeper.cancelled) == ([3600], [3600])


@pytest.mark.parametrize("moment", [0, 0.5, 1.5, 3, 6.5])
async def test_stopped_at_any_moment_it_leaves_a_sendable_chain_with_finished_work(moment):
    async def slowly(chain):
        await asyncio.sleep(1)
        return naps(1, 5, 2)

    agent = ReAct(ScriptedModel(slowly, slowly), tools=[Naps().nap], max_parallel=2)
    async with Runtime() as runtime:
        ref = await runtime.spawn(agent, "go")
        await asyncio.sleep(moment)
        await ref.stop()
    ref.partial.chain.check()
    assert ("slept 1" in results(ref.partial.chain)) == (moment > 2)


class Supervisor(Probe):
    answers = BeforeModel | BeforeTool


def supervised(agent, rule):
    def on(self, state, event, data):
        match event:
            case Call(request):
                return rule(state, request)
            case Timeout():
                return goto(self.b)
            case Done(outcome):
                return self.stop(outcome)
            case Failed(error):
                return fail(error)

    def first(self):
        return [delegate(self.inner, "go", scope="machine"), timeout("approval", 500)]

    return Supervisor(on, first, agent)


async def test_enclosing_flow_can_delay_or_deny_a_call_off_the_tools_clock():
    def rule(state, request):
        if isinstance(request, BeforeTool) and request.call.name == "add":
            return keep(refuse(request, "denied"))
        waits = isinstance(request, BeforeTool) and state == "a"
        return keep(postpone() if waits else reply(request, None))

    model = ScriptedModel(calls(("nap", {"seconds": 5}), ADD), "ok")
    await run(supervised(ReAct(model, tools=[Naps().nap, add], tool_timeout=10), rule))
    assert (results(model.chains[1]), now()) == (["slept 5", "Not run: denied"], 505)


async def test_enclosing_flow_can_refuse_a_request():
    def rule(state, request):
        spent = isinstance(request, BeforeModel) and len(model.chains) == 2
        return keep(refuse(request, "over budget") if spent else reply(request, None))

    model = ScriptedModel(*[calls(ADD)] * 9)
    with pytest.raises(Failure, match="over budget"):
        await run(supervised(ReAct(model, tools=[add]), rule))
    assert len(model.chains) == 2


async def test_unsendable_input_is_refused_before_any_request():
    chain = Chain().user("go").add(Assistant(calls=(ToolCall("1", "add"),)))
    with pytest.raises(UnsendableChain, match="no result yet for add"):
        await run(ReAct(ScriptedModel()), chain)


def test_uses_public_names_only():
    tree = ast.parse(inspect.getsource(inspect.getmodule(ReAct)))
    nodes = list(ast.walk(tree))
    assert not any(isinstance(node, ast.Import) for node in nodes)
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if node.level or "clickpen" in node.module]
    imported = {(node.module, name.name) for node in ours for name in node.names}
    assert imported and imported <= {(module, name) for module, name, _ in exported()}
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert {name for name in attributes if name[0] == "_" and name[-1] != "_"} <= set(vars(ReAct))


@pytest.mark.parametrize("answer", [lambda r: reply(r, False), lambda r: reply(r.caller, False)])
async def test_guard_that_replies_false_does_not_let_the_tool_run(answer):
    def rule(state, request):
        return keep(answer(request) if isinstance(request, BeforeTool) else reply(request, None))

    sleeper = Naps()
    with pytest.raises(Crashed):
        await run(supervised(ReAct(ScriptedModel(naps(1), "ok"), tools=[sleeper.nap]), rule))
    assert sleeper.started == []


async def test_carrying_on_after_a_cut_off_reply_nudges_the_model():
    agent = ReAct(ScriptedModel(Reply(Assistant("It"), finish="length"), "It is 3."), max_turns=1)
    with pytest.raises(TurnLimit) as caught:
        await run(agent, "go")
    assert await run(agent, caught.value.chain) == "It is 3."


@dataclass(frozen=True)
class Sum:
    total: int


async def test_output_type_is_asked_for_once_the_tools_are_done():
    model = ScriptedModel(calls(ADD), "It is 3.", '{"total": "three"}', '{"total": 3}')
    async with Runtime() as runtime:
        ref = await runtime.spawn(ReAct(model, tools=[add], output=Sum), "go")
        assert await ref.call(GetAnswer()) == Sum(3)
        outcome = await ref.result()
    assert [schema and schema.name for schema in model.schemas] == [None, None, "Sum", "Sum"]
    assert (outcome.usage.requests, outcome.chain[-1].text) == (4, '{"total": 3}')
