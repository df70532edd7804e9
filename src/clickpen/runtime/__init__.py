"""What a run tells those who watch it. `Runtime`, `Ref` and `run` are imported from `clickpen`.

This package carries out the effects of `step` on asyncio, and decides nothing itself.
"""

from clickpen.core.errors import Overloaded
from clickpen.core.updates import Emitted, Gap, Progress, Retrying, Transition, Update
from clickpen.runtime.logs import RunFilter

__all__ = [
    "Emitted",
    "Gap",
    "Overloaded",
    "Progress",
    "Retrying",
    "RunFilter",
    "Transition",
    "Update",
]
