"""A machine whose behaviour a test gives as functions, so that each test reads on its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clickpen import Machine, Request, goto, state


@dataclass(frozen=True)
class Question(Request[str]):
    text: str = ""


@dataclass(frozen=True)
class Permit(Request[int]):
    amount: int = 0


class OutOfStock(Exception):
    def __init__(self, item, left):
        super().__init__(f"only {left} of {item}")
        self.left = left


def nothing(*arguments):
    return None


class Probe(Machine[Any, Any, Any]):
    """Starts in `a` with `first(self)` as its actions. `on(self, state, event, data)` handles."""

    accepts = str | int | Question
    events = Permit
    raises = OutOfStock

    on: Callable = nothing
    first: Callable = lambda self: ()
    inner: Any = None
    body: Callable = nothing
    keeps: Callable = lambda data, inner: inner
    last: Callable = nothing

    def init(self, input):
        return goto(self.a, *self.first(self), data=input)

    @state(to=["b"])
    def a(self, event, data):
        return self.on(self, "a", event, data)

    @state(to=["a"])
    def b(self, event, data):
        return self.on(self, "b", event, data)

    def settle(self, state, data, inner):
        return self.keeps(data, inner)

    def terminate(self, outcome, state, data):
        return self.last(outcome, state, data)

    async def work(self, *arguments):
        return await self.body(self, *arguments)

    def blocking(self, *arguments):
        return self.body(self, *arguments)

    async def count(self) -> list[int]: ...


class Listener(Probe):
    answers = Permit


class Deaf(Probe):
    accepts = ()
