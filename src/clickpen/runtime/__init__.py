"""The updates in a run's stream. `Runtime`, `Ref` and `run` are imported from `clickpen`.

This package executes the effects of `step` on asyncio, and has no rules of its own.
"""

from clickpen.core.errors import Overloaded
from clickpen.core.updates import (
    Emitted,
    Gap,
    PartialOutput,
    Progress,
    Reasoning,
    Retrying,
    ToolProgress,
    Transition,
    Update,
)
from clickpen.runtime.logs import RunFilter

__all__ = [
    "Emitted",
    "Gap",
    "Overloaded",
    "PartialOutput",
    "Progress",
    "Reasoning",
    "Retrying",
    "RunFilter",
    "ToolProgress",
    "Transition",
    "Update",
]
