"""Twelve machines, each with one bug that `mended=True` takes out."""

import random
from dataclasses import dataclass, field, replace
from typing import Literal

from clickpen import (
    Call,
    Cast,
    Chain,
    Done,
    Failed,
    Machine,
    OutcomeUnknown,
    Request,
    Timeout,
    approval,
    fail,
    goto,
    keep,
    postpone,
    reply,
    state,
    state_timeout,
    task,
    timeout,
)
from clickpen.llm import Assistant, Reply, ToolResult
from clickpen.testing import Scenario, calls


@dataclass(frozen=True)
class Get(Request[str]):
    pass


class Search(Machine[None, None, str]):
    """Takes the first hit, though there may be none."""

    mended: bool

    def init(self, input):
        return goto(self.searching, task(self.search, idempotent=True))

    @state
    def searching(self, event, data):
        match event:
            case Done([]) if self.mended:
                return self.stop("nothing")
            case Done(hits):
                return self.stop(hits[0])
        return fail(event.error)

    async def search(self) -> list[str]: ...


class Upload(Machine[None, None, None]):
    """A deadline that was meant for one state outlives it."""

    mended: bool

    def init(self, input):
        deadline = state_timeout(60) if self.mended else timeout("slow", 60)
        return goto(self.sending, task(self.work), deadline)

    @state(to=["indexing"])
    def sending(self, event, data):
        return goto(self.indexing, task(self.work)) if isinstance(event, Done) else fail("no")

    @state
    def indexing(self, event, data):
        return self.stop(None) if isinstance(event, Done | Failed) else None

    async def work(self) -> None: ...


class Review(Machine[None, None, None]):
    """The way back to drafting is not declared."""

    mended: bool

    def init(self, input):
        return goto(self.drafting, task(self.write))

    @state(to=["reviewing"])
    def drafting(self, event, data):
        return goto(self.reviewing, task(self.judge)) if isinstance(event, Done) else fail("no")

    @state
    def reviewing(self, event, data):
        if event == Done(False, "judge"):
            return goto(self.drafting, task(self.write))
        return self.stop(None)

    async def write(self) -> None: ...
    async def judge(self) -> bool: ...


class MendedReview(Review):
    @state(to=["drafting"])
    def reviewing(self, event, data):
        return super().reviewing(event, data)


class Cache(Machine[None, Get | None, None]):
    """A second caller takes the place of the first."""

    accepts = Get
    rests = ["idle"]
    mended: bool

    def init(self, input):
        return goto(self.idle)

    @state(to=["loading"])
    def idle(self, event, waiting):
        return goto(self.loading, task(self.load, idempotent=True), data=event.message)

    @state(to=["idle"])
    def loading(self, event, waiting):
        if isinstance(event, Call):
            return keep(postpone()) if self.mended else keep(data=event.message)
        return goto(self.idle, reply(waiting, getattr(event, "value", "error")), data=None)

    async def load(self) -> str: ...


class Printer(Machine[None, int, None]):
    """Expects a postponed job to come back after `keep`, but only a change of state does that."""

    accepts = Literal["job"]
    rests = ["ready"]
    mended: bool

    def init(self, input):
        return goto(self.ready, data=0)

    @state(to=["printing"])
    def ready(self, event, busy):
        if isinstance(event, Cast) and self.mended:
            return goto(self.printing, task(self.print))
        if isinstance(event, Cast):
            return keep(postpone()) if busy else keep(task(self.print), data=1)
        return keep(data=0)

    @state(to=["ready"])
    def printing(self, event, busy):
        return keep(postpone()) if isinstance(event, Cast) else goto(self.ready)

    async def print(self) -> None: ...


class Gather(Machine[None, int, None]):
    """Waits for two results, and does not count a failure."""

    mended: bool

    def init(self, input):
        return goto(self.gathering, task(self.fetch, key="a"), task(self.fetch, key="b"), data=2)

    @state
    def gathering(self, event, left):
        left -= self.mended or isinstance(event, Done)
        return keep(data=left) if left else self.stop(None)

    async def fetch(self) -> None: ...


class Poller(Machine[None, None, None]):
    """Sets its timer again, and forgets to ask again."""

    mended: bool

    def init(self, input):
        return goto(self.polling, task(self.status, idempotent=True))

    @state(to=["waiting"])
    def polling(self, event, data):
        if event == Done("done", "status"):
            return self.stop(None)
        return goto(self.waiting, state_timeout(5))

    @state(to=["polling"])
    def waiting(self, event, data):
        if self.mended:
            return goto(self.polling, task(self.status, idempotent=True))
        return keep(state_timeout(5))

    async def status(self) -> Literal["done", "pending"]: ...


class Loop(Machine[str, Chain, str]):
    """A tool that times out leaves its call without a result."""

    mended: bool

    def init(self, question):
        return self._ask(Chain().user(question))

    @state(to=["using"])
    def asking(self, event, chain):
        if isinstance(event, Failed):
            return fail(event.error)
        if not (said := event.value.message).calls:
            return self.stop(said.text)
        return goto(self.using, task(self.use), state_timeout(30), data=chain.add(said))

    @state(to=["asking"])
    def using(self, event, chain):
        if isinstance(event, Timeout) and not self.mended:
            return self._ask(chain)
        return self._ask(chain.add(ToolResult(chain.open_calls[0].id, type(event).__name__)))

    def _ask(self, chain):
        return goto(self.asking, task(self.ask, chain, idempotent=True), data=chain)

    async def ask(self, chain: Chain) -> Reply: ...
    async def use(self) -> None: ...


class Refund(Machine[None, None, str]):
    """Takes any decision for a yes."""

    mended: bool

    def init(self, input):
        return goto(self.asking, approval("refund", {}))

    @state(to=["paying"])
    def asking(self, event, data):
        if event.value.approved if self.mended else event.value:
            return goto(self.paying, task(self.refund))
        return self.stop("denied")

    @state
    def paying(self, event, data):
        return self.stop("paid" if isinstance(event, Done) else "failed")

    async def refund(self) -> None: ...


class Billing(Machine[None, None, str]):
    """Tries again after any failure, though after a restart the charge may have gone through."""

    mended: bool

    def init(self, input):
        return goto(self.charging, task(self.charge))

    @state
    def charging(self, event, data):
        match event:
            case Failed(OutcomeUnknown()) if self.mended:
                return self.stop("ask the bank")
            case Failed():
                return keep(task(self.charge))
        return self.stop("paid")

    async def charge(self) -> None: ...


@dataclass(frozen=True)
class Cart:
    items: list[str] = field(default_factory=list)


class Basket(Machine[None, Cart, int]):
    """Changes its data in place."""

    accepts = Literal["pen", "done"]
    mended: bool

    def init(self, input):
        return goto(self.shopping, data=Cart())

    @state
    def shopping(self, event, cart):
        if event.message == "done":
            return self.stop(len(cart.items))
        if self.mended:
            return keep(data=replace(cart, items=[*cart.items, event.message]))
        cart.items.append(event.message)
        return keep()


class Backoff(Machine[None, None, None]):
    """Draws its jitter in a state function."""

    mended: bool

    def init(self, input):
        return goto(self.trying, task(self.connect, idempotent=True))

    @state
    def trying(self, event, data):
        match event:
            case Failed():
                return keep(state_timeout(1 if self.mended else 1 + random.random()))
            case Timeout():
                return keep(task(self.connect, idempotent=True))
        return self.stop(None)

    async def connect(self) -> None: ...


class Auction(Machine[None, None, str]):
    """Not among the twelve: only after a late bid does the close come while it cools off."""

    accepts = Literal["bid"]

    def init(self, input):
        return goto(self.open, timeout("close", 600))

    @state(to=["cooling"])
    def open(self, event, data):
        return (
            self.stop("sold") if isinstance(event, Timeout) else goto("cooling", state_timeout(5))
        )

    @state(to=["open"])
    def cooling(self, event, data):
        match event:
            case Timeout(kind="state"):
                return goto(self.open)
            case Cast():
                return keep()
        return None


def approved_first(run):
    return run.started("refund") <= run.approved("refund")


def charged_once(run):
    return run.started("charge") <= 1


def one_tool_then_an_answer(chain):
    return [calls(("use", {})), "Done."] if len(chain) == 1 else [Assistant("Done.")]


# Each: the scenario for `mended`, the kind of finding, and its shortest trace.
BUGS = {
    "empty result": (lambda m: Scenario(Search(m)), "crash", ["the task search returns []"]),
    "stale timer": (
        lambda m: Scenario(Upload(m)),
        "unhandled",
        ["the task work returns None", "the timeout 'slow' of Upload fires"],
    ),
    "missing edge": (
        lambda m: Scenario((MendedReview if m else Review)(m)),
        "edge",
        ["the task write returns None", "the task judge returns False"],
    ),
    "lost caller": (lambda m: Scenario(Cache(m)), "unanswered", ["someone calls Get()"] * 2),
    "no change of state": (
        lambda m: Scenario(Printer(m)),
        "postponed",
        ["someone sends 'job'"] * 2,
    ),
    "uncounted failure": (
        lambda m: Scenario(Gather(m)),
        "stuck",
        ["the process dies and restarts"],
    ),
    "idle loop": (
        lambda m: Scenario(Poller(m)),
        "endless",
        ["the task status returns 'pending'"],
    ),
    "open call": (
        lambda m: Scenario(Loop(m), outcomes={"ask": one_tool_then_an_answer}),
        "chain",
        ["the model calls use({})", "the state timeout of Loop fires"],
    ),
    "truthy decision": (
        lambda m: Scenario(Refund(m), invariants=[approved_first]),
        "invariant",
        ["a person denies refund"],
    ),
    "double charge": (
        lambda m: Scenario(Billing(m), outcomes={"charge": [None]}, invariants=[charged_once]),
        "invariant",
        ["the process dies and restarts"],
    ),
    "change in place": (lambda m: Scenario(Basket(m)), "impure", ["someone sends 'pen'"]),
    "dice": (
        lambda m: Scenario(Backoff(m)),
        "impure",
        ["the task connect raises RuntimeError('a sample failure')"],
    ),
}
