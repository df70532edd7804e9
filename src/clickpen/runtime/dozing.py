"""A run that only waits keeps little but its snapshot, as a hibernating Erlang process does.

Its queues and tables are several times the size of that, and all are empty. So they are deleted,
and the process takes a class that makes them again when one is asked for. A process that is awake
pays nothing for this. Another thread may read a `Ref`, and so wake one: hence the lock.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from typing import TYPE_CHECKING, Any

from clickpen.core.family import Family
from clickpen.runtime.crew import Crew
from clickpen.runtime.process import RECENT

if TYPE_CHECKING:
    from clickpen.runtime.memory import InMemory

_LOCK = threading.Lock()
_EMPTY: dict[Any, Any] = {}  # a step copies a frame's tables before it changes them


def doze(process: InMemory, kind: type[InMemory]) -> None:
    """Unless it has children, or has found something to do."""
    family, crew = process.family, process.crew
    busy = process.mailbox or process._owed or process.callers or crew.busy or family.mail
    if busy or process.trail or len(family.runs) > 1 or len(process.feeds) > 1:
        return
    feed = process.feeds[family.id]
    feed.snapshot = family.root
    for frame in family.root.frames:
        frame.timers, frame.work = frame.timers or _EMPTY, frame.work or _EMPTY
        frame.gates, frame.owed = frame.gates or _EMPTY, frame.owed or _EMPTY
    recent = (sys.intern(str(each)) for each in process._recent.get(family.id, ()))
    with _LOCK:
        process.kept = family.machine, feed, crew if crew.timers else None, *recent
        # An idle run takes 4.7 KB awake and under 1 KB like this. The class is swapped because
        # `__getattr__` on `InMemory` itself would make every step a tenth slower (Python 3.11).
        process.__class__ = kind
        del process.family, process.feeds, process.mailbox, process.callers
        del process.crew, process._recent, process._owed


def wake(process: InMemory, kind: type[InMemory]) -> None:
    with _LOCK:
        if process.kept is None:
            return
        (machine, feed, crew, *recent), process.kept = process.kept, None
        process.family = Family(machine, root := feed.snapshot)
        process.feeds, process._recent = {root.id: feed}, {root.id: deque(recent, RECENT)}
        process.mailbox, process.callers, process._owed = deque(), {}, []
        process.crew = crew or Crew(process.host, process.post)
        process.__class__ = kind
