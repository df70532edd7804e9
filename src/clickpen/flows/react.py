"""ReAct: reasoning -> calling_tools (-> approving) -> waiting -> observing -> reasoning or done.

To make it your own, copy this file and add a state: it imports from public modules only. The base
class, `ToolLoop`, has `reasoning`, the three states that run a reply's tool calls, and `done`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, field
from typing import Any, Generic

from typing_extensions import TypeForm, TypeVar

from clickpen import (
    Answer,
    Chain,
    Done,
    Event,
    Internal,
    Next,
    Outcome,
    delegate,
    fail,
    goto,
    internal,
    state,
)
from clickpen.flows import ToolLoop, Turn, TurnLimit, as_chain, plain_answer
from clickpen.llm import UnsendableChain

T = TypeVar("T", covariant=True, default=str)

DEFAULT_TURNS = 10


class ReAct(ToolLoop[T], Generic[T]):
    """An agent that calls tools until it can answer. docs/react.md explains each field."""

    # `model`, `tools`, `system`, the hooks and the limits on tools are fields of ToolLoop.
    _: KW_ONLY
    output: TypeForm[T] = str  # type: ignore[assignment]
    observing_prompt: str | None = None
    output_prompt: str = "Now give your answer in the required form."
    stop_condition: Callable[[Turn], str | None] = plain_answer
    max_turns: int | None = None
    formatter: Answer[T] | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if self.max_turns is not None and not self.max_turns >= 1:
            raise ValueError(f"max_turns is at least 1, not {self.max_turns}")
        super().__post_init__()
        formatter = None
        if self.output is not str:
            hooks: dict[str, Any] = {
                "before_model": self.before_model,
                "after_model": self.after_model,
            }
            formatter = Answer(self.model, output=self.output, retry=self.retry, **hooks)
        object.__setattr__(self, "formatter", formatter)

    def init(self, input: str | Chain) -> Next[Turn]:
        try:
            chain = as_chain(input, self.system)
        except UnsendableChain as error:
            return fail(error)
        return goto(self.reasoning, internal(), data=Turn.on(chain))

    @state(to=["reasoning", "formatting", "done"])
    def observing(self, event: Event, turn: Turn) -> Next[Turn]:
        """Have the model comment on the results if there is a prompt for that, then decide."""
        prompt = self.observing_prompt
        if isinstance(event, Internal) and not (prompt and turn.results):
            return self._stop_or_continue(turn)
        return self.query_model(event, turn, prompt, with_tools=False, then=self._stop_or_continue)

    def _stop_or_continue(self, turn: Turn) -> Next[Turn]:
        answer, typed = self.stop_condition(turn), turn.typed_reply
        if answer is None:
            return self.next_turn(turn)
        if not isinstance(answer, str):
            raise TypeError(f"a stop condition returns the answer's text or None, not {answer!r}")
        if not self.formatter:
            return self.end_with(answer, turn)
        if typed and typed.problem is None:
            return self.end_with(typed.value, turn)
        prompt = self.output_prompt
        if typed and typed.problem:
            prompt = self.formatter.correction.replace("{problem}", typed.problem)
        return goto(self.formatting, delegate(self.formatter, turn.chain.note(prompt)))

    @state(to=["done"], runs=["formatter"])
    def formatting(self, event: Event, turn: Turn) -> Next[Turn]:
        """Ask for the typed output, if the reply did not have a valid one already."""
        match event:
            case Done(Outcome(output, chain)):
                return self.end_with(output, turn.but(chain=chain))
        return self.otherwise(event, turn)

    def typed_output(self) -> Any:
        """Ask for the type beside the tools, unless a stop condition must first read the prose."""
        return self.output if self.stop_condition is plain_answer else str

    def limit_error(self, turn: Turn) -> TurnLimit | None:
        """Return an error if no turn is left. The default limit does not apply under a budget."""
        limit = self.max_turns or (None if turn.budgeted else DEFAULT_TURNS)
        if limit is None or turn.number < limit:
            return None
        turns = "1 turn" if limit == 1 else f"{limit} turns"
        return TurnLimit(f"no answer within the limit of {turns}", turn.chain, turn.usage)
