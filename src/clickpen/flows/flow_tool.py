"""`FlowTool`: a flow as a tool. An agent runs it as a child, never as a task."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from clickpen.core.machine import AnyMachine, Machine
from clickpen.flows.wrapper import as_chain, input_for, takes, takes_text
from clickpen.llm.tools import ApprovalRule, Tool, tool


class FlowTool(Tool):
    """A tool that runs any machine. Its one parameter, `input`, is the machine's input.

    Args:
        name: By default the class's name, as in `order_desk` for `OrderDesk`.
        description: By default the class's docstring. A built-in flow needs one of yours.
        idempotent: True if running the flow twice is harmless.
        approval: True if a person must approve each call, or a function of `input` that decides.
        when: A function that hides the tool while it is false, as for `@tool`.
        alone: True if no other call of the same reply may run at the same time, as for `@tool`.
    """

    def __init__(
        self,
        flow: AnyMachine,
        name: str | None = None,
        description: str | None = None,
        *,
        idempotent: bool = False,
        approval: ApprovalRule = False,
        when: Callable[..., Any] | None = None,
        alone: bool = False,
    ) -> None:
        if not isinstance(flow, Machine):
            raise TypeError(f"FlowTool takes a machine, not {flow!r}")
        cls = type(flow)
        if description is None and cls.__module__.startswith("clickpen."):
            raise TypeError(
                f"tell the model what this {cls.__name__} is for: FlowTool(flow, name, description)"
            )
        self.flow = flow
        self._takes_text = takes_text(flow)

        def with_input(input: Any) -> None: ...
        def without_input() -> None: ...

        with_input.__annotations__["input"] = str if self._takes_text else flow._types[0]
        stub = without_input if takes(flow, None) and not self._takes_text else with_input
        stub.__name__ = name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        super().__init__(
            tool(stub, idempotent=idempotent, approval=approval, when=when, alone=alone)
        )
        doc = cls.__doc__ or ""
        generated = doc.startswith(f"{cls.__name__}(")  # A dataclass defaults to its signature.
        self.description = inspect.cleandoc(description or ("" if generated else doc))

    def input(self, arguments: str) -> Any:
        """Return the machine's input for a call, or raise `InvalidArguments`."""
        value: Any = self.validate(arguments).get("input")
        return input_for(self.flow, as_chain(value)) if self._takes_text else value
