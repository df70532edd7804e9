"""The agents' options, messages and errors, and the base classes for agents of your own.

The built-in agents are imported from `clickpen`. react.py imports from public modules only, so it
can be copied. The other agents use private helpers, so write your own on `Wrapper` instead.
"""

from typing import TYPE_CHECKING

from clickpen.core.events import Poll
from clickpen.lazy import lazy_exports

if TYPE_CHECKING:
    from clickpen.core.joining import RunningFlow
    from clickpen.flows.budget import BudgetExceeded
    from clickpen.flows.classifiers import ByExamples, ByLength, ByModel, ByPattern
    from clickpen.flows.conversation import Answered, CancelTurn, GetChain
    from clickpen.flows.flow_tool import FlowTool
    from clickpen.flows.orchestrate import Subtask
    from clickpen.flows.protocol import (
        AfterModel,
        BeforeModel,
        BeforeTool,
        GetAnswer,
        Paused,
        ReplyCutOff,
        Steering,
        TurnLimit,
        task_kind,
    )
    from clickpen.flows.question_tools import question_tool
    from clickpen.flows.reflect import Critique, NotAccepted
    from clickpen.flows.request import ModelRequest
    from clickpen.flows.router import Chosen, Route
    from clickpen.flows.team import HandoffLimit, Speaker
    from clickpen.flows.tool_loop import ToolLoop
    from clickpen.flows.turn import Turn, plain_answer
    from clickpen.flows.verdicts import Block, Blocked, Rewrite, SendBack
    from clickpen.flows.wrapper import Wrapper, as_chain, input_for
else:
    _EXPORTS = {
        "clickpen.core.joining": "RunningFlow",
        ".budget": "BudgetExceeded",
        ".classifiers": "ByExamples ByLength ByModel ByPattern",
        ".conversation": "Answered CancelTurn GetChain",
        ".flow_tool": "FlowTool",
        ".orchestrate": "Subtask",
        ".protocol": "AfterModel BeforeModel BeforeTool GetAnswer Paused ReplyCutOff Steering "
        "TurnLimit task_kind",
        ".question_tools": "question_tool",
        ".reflect": "Critique NotAccepted",
        ".request": "ModelRequest",
        ".router": "Chosen Route",
        ".team": "HandoffLimit Speaker",
        ".tool_loop": "ToolLoop",
        ".turn": "Turn plain_answer",
        ".verdicts": "Block Blocked Rewrite SendBack",
        ".wrapper": "Wrapper as_chain input_for",
    }
    __getattr__ = lazy_exports(__name__, _EXPORTS)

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
    "HandoffLimit",
    "ModelRequest",
    "NotAccepted",
    "Paused",
    "Poll",
    "ReplyCutOff",
    "Rewrite",
    "Route",
    "RunningFlow",
    "SendBack",
    "Speaker",
    "Steering",
    "Subtask",
    "ToolLoop",
    "Turn",
    "TurnLimit",
    "Wrapper",
    "as_chain",
    "input_for",
    "plain_answer",
    "question_tool",
    "task_kind",
]
