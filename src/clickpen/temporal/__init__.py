"""Run machines on a Temporal cluster. docs/temporal.md says how a run maps to a workflow."""

from clickpen.extras import requires_extra

with requires_extra("temporal", "Temporal"):
    import temporalio  # noqa: F401

from clickpen.temporal.runtime import TemporalRuntime

__all__ = ["TemporalRuntime"]
