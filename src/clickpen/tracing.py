"""The tracer's interface and its one global slot, which is None until `clickpen.otel` sets it.

There are four hooks: the runtime reports effects and tasks, and `Model.complete` and `Tool.run`
report their calls. Those two need no runtime, and take their parent span from the current context.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class RunTracer(Protocol):
    """Traces one run and its children while this process has them loaded. It never raises."""

    def origin(self) -> str:
        """Start the trace, and return the context to store so that another process can join it."""

    def record(self, effects: Sequence[Any]) -> None:
        """Record effects that are about to be carried out."""

    def perform(self, effect: Any) -> Callable[[], Awaitable[Any]]:
        """Return a traced call of the method of a `StartTask` that `record` has just seen."""

    def leave(self, why: str) -> None:
        """End the open spans, because this process has unloaded a run that has not ended."""


class Tracer(Protocol):
    def run_tracer(self, tree: Any, origin: str | None) -> RunTracer:
        """`origin` is None for a new run, and empty for a stored one that was not traced."""

    async def request(self, model: Any, chain: Any, tools: Any, schema: Any, on_text: Any) -> Any:
        """Call `model.request`."""

    def responding(self, id: str) -> None:
        """Record the provider's id for the response to the current request."""

    async def tool(self, name: str, arguments: str, work: Callable[[], Awaitable[T]]) -> T:
        """Run a tool's call. `work` returns its result, as text or as a `ToolResult`."""


tracer: Tracer | None = None


def trace_run(tree: Any, origin: str | None = None) -> RunTracer | None:
    return tracer.run_tracer(tree, origin) if tracer else None
