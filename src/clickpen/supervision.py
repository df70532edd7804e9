"""The public API of supervision: names, monitors, restarts and ordered shutdown."""

from clickpen.core.actions import monitor
from clickpen.core.errors import NameTaken
from clickpen.core.events import Down, Shutdown, Undelivered
from clickpen.core.orders import Name
from clickpen.core.supervisor import (
    AddChild,
    Child,
    ListChildren,
    RemoveChild,
    Restarting,
    RetryChild,
    Supervisor,
    TooManyRestarts,
)

__all__ = [
    "AddChild",
    "Child",
    "Down",
    "ListChildren",
    "Name",
    "NameTaken",
    "RemoveChild",
    "Restarting",
    "RetryChild",
    "Shutdown",
    "Supervisor",
    "TooManyRestarts",
    "Undelivered",
    "monitor",
]
