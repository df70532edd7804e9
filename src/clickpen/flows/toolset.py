"""An agent's tools: which calls may start together, and how one call becomes its result.

Every result passes the `after_tool` hooks before it is cut to length, traced or stored.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from clickpen import tracing
from clickpen.core.errors import Crashed, OutcomeUnknown, Raised, error_location
from clickpen.core.machine import AnyMachine, Machine
from clickpen.flows.changing_tools import ChangingTools, source_of
from clickpen.flows.client import ClientTools, client_tool
from clickpen.flows.doubts import NOT_RUN
from clickpen.flows.flow_tool import FlowTool
from clickpen.flows.question_tools import DIALOGUE, ToolDialogue
from clickpen.flows.wrapper import memory_types_in
from clickpen.functions import TOOL_MARK, InvalidArguments, mark
from clickpen.injection import Injector, MemoryScope, hooks_of
from clickpen.llm.chain import Chain
from clickpen.llm.hosted import HostedTool
from clickpen.llm.messages import CallStatus, ToolCall, ToolResult
from clickpen.llm.tools import COLLECTED, Collected, Tool, ToolHidden, toolbox

if TYPE_CHECKING:
    from logging import Logger


@dataclass(frozen=True, slots=True)
class DetailedResult(ToolResult):
    """A tool's result with details for the step that takes it. The chain gets only `plain()`."""

    memory: tuple[Any, ...] = ()  # the memories that the call changed
    location: str = ""  # the file and line at which the tool raised

    def plain(self) -> ToolResult:
        parts = self.call_id, self.text, self.error, self.attachments, self.status, self.ran_with
        return ToolResult(*parts)


def with_details(result: ToolResult, memory: tuple[Any, ...], location: str = "") -> ToolResult:
    if not (memory or location):
        return result
    parts = result.call_id, result.text, result.error, result.attachments, result.status
    return DetailedResult(*parts, memory=memory, location=location)


class _ToolsByName(dict[str, Tool]):
    def __missing__(self, name: str) -> Tool:
        return _stand_in(name)


def _stand_in(name: str) -> Tool:
    """Stand in for a tool that a deploy removed while its call waited. It never runs."""

    def removed() -> None: ...

    return Tool(mark(removed, TOOL_MARK, {"name": name, "when": lambda: False}))


class Toolset:
    """`all` has the tools to offer, and `runnable` those that are not hosted by the provider.

    Args:
        readers: The agent's other functions that may read a memory, such as its prompt.
    """

    def __init__(
        self,
        tools: Iterable[Callable[..., Any] | Tool | AnyMachine],
        after_tool: object,
        max_result: int,
        readers: Sequence[Injector],
    ) -> None:
        if not isinstance(tools, Iterable):
            raise TypeError("tools is a list: write tools=[function]")
        named = toolbox(FlowTool(tool) if isinstance(tool, Machine) else tool for tool in tools)
        self.all = tuple(named.values())
        self.changing = ChangingTools(named, _stand_in) if any(map(source_of, self.all)) else None
        self.runnable: Mapping[str, Tool] = self.changing or _ToolsByName(
            item for item in named.items() if not isinstance(item[1], HostedTool)
        )
        self.may_ask = any(source._asks for source in filter(None, map(source_of, self.all)))
        self.flows = {n: tool.flow for n, tool in named.items() if isinstance(tool, FlowTool)}
        self.questions = {name for name, tool in named.items() if tool._answer}
        self.handoffs = {name: tool._handoff for name, tool in named.items() if tool._handoff}
        self.hides_some = any(tool._when for tool in self.all)
        self.hooks = hooks_of(after_tool, "after_tool", ["the ToolResult"], ["call"])
        self.injectors: list[Tool | Injector] = [*self.all, *self.hooks, *readers]
        self.memory_types = {cls: None for user in self.injectors for cls in user.memory_types}
        self._max_result = max_result
        self.of_client: dict[str, Tool] = {}

    def with_client_tools(self, memory: tuple[Any, ...]) -> Toolset:
        """Return these tools with those of a front end, if a chain's memory has any."""
        for value in memory:
            if type(value) is ClientTools:
                taken = {*self.runnable, *(tool.name for tool in self.all)}
                wider = copy(self)
                wider.of_client = {
                    s.name: client_tool(s) for s in value.specs if s.name not in taken
                }
                wider.runnable = ChainMap(wider.of_client, self.runnable)  # type: ignore[arg-type]
                wider.questions = self.questions | wider.of_client.keys()
                return wider
        return self

    @property
    def idempotent(self) -> set[str]:
        return {name for name, tool in self.runnable.items() if tool.idempotent}

    def shared_memory(self, name: str, chain: Chain) -> list[type]:
        """Return the memories that a call may change. A flow shares those that its caller has."""
        if name not in self.flows:
            return list(self.runnable[name]._changes)
        own = {*self.memory_types, *map(type, chain.memory)}
        return [cls for cls in self._flow_memories[name] if cls in own]

    @cached_property
    def _flow_memories(self) -> dict[str, list[type]]:
        return {name: memory_types_in(flow) for name, flow in self.flows.items()}

    @cached_property
    def _scheduled(self) -> set[str]:
        """The tools whose calls may wait for others, or have a time limit of their own."""
        tools = self.runnable.items()
        names = {name for name, tool in tools if tool._timeout or tool._alone or tool._changes}
        return names | {name for name, classes in self._flow_memories.items() if classes}

    def times_each(self, calls: Iterable[ToolCall]) -> bool:
        """Return True if each call of this reply gets its own timer, in place of one for all."""
        if self.may_ask:  # A call's timer stops while its question waits.
            return True
        return bool(self._scheduled) and any(call.name in self._scheduled for call in calls)

    def startable(
        self, running: Sequence[ToolCall], allowed: Sequence[ToolCall], chain: Chain, limit: int
    ) -> Sequence[ToolCall]:
        """Return the allowed calls that can start now, in the order of the reply.

        Flows and functions are counted apart, so that no function times out queued behind a flow.
        """
        if not self._scheduled and len(running) + len(allowed) <= limit:
            return allowed
        counts, taken, calls = {"flow": 0, "function": 0}, set[type](), []
        for index, call in enumerate((*running, *allowed)):
            tool = self.runnable.get(call.name)  # A deploy may have removed a running call's tool.
            alone = bool(tool and tool._alone)
            if alone and index:
                break
            memories = self.shared_memory(call.name, chain) if tool else []
            kind = "flow" if call.name in self.flows else "function"
            if taken.isdisjoint(memories):
                counts[kind] += 1
                if counts[kind] <= limit and index >= len(running):
                    calls.append(call)
            taken.update(memories)
            if alone:
                break
        return calls

    def reject(self, call: ToolCall, offered: Sequence[str] | None) -> ToolResult | None:
        """Return an error for an unknown or hidden tool, or for JSON that no guard could check."""
        if call.name not in self.runnable or not (offered is None or call.name in offered):
            known = [name for name in self.runnable if offered is None or name in offered]
            why = f"There is no tool called {call.name!r}. The tools are: "
            why += f"{', '.join(known) or 'none'}."
        else:
            try:
                _ = call.args
            except ValueError as error:
                why = f"{call.name} did not run. arguments: Invalid JSON: {error}"
            else:
                return None
        return ToolResult(call.id, self.truncate(why), True, (), "not_run")

    def extra_handoffs(self, calls: Iterable[ToolCall]) -> list[str]:
        """Return the ids of a reply's handoffs after its first."""
        return [call.id for call in calls if call.name in self.handoffs][1:]

    def handoff_in(self, calls: Iterable[ToolCall], results: Iterable[ToolResult]) -> str | None:
        """Return the agent that one of these calls has handed the conversation to."""
        done = {result.call_id for result in results if result.status == "done"}
        return next(filter(None, (self.handoffs.get(c.name) for c in calls if c.id in done)), None)

    def unordered(self, calls: Sequence[ToolCall], waiting: Container[str]) -> set[str]:
        """Return the ids of the calls that no `alone` tool orders after one that is waiting."""
        ids, behind = set(), False
        for call in calls:
            alone = call.name in self.runnable and self.runnable[call.name]._alone
            if alone and (behind or call.id in waiting):
                break
            behind = behind or call.id in waiting
            ids.add(call.id)
        return ids

    def run(
        self, call: ToolCall, context: object, key: str, memory: tuple[Any, ...]
    ) -> Awaitable[ToolResult]:
        """Run one function. Its exception, other than `OutcomeUnknown`, becomes the result."""
        if self.hooks and tracing.tracer:  # The span must not show what a hook removes.
            work = partial(self._run, call, context, key, memory)
            return tracing.tracer.tool(call.name, call.arguments, work)
        return self._run(call, context, key, memory)

    async def _run(
        self, call: ToolCall, context: object, key: str, memory: tuple[Any, ...]
    ) -> ToolResult:
        tool, collected = self.runnable[call.name], Collected(traced=bool(self.hooks))
        COLLECTED.set(collected)
        changed: tuple[Any, ...] = ()
        location = ""
        dialogue = DIALOGUE.get() or (ToolDialogue(call.id) if self.may_ask else None)
        # Only a source's own tool may ask. A function that calls one could not be resumed.
        token = dialogue and DIALOGUE.set(dialogue if source_of(tool) else None)
        try:
            if tool.memory_types:
                with MemoryScope(memory) as scope:
                    text = await tool.run(call.arguments, context=context, key=key)
                changed = scope.changed(tool._changes)
            else:
                text = await tool.run(call.arguments, context=context, key=key)
        except (Exception, SystemExit) as error:
            # A traceback may hold what a hook removes, so with hooks it is logged only to debug.
            log = _logger().debug if self.hooks else _logger().info
            log("the tool %s failed", tool.name, exc_info=True)
            if dialogue and dialogue.state and isinstance(error, InvalidArguments | ToolHidden):
                raise OutcomeUnknown(f"{tool.name} had begun, and cannot go on") from None
            if not isinstance(error, OutcomeUnknown):
                result = error_result(call.id, error)
                location = error_location(error) if result.status == "failed" else ""
            elif self.hooks:  # Its text would be stored and traced without passing the hooks.
                raise OutcomeUnknown(f"{tool.name} may or may not have taken effect") from None
            else:
                raise
        else:
            if dialogue and dialogue.question:
                return dialogue.question
            result = ToolResult(call.id, text, False, collected.files, "done")
        finally:
            if token:
                DIALOGUE.reset(token)
        if self.hooks:
            result = await self.review(call, result, context, (*memory, *changed))
        else:
            result = self.finished(result)
        return with_details(result, changed, location)

    async def review(
        self,
        call: ToolCall,
        result: ToolResult,
        context: object,
        memory: tuple[Any, ...],
    ) -> ToolResult:
        """Pass a result through the hooks. If one fails, the model sees nothing of the result."""
        shown = result
        try:
            with MemoryScope(memory):
                for hook in self.hooks:
                    shown = _checked(await hook.call(context, shown, call=call), shown)
        except Exception as error:
            _logger().exception("an after_tool hook failed on a result of %s", call.name)
            ended = "succeeded" if result.status == "done" else "failed"
            text = f"The call {ended}, but its result is withheld: a hook failed with "
            shown = ToolResult(call.id, text + f"{type(error).__name__}.", result.error)
        if result.status == "failed":
            _logger().info("the tool %s failed: %s", call.name, self.truncate(shown.text))
        return self.finished(replace(shown, call_id=call.id, status=result.status))

    def finished(self, result: ToolResult) -> ToolResult:
        """Cut a result to length."""
        if len(result.text) > self._max_result:
            return replace(result, text=self.truncate(result.text))
        return result

    def truncate(self, text: str) -> str:
        if len(text) <= self._max_result:
            return text
        return f"{text[: self._max_result]}\n[cut off: {len(text):,} characters in all]"


def error_result(id: str, error: BaseException) -> ToolResult:
    error = error.error if isinstance(error, Crashed) else error
    text = str(error) if isinstance(error, Raised) else f"{type(error).__name__}: {error}"
    if isinstance(error, ToolHidden):
        text = f"{NOT_RUN}{error}"
    status: CallStatus = "not_run" if isinstance(error, InvalidArguments | ToolHidden) else "failed"
    return ToolResult(id, text, True, (), status)


def _logger() -> Logger:
    import logging  # Importing an agent does not load it.

    return logging.getLogger("clickpen")


def _checked(returned: object, given: ToolResult) -> ToolResult:
    if returned is None:
        return given
    if not (isinstance(returned, ToolResult) and isinstance(returned.text, str)):
        raise TypeError(
            f"a hook in after_tool returns a ToolResult or None, not {type(returned).__name__}: "
            "make a changed copy with dataclasses.replace(result, text=...)"
        )
    return replace(returned, attachments=tuple(returned.attachments or ()))
