"""The engine, for writing a driver of your own: `start`, `step`, signals and effects.

Everything for writing a machine is imported from `clickpen`.
"""

from typing import TYPE_CHECKING

from clickpen.core.errors import InvalidAction, InvalidMachine, Unstorable
from clickpen.lazy import lazy_exports

if TYPE_CHECKING:
    from clickpen.core import effects, signals
    from clickpen.core.engine import start, step
    from clickpen.core.snapshot import Snapshot
    from clickpen.core.table import Cursor
else:
    _EXPORTS = {
        ".effects": "effects",
        ".engine": "start step",
        ".signals": "signals",
        ".snapshot": "Snapshot",
        ".table": "Cursor",
    }
    __getattr__ = lazy_exports(__name__, _EXPORTS)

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
