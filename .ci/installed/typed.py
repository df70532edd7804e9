"""A user's file, for mypy. Each `ignore` is an error itself unless mypy finds that mistake."""

from dataclasses import dataclass
from typing import assert_type

from clickpen import Call, Event, Machine, Next, ReAct, Request, goto, reply, run_sync, state
from clickpen.flows import Block
from clickpen.llm import User


@dataclass(frozen=True)
class Total(Request[int]):
    pass


class Till(Machine[None, int, str]):
    accepts = Total

    def init(self, input: None) -> Next[int]:
        return goto(self.open, data="none")  # type: ignore[arg-type]

    @state
    def open(self, event: Event, cents: int) -> Next[int]:
        match event:
            case Call(Total() as total):
                return self.stop(cents, reply(total, cents))  # type: ignore[arg-type]
        return goto(self.opne)  # type: ignore[attr-defined]


assert_type(run_sync(Till()), str)
assert_type(run_sync(ReAct(output=list[int]), "Count"), list[int])
assert_type((User("Hi").text, Block("No").reason), tuple[str, str])
