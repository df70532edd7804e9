"""What the agents take, say and raise. The agents themselves are imported from `clickpen`.

Each agent is a machine in one file, which can be copied and changed.
"""

from typing import TYPE_CHECKING

from clickpen.lazy import found_in

if TYPE_CHECKING:
    from clickpen.core.events import Poll
    from clickpen.flows.budget import BudgetExceeded
    from clickpen.flows.classifiers import ByExamples, ByLength, ByModel, ByPattern
    from clickpen.flows.conversation import Answered, CancelTurn, GetChain
    from clickpen.flows.flow_tool import FlowTool
    from clickpen.flows.guardrail import Block, Blocked, Rewrite, SendBack
    from clickpen.flows.orchestrate import Subtask
    from clickpen.flows.protocol import (
        AfterModel,
        BeforeModel,
        BeforeTool,
        GetAnswer,
        Paused,
        Steering,
        TurnLimit,
    )
    from clickpen.flows.reflect import Critique, NotAccepted
    from clickpen.flows.router import Chosen, Route
    from clickpen.flows.turn import Turn, plain_answer
else:
    __getattr__ = found_in(
        __name__,
        ".protocol",
        ".budget",
        ".classifiers",
        ".conversation",
        ".flow_tool",
        ".guardrail",
        ".orchestrate",
        ".reflect",
        ".router",
        ".turn",
        "clickpen.core.events",
    )

__all__ = [
    "AfterModel",
    "Answered",
    "BeforeModel",
    "BeforeTool",
    "Block",
    "Blocked",
    "BudgetExceeded",
    "ByExamples",
    "ByLength",
    "ByModel",
    "ByPattern",
    "CancelTurn",
    "Chosen",
    "Critique",
    "FlowTool",
    "GetAnswer",
    "GetChain",
    "NotAccepted",
    "Paused",
    "Poll",
    "Rewrite",
    "Route",
    "SendBack",
    "Steering",
    "Subtask",
    "Turn",
    "TurnLimit",
    "plain_answer",
]
