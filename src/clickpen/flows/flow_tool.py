"""A flow as a tool. The agent that has it runs it as a child, never as a task."""

import inspect
import re
from typing import Any

from clickpen.core.machine import AnyMachine, Machine
from clickpen.flows.agent import as_chain, input_for, takes
from clickpen.llm.chain import Chain
from clickpen.llm.tools import Rule, Tool, tool


class FlowTool(Tool):
    """Any machine, for a model to call. Its one parameter, `input`, is the machine's input.

    Args:
        name: By default the class's name, as in `order_desk` for `OrderDesk`.
        description: By default the class's docstring. A built-in flow needs one of yours.
        idempotent: Whether running it twice is harmless.
        approval: Whether a person must approve each call: True, or a function of `input`.
    """

    def __init__(
        self,
        flow: AnyMachine,
        name: str | None = None,
        description: str | None = None,
        *,
        idempotent: bool = False,
        approval: Rule = False,
    ) -> None:
        if not isinstance(flow, Machine):
            raise TypeError(f"FlowTool takes a machine, not {flow!r}")
        cls = type(flow)
        if description is None and cls.__module__.startswith("clickpen."):
            raise TypeError(
                f"tell the model what this {cls.__name__} is for: FlowTool(flow, name, description)"
            )
        self.flow = flow
        self._takes_text = takes(flow, "") or takes(flow, Chain())

        def with_input(input: Any) -> None: ...
        def without_input() -> None: ...

        with_input.__annotations__["input"] = str if self._takes_text else flow._types[0]
        stub = without_input if takes(flow, None) and not self._takes_text else with_input
        stub.__name__ = name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        super().__init__(tool(stub, idempotent=idempotent, approval=approval))
        own = cls.__doc__ if not (cls.__doc__ or "").startswith(f"{cls.__name__}(") else ""
        self.description = inspect.cleandoc(description or own or "")

    def input(self, arguments: str) -> Any:
        """The machine's input for a call, or `InvalidArguments`."""
        value: Any = self.validate(arguments).get("input")
        return input_for(self.flow, as_chain(value)) if self._takes_text else value
