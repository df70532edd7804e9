"""What a batch's turns have asked for, put into the terms of a workflow."""

from __future__ import annotations

import logging
import os
from typing import Any, assert_never

from clickpen.core import effects, registry
from clickpen.core.approvals import Approval
from clickpen.core.errors import Stopped
from clickpen.core.events import Failed
from clickpen.core.run_tree import RunTree
from clickpen.core.snapshot import SEPARATOR, Snapshot
from clickpen.runtime.commit_builder import CommitBuilder
from clickpen.runtime.logs import log_effect, log_run
from clickpen.runtime.process import Host
from clickpen.store import inbox
from clickpen.store.codec import codec_of, compact_json
from clickpen.store.row_reader import RowReader
from clickpen.temporal.crew import AT_ONCE
from clickpen.temporal.errands import told
from clickpen.temporal.record import Book, Record, memo_of
from clickpen.temporal.shelf import weight
from clickpen.temporal.wire import Order, Post, Turned


class GatedMinutes(CommitBuilder):
    """Every subscriber is in another process, so what a gate holds must reach it too."""

    def __init__(self, tree: RunTree, reader: RowReader | None) -> None:
        super().__init__(tree, "", 0, reader)
        self.gated: list[list[Any]] = []

    def _visible_update(self, run: Snapshot, effect: effects.Effect) -> object:
        shown, at = super()._visible_update(run, effect), [self.writer.step + 1, run.id]
        if isinstance(effect, effects.Gate):
            self.gated.append([*at, effect.id, effect.change])
        elif isinstance(effect, effects.Publish) and shown is None:
            self.gated.append([*at, codec_of(self.tree.machine).dumps(effect.update), effect.via])
        return shown


class Draft:
    def __init__(self, host: Host, builder: GatedMinutes, book: Book, whole: bool) -> None:
        self._host, self._builder, self._book, self._id = host, builder, book, builder.tree.id
        self.record, self.turned = Record(whole=whole), Turned(mark=os.urandom(6).hex())
        self.errands: list[list[Any]] = []
        self.size = 0

    def gather(self) -> None:
        """Move the latest turn out of the minutes."""
        builder, commit = self._builder, self._builder.commit
        self.record.rows += commit.rows
        self.record.gated += builder.gated
        self.size += sum(weight(row.body) for row in commit.rows)
        self.size += sum(weight(each[2]) for each in builder.gated)
        for item in commit.outbox:
            self._apply(item)
        for run, effect in builder.run_effects:
            self._deed(run, effect)
        commit.rows, commit.outbox, builder.run_effects, builder.gated = [], [], [], []

    def seal(self, now: float) -> Turned:
        book, turned, writer = self._book, self.turned, self._builder.writer
        summary = self._builder.build(now)[0].summary
        assert summary
        about, latest = book["about"], [*summary[:-1], 0]
        if about.get("summary") != latest or self.record.whole:
            book.put("about", "summary", latest)
            turned.memo = memo_of(about, self._builder.tree.root.name, writer.step, now)
        for order in turned.orders:
            order.step = writer.step
        self.record.book = book.changes(self.record.whole)
        turned.body, turned.errands = (
            self.record.text(),
            compact_json(self.errands) * bool(self.errands),
        )
        turned.over, turned.busy = summary.status in inbox.ENDED, bool(book["tasks"])
        if not turned.over:
            more = self._builder.tree.pending
            turned.wake = 0 if more else min(book["timers"].values(), default=None)
        return turned

    def answer(self, number: str, reply: str, keep: bool) -> None:
        if call := self._book.pop("calls", number):
            self.size += weight(reply)
            if keep and call[1]:
                self._book.remember(call[0], reply)
            else:
                self._book.pop("seen", call[0])
                self.record.answers[call[0]] = reply

    def post(self, post: Post, name: str | None = None) -> None:
        self.size += 2 * weight(post.body)
        self.errands.append(["post", vars(post)] if name is None else ["name", name, vars(post)])

    def _apply(self, item: inbox.OutboxItem) -> None:
        match item:
            case inbox.StoreReply(self._id, number, reply, unread):
                self.answer(str(number), reply, not unread)
            case inbox.StoreReply(run, number, reply, unread):
                self.post(Post("answer", run, reply, str(number), keep=not unread))
            case inbox.PostSignal(target, signal):
                self.post(told(target, signal))
            case inbox.RequireName():
                pass  # `Cluster._start` claims these names before the workflow exists
            case inbox.BounceUnread():
                pass  # `Sitting._message` bounces each message that arrives after the end
            case registry.ClaimName(run, name):
                self.errands.append(["claim", name, run])
            case registry.SendByName(_, name, body):
                self.post(Post("signal", "", body, sender=inbox.sender_of(item)), name)
            case registry.AddMonitor(key, name):
                self.post(Post("watch", "", compact_json(name), key), name)
            case registry.RemoveMonitor(key, name):
                self.post(Post("unwatch", key=key), name)
            case registry.ReportDown(run, down, release):
                if release:
                    self.errands.append(["release", down.name, run])
                for key, monitored in list(self._book["watches"].items()):
                    if monitored == run:
                        self._book.pop("watches", key)
                        self.post(told(*registry.down_signal(key, down)))
            case _:
                assert_never(item)

    def _deed(self, run: Snapshot, effect: effects.Effect) -> None:
        book, orders, ours = self._book, self.turned.orders, run.id + SEPARATOR
        match effect:
            case effects.StartTask(id, attempt):
                book.put("tasks", key := f"{ours}{id}.{attempt}", self.turned.mark)
                orders.append(Order(key, name=effect.key[:100], mark=self.turned.mark))
                self.size += 200
            case effects.CancelTask(id):
                attempts = f"{ours}{id}."
                orders += [Order(key, True) for key in book["tasks"] if key.startswith(attempts)]
            case effects.StartTimer(id, due):
                book.put("timers", f"{ours}{id}", due)
            case effects.CancelTimer(id):
                book.pop("timers", f"{ours}{id}")
            case effects.WindUp():
                book.put("winding", run.id, True)
            case effects.Publish(Approval() as approval) if self._host.on_approval:
                self._host.on_approval(approval)
            case effects.Log() | effects.Refuse():
                log_effect(self._builder.tree.machine, run, effect)
            case effects.End() if run.id != self._id:
                if len(orders) < 2 * AT_ONCE:  # they must fit a payload. The rest idle out
                    orders.append(Order(ours, True))
            case effects.End(Failed(error)) | effects.Fall(Failed(error)):
                if not isinstance(error, Stopped):  # only this process has the traceback
                    root, who = self._builder.tree.machine, run.name or run.id
                    log_run(logging.ERROR, root, run, error, "the run %r failed", who)
