"""The engine, for those who drive it themselves: `start`, `step`, and what goes in and out.

Everything for writing a machine is imported from `clickpen`.
"""

from clickpen.core import effects, signals
from clickpen.core.engine import start, step
from clickpen.core.errors import InvalidAction, InvalidMachine, Unstorable
from clickpen.core.snapshot import Snapshot
from clickpen.core.table import Cursor

__all__ = [
    "Cursor",
    "InvalidAction",
    "InvalidMachine",
    "Snapshot",
    "Unstorable",
    "effects",
    "signals",
    "start",
    "step",
]
