"""What a wrapper is told when a deploy puts it around a flow that is already running.

A wrapper is any machine with a field `flow` and a method `join_running(self, running)`. The method
stands in for `init`, and returns a `goto` with the state, the data, any timers, and the `delegate`
of `self.flow`. That action adopts the running flow, so its input is ignored.
"""

from dataclasses import dataclass
from typing import Any

from clickpen.core.machine import AnyMachine, Machine


@dataclass(frozen=True)
class RunningFlow:
    """The argument of `join_running`: the flow that a new wrapper finds inside itself."""

    partial: Any  # what the flow's `settle` returns: for an agent, an `Outcome` with no output
    waiting: tuple[Any, ...]  # the approvals and questions that wait in it, at any depth
    outer: Any  # the data of the flow that delegated to it, or None


def inner_flow(machine: AnyMachine) -> AnyMachine | None:
    """Return the machine in the field `flow`, if there is one."""
    flow = getattr(machine, "flow", None) if "flow" in machine.__dataclass_fields__ else None
    return flow if isinstance(flow, Machine) else None


def is_wrapper(machine: AnyMachine) -> bool:
    return inner_flow(machine) is not None and hasattr(machine, "join_running")


def wrapper_stack(machine: AnyMachine) -> list[AnyMachine]:
    """Return the machine and those that it wraps, down to the first that is no wrapper."""
    inner = inner_flow(machine) if is_wrapper(machine) else None
    return [machine, *(wrapper_stack(inner) if inner else ())]
