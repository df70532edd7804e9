"""Tools that put a question to the user.

For `ask_user` and its like, an agent waits for the answer, and runs no function. An MCP tool asks
in the course of its work: its task ends with a `ToolQuestion`, and another task takes the answer.
"""

import json
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, NoReturn

from clickpen.core.questions import TEXT, UserAnswer, choices_in, schema_problem
from clickpen.functions import TOOL_MARK, format_validation_errors, mark, to_text
from clickpen.json_schemas import for_pydantic, json_schema
from clickpen.llm.messages import ToolResult

ASK = "Ask the user a question, and wait for the answer. Use it when only the user can know."


@dataclass(frozen=True, slots=True)
class ToolQuestion(ToolResult):
    """What a tool's task returns to ask the user `text`. It is no result, and enters no chain."""

    schema: dict[str, Any] = field(default_factory=dict)
    state: str = ""  # what the tool needs in order to go on
    timeout: float | None = None


@dataclass
class ToolDialogue:
    """What a running tool and its agent tell each other about a question."""

    call_id: str
    state: str = ""  # that of the call's last question, if it has asked one
    answer: UserAnswer | None = None  # It is None if nobody has answered that question.
    question: ToolQuestion | None = None

    def ask(self, text: str, schema: dict[str, Any], state: str, timeout: float | None) -> None:
        """Ask the user. What the tool then returns is ignored, and it runs again with `state`."""
        self.question = ToolQuestion(
            self.call_id, text, schema=schema, state=state, timeout=timeout
        )


DIALOGUE: ContextVar[ToolDialogue | None] = ContextVar("clickpen tool question", default=None)


@dataclass(frozen=True)
class AnswerType:
    """The type of a question's answers."""

    hint: Any

    @cached_property
    def _adapter(self) -> Any:
        from pydantic import TypeAdapter

        return TypeAdapter(for_pydantic(self.hint))

    @cached_property
    def schema(self) -> dict[str, Any]:
        return TEXT if self.hint is str else json_schema(self._adapter)

    def read(self, text: str) -> str:
        """Return an answer as the model gets it, or raise `ValueError` if its type rejects it."""
        from pydantic import ValidationError

        if self.hint is str:
            return text
        readings, problem = [json.dumps(text), text], ""
        for reading in readings if self.schema.get("type") == "string" else readings[::-1]:
            try:
                return to_text(self._adapter.validate_json(reading))
            except ValidationError as error:
                problem = problem or format_validation_errors(error, "answer")
        raise ValueError(problem)


def question_tool(
    name: str, description: str = ASK, *, answer: Any = str, choices: bool = False
) -> Callable[..., Any]:
    """Return a tool like `ask_user`. `tool(...)` can add a `timeout` or a `when` to it.

    Args:
        answer: The type of an answer. Any but `str`, `bool`, a `Literal` or an enum needs the
            `jsonschema` extra.
        choices: True if the model also lists the answers that the user may choose from.
    """
    if not (isinstance(name, str) and isinstance(description, str)):
        raise TypeError('write question_tool("ask_age", "A description.", answer=int)')
    if isinstance(answer, list | tuple | set) or not isinstance(choices, bool):
        raise TypeError('give fixed choices as a type: answer=Literal["red", "blue"]')
    if choices and answer is not str:
        raise TypeError("with choices=True the model lists the answers, so leave out answer=")
    expected = AnswerType(answer)
    if expected.schema != TEXT and not choices_in(expected.schema):
        schema_problem(expected.schema, None)  # This raises now if the extra is missing.

    def free(question: str) -> NoReturn:
        raise RuntimeError(f"{name} only works as a tool of an agent such as ReAct")

    def listed(question: str, choices: list[str]) -> NoReturn:
        free(question)

    function: Any = listed if choices else free
    if choices:
        from pydantic import Field

        function.__annotations__["choices"] = Annotated[list[str], Field(min_length=2)]
    function.__name__, function.__doc__ = name, description
    marked: Callable[..., Any] = mark(
        function, TOOL_MARK, {"name": name, "idempotent": True, "answer": expected}
    )
    return marked


ask_user = question_tool("ask_user")
