"""An agent inside a machine of your own, which gives it a deadline.

clickpen graph examples/deadline.py:desk
clickpen run examples/deadline.py:desk "Where is order 1042?"
"""

from shop_tools import order_status

from clickpen import (
    Done,
    Event,
    Failed,
    Machine,
    Next,
    Outcome,
    ReAct,
    Timeout,
    delegate,
    fail,
    goto,
    state,
    state_timeout,
)


class Desk(Machine[str, None, str]):
    agent: ReAct
    seconds: float

    def init(self, question: str) -> Next[None]:
        return goto(self.answering, delegate(self.agent, question), state_timeout(self.seconds))

    @state(runs=["agent"])
    def answering(self, event: Event, data: None) -> Next[None]:
        match event:
            case Done(Outcome(answer)):
                return self.stop(answer)
            case Timeout():  # ending cancels the agent, with its request or its tools
                return self.stop("This is taking a while. A person will write to you.")
            case Failed(error):
                return fail(error)
        return None


desk = Desk(ReAct(tools=[order_status]), seconds=600)
