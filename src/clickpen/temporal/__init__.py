"""The same machines on a Temporal cluster. docs/temporal.md says how they are laid out there."""

try:
    import temporalio  # noqa: F401
except ImportError as error:
    raise ImportError("Temporal needs: pip install 'clickpen[temporal]'") from error

from clickpen.temporal.runtime import TemporalRuntime

__all__ = ["TemporalRuntime"]
