"""A stored family as this process sees it, whichever process holds it. It shows only commits."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from clickpen.core.approvals import Approval
from clickpen.core.errors import NotRunning
from clickpen.core.events import Done, Failed
from clickpen.core.family import Family
from clickpen.core.life import not_running
from clickpen.core.snapshot import Snapshot
from clickpen.runtime.feed import Answer, Feed, fail_all, nearest, settle
from clickpen.runtime.host import Host
from clickpen.runtime.process import Process
from clickpen.store.codec import codec_of
from clickpen.store.errors import Unreadable
from clickpen.store.reel import Reel, Row
from clickpen.store.revival import opening, revive
from clickpen.store.survey import LATEST, Interest

UNWANTED = 5.0  # seconds that a run is still followed after anyone waited for it


class View:
    """It lives while a reference or a stream needs it, or while the family is held here."""

    __slots__ = (
        "__weakref__",
        "callers",
        "feeds",
        "holder",
        "host",
        "id",
        "machine",
        "reel",
        "started",
        "step",
    )

    def __init__(self, host: Host, family: Family, started: float, step: int) -> None:
        self.host, self.id, self.machine = host, family.id, family.machine
        self.started, self.step = started, step  # `started` tells it from a later run of that id
        self.feeds = {family.id: Feed(family.root)}  # of the root and each named child
        self.callers: dict[Any, list[Answer]] = {}  # by their message's number, or its key
        self.reel: Reel | None = None  # at `step`, while another process is being followed
        # What last held it here. That lasts for as long as its tasks take to wind up.
        self.holder: Callable[[], Process | None] = _nobody

    @property
    def over(self) -> bool:
        return self.feeds[self.id].outcome is not None

    @property
    def wanted(self) -> bool:
        return bool(self.callers) or any(feed.awaited for feed in self.feeds.values())

    def interest(self) -> Interest:
        every = len(self.feeds) > 1 or self.feeds[self.id].streamed or bool(self.host.asked)
        return Interest(self.step, self.reel is not None, every, list(self.callers))

    def expect(self, message: int | str, answer: Answer) -> None:
        def forget(_: object) -> None:
            waiting.remove(answer)
            if not waiting:
                del self.callers[message]

        (waiting := self.callers.setdefault(message, [])).append(answer)
        answer.add_done_callback(forget)

    def answer(self, message: int | str, outcome: Done | Failed) -> None:
        for each in self.callers.get(message, ()):
            settle(each, outcome)

    def read_replies(self, replies: dict[int, str]) -> None:
        for message, reply in replies.items():
            self.answer(message, self.decode(reply))

    def decode(self, reply: str) -> Done | Failed:
        try:
            outcome: Done | Failed = codec_of(self.machine).loads(reply)
        except Unreadable as error:
            return Failed(Unreadable(f"the run {self.id!r} has replied, but {error}"))
        return outcome

    def catch_up(self, rows: list[Row], reel: Reel) -> Family:
        """Show the steps that another process has taken, and give the family as it is now."""
        self.reel = None
        with opening(self.id):
            for row in rows:
                body = reel.play(row)
                if row.number > self.step:
                    self.step = row.number
                    for suffix, *parts in body["updates"]:
                        self._publish(self.id + suffix, reel, parts)
        self.show(family := self._revive(reel))
        return family

    def _revive(self, reel: Reel) -> Family:
        return revive(self.machine, self.id, reel)

    def _publish(self, run: str, reel: Reel, parts: list[Any]) -> None:
        update = reel.update(codec_of(self.machine), parts)
        if not isinstance(update, Done | Failed):
            nearest(self.feeds, run).publish(update)
            if self.host.asked and isinstance(update, Approval):
                self.host.asked(update)
        elif feed := self.feeds.pop(run, None):
            feed.close(update)

    def show(self, family: Family) -> None:
        for run in family.runs.values():
            if run.id in self.feeds:
                self.feeds[run.id].snapshot = run
            elif run.name:
                self.add(run)
        for id in self.feeds.keys() - family.runs.keys():
            self.feeds.pop(id).close(Failed(NotRunning(f"the run {id!r} is over")))
        if family.root.outcome:
            self.end(family.root.outcome)

    def add(self, child: Snapshot) -> None:
        self.feeds.setdefault(child.id, Feed(child, nearest(self.feeds, child.id)))

    def end(self, outcome: Done | Failed) -> None:
        self.reel = None
        self.fail_callers(not_running(self.feeds[self.id].snapshot.name or self.id, outcome))
        for feed in self.feeds.values():
            feed.close(outcome)

    def vanish(self) -> None:
        self.end(Failed(NotRunning(f"the run {self.id!r} was deleted")))

    def interrupt(self, error: Exception) -> None:
        """Tell all who wait that there is no point for now. The run itself goes on."""
        self.fail_callers(error)
        for feed in self.feeds.values():
            feed.interrupt(error)

    def fail_callers(self, error: Exception) -> bool:
        return fail_all(chain.from_iterable(self.callers.values()), error)


class Views:
    """The latest view of each run that is known here, and those among them that are followed."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.latest: WeakValueDictionary[str, View] = WeakValueDictionary()
        self.followed: WeakKeyDictionary[View, float] = WeakKeyDictionary()  # when last wanted

    def get(self, id: str) -> View | None:
        return self.latest.get(id)

    def open(self, family: Family, started: float, step: int) -> View:
        """An earlier view of this id is over, or else of a run that has been deleted."""
        if (old := self.get(family.id)) and not old.over:
            old.vanish()
        view = self.latest[family.id] = View(self._host, family, started, step)
        return view

    def follow(self, view: View) -> None:
        self.followed[view] = self._host.loop.time()

    def interests(self) -> dict[View, Interest]:
        asked, now = {}, self._host.loop.time()
        for view, wanted_at in list(self.followed.items()):
            wanted = view.wanted
            if view.over or not (wanted or now - wanted_at <= UNWANTED):
                view.reel = None
                del self.followed[view]
                continue
            if wanted:
                self.followed[view] = now
            if view.id not in self._host.processes:
                asked[view] = view.interest()
            elif view.callers:  # a run in another process may answer in its place
                asked[view] = Interest(LATEST, False, False, list(view.callers))
        return asked


def _nobody() -> None:
    return None
