"""Every public error survives pickle and copy, so that it can leave a process pool."""

import copy
import inspect
import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context

import pytest

from clickpen import Chain, Crashed, Failure, Raised, ReAct, run_sync
from clickpen.core.errors import OffEdge, Suspended, as_raised
from clickpen.extras import MissingExtra
from clickpen.flows import TurnLimit
from clickpen.functions import InvalidArguments
from clickpen.llm import InvalidOutput, ModelUnavailable, StageFailed, Usage
from clickpen.stateless import Agent, AgentError
from clickpen.testing import ScriptedModel, calls
from tests.test_api import exported


class Throttled(ConnectionError):
    retry_after = 3


class Declined(Failure):
    def __init__(self, card, *, code):
        super().__init__(f"{card} was declined with {code}")
        self.card, self.code = card, code


class OutOfTurns(TurnLimit):
    def __init__(self):
        super().__init__("no more turns", Chain(), Usage())


@dataclass(frozen=True)
class Frozen(Failure):
    code: int


CHAIN = Chain("Be brief.").user("Hello")
FOREIGN = as_raised(Throttled("slow down"))
ARGUMENTS = {  # a value for each parameter of any error's `__init__`
    "action": "pay",
    "agent": "Clerk",
    "attempts": 2,
    "bases": ("Exception",),
    "chain": CHAIN,
    "compensated": ("reserve",),
    "error": FOREIGN,
    "errors": [ModelUnavailable("it is busy", retry_after=1)],
    "event": "Cast()",
    "kind": "timeout",
    "machine": "Door",
    "message": "why",
    "origin": "Lock.open crashed on init",
    "parked": True,
    "problem": "it was empty",
    "reason": "slow",
    "recent": ("a", "b"),
    "results": (("add", {"cents": 1}),),
    "retry_after": 2.5,
    "stage": "tool",
    "state": "shut",
    "type": "Mine",
    "uncompensated": (("add", "down"),),
    "usage": Usage(1),
    "votes": ["a", "b"],
}
PUBLIC = [cls for *_, cls in exported() if inspect.isclass(cls) and issubclass(cls, BaseException)]


def instances(cls):
    """Return an error built from positional arguments, and one built by keyword if it has any."""
    if not inspect.isfunction(cls.__init__):
        return [cls("why")]
    arguments = {name: ARGUMENTS[name] for name in inspect.signature(cls).parameters}
    return [cls(*arguments.values()), cls(**arguments)]


def special_cases():
    """Return errors that are raised, changed, nested or subclassed, as a program does."""
    with pytest.raises(AgentError, match="not registered") as refused:
        Agent().plan("unknown")
    changed = AgentError(kind="timeout", reason="slow", action="pay")
    changed.results, changed.uncompensated = ARGUMENTS["results"], ARGUMENTS["uncompensated"]
    return [
        refused.value,
        changed,
        as_raised(Throttled("slow down")),
        as_raised(Exception("no built-in base")),
        Raised("OSError", "made by hand"),
        Suspended(error=Crashed("Door", "shut", "Cast()", FOREIGN), parked=True),
        StageFailed("draft", InvalidOutput("it was empty", CHAIN)),
        MissingExtra("no", name="mcp"),
        Declined("visa", code=51),
        OutOfTurns(),
        Frozen(code=7),
    ]


ERRORS = [e for cls in (*PUBLIC, OffEdge, Suspended, InvalidArguments) for e in instances(cls)]
COPIERS = pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))],
    ids=["copy", "deepcopy", "pickle"],
)


def contents(value):
    """Return a value in a form that compares errors by what they hold, notes included."""
    if isinstance(value, Exception):
        attributes = {name: contents(item) for name, item in vars(value).items()}
        return type(value), str(value), contents(value.args), attributes, getattr(value, "name", 0)
    return type(value)(map(contents, value)) if isinstance(value, list | tuple) else value


@COPIERS
@pytest.mark.parametrize("error", ERRORS + special_cases(), ids=lambda e: type(e).__name__)
def test_a_copy_keeps_the_type_text_arguments_attributes_and_notes(error, duplicate):
    vars(error)["__notes__"] = ["in the nightly batch"]  # `add_note` refuses a frozen error.
    assert contents(duplicate(error)) == contents(error)


@COPIERS
@pytest.mark.parametrize("cls", [Failure, ModelUnavailable])
def test_an_attribute_may_refer_back_to_its_error(cls, duplicate):
    error = cls("why")
    error.first = error
    assert str(duplicate(error).first) == "why"


def ping() -> str:
    return "pong"


def use_up_the_turns():
    run_sync(ReAct(ScriptedModel(calls(("ping", {}))), tools=[ping], max_turns=1), "Go")


def test_a_turn_limit_leaves_a_process_pool_which_then_still_works():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with pytest.raises(TurnLimit, match="the limit of 1 turn") as caught:
            pool.submit(use_up_the_turns).result()
        assert (caught.value.chain[-1].text, caught.value.usage.requests) == ("pong", 1)
        assert pool.submit(ping).result() == "pong"
