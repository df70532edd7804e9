"""What a `Server` accepts. Functions become their names here, so that a message can be stored."""

from dataclasses import dataclass
from typing import Any, Unpack

from clickpen.core.events import Request
from clickpen.stateless.actions import Instruction, Params, Plan, instructions, name_of
from clickpen.stateless.agent import Agent, Changes
from clickpen.stateless.options import Options, Settings, settle
from clickpen.stateless.runners import Runner, check_runner
from clickpen.stateless.values import named


@dataclass(frozen=True, init=False)
class Command(Request[Agent[Any]]):
    """`cmd` as a message, with the same arguments. The reply is the agent, once it is done."""

    instructions: tuple[Instruction, ...]
    state: dict[str, Any]
    runner: str | None
    settings: Settings

    def __init__(
        self,
        actions: Plan = (),
        params: Params | None = None,
        *,
        state: Changes | None = None,
        context: object = None,
        runner: Runner | None = None,
        **options: Unpack[Options],
    ) -> None:
        if runner is not None:
            check_runner(runner)
        vars(self).update(
            instructions=tuple(each for _, each in instructions(actions, params, context)),
            state=named(state, "the state"),
            runner=runner and name_of(runner),
            settings=settle(options),
        )


@dataclass(frozen=True)
class GetAgent(Request[Agent[Any]]):
    """Asks for the agent as the last finished run left it. It is answered at once."""


@dataclass(frozen=True)
class Pause(Request[None]):
    """Start no more runs until `Resume`. One that is under way finishes."""


@dataclass(frozen=True)
class Resume(Request[None]):
    """Carry on after a `Pause`."""
