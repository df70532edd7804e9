"""The one place where a tracer is plugged in. `clickpen.otel` does that; until then it is None.

There are four hooks: a family's effects and its tasks, in the runtime; `Model.complete`; and
`Tool.run`. The last two need no runtime, and take their parent from the current context.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol


class Trail(Protocol):
    """Follows one family for as long as this process has it. It never raises."""

    def origin(self) -> str:
        """Begin, and give what a store must keep for another process to go on with the trace."""

    def follow(self, deeds: Sequence[Any]) -> None:
        """Take in effects that are about to be carried out."""

    def perform(self, effect: Any) -> Callable[[], Awaitable[Any]]:
        """What calls the method of a `StartTask` that was among the latest effects."""

    def leave(self, why: str) -> None:
        """This process no longer has the family, which has not ended."""


class Tracer(Protocol):
    def trail(self, family: Any, origin: str | None) -> Trail:
        """`origin` is None for a new run, and empty for a stored one that was not traced."""

    async def request(self, model: Any, chain: Any, tools: Any, schema: Any, on_text: Any) -> Any:
        """Call `model.request`."""

    async def tool(self, tool: Any, arguments: str, context: object, key: str) -> str:
        """Call `tool.call`, and give its result as text."""


tracer: Tracer | None = None


def trail_of(family: Any, origin: str | None = None) -> Trail | None:
    return tracer.trail(family, origin) if tracer else None
