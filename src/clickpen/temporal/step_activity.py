"""The local activity that feeds a batch of inbox items and due timers to a run.

Machines are stepped only here. The activity's result has the new rows and all that the workflow
must do next, and Temporal commits it by recording it. The run stays loaded for the next batch.
"""

from __future__ import annotations

import json
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias, assert_never, cast

from temporalio import activity

from clickpen.core import effects, registry
from clickpen.core.approvals import Approval
from clickpen.core.errors import Stopped, Unstorable
from clickpen.core.events import Down, Failed
from clickpen.core.machine import AnyMachine
from clickpen.core.questions import Question
from clickpen.core.run_tree import Envelope, RunEffect, RunTree, pop_refusal
from clickpen.core.signals import Expired, Leave, Restarted, Stop, WoundUp
from clickpen.core.snapshot import SEPARATOR, Snapshot, lineage, parent_of
from clickpen.core.step_state import work_id_of
from clickpen.core.supervisor import shutdown_timeout
from clickpen.runtime.commit_builder import CommitBuilder, decode_message
from clickpen.runtime.logs import log_effect, log_run
from clickpen.runtime.process import Host
from clickpen.store import inbox, last_errors
from clickpen.store.codec import codec_of, compact_json
from clickpen.store.commits import Commit
from clickpen.store.errors import Unreadable
from clickpen.store.load import load_tree, opening_run, read_rows
from clickpen.store.records import fields_in
from clickpen.store.row_reader import RowReader
from clickpen.temporal import payloads, record
from clickpen.temporal.client import MAX_INLINE, BlobStore, json_size, too_large
from clickpen.temporal.payloads import Batch, BatchResult, InboxItem, TaskCommand, signal_item
from clickpen.temporal.record import BatchRecord, RunMetadata
from clickpen.temporal.workflows import MAX_CONCURRENT
from clickpen.tracing import trace_run

MAX_LOADED = 1_000  # runs. The SDK caches as many workflows.
BATCH_CHARS, BATCH_SECONDS = 50_000, 0.1  # A batch takes no more steps after either limit.
MAX_TASKS = 5_000  # Their commands must fit a payload, so a run with a long id gets fewer.

OwnerCheck: TypeAlias = Callable[[RunTree, RowReader], None]  # raises if a run is for other code


class StepActivity:
    def __init__(
        self, host: Host, blobs: BlobStore, machine: AnyMachine, check: OwnerCheck
    ) -> None:
        self._host, self._blobs, self._machine, self._check = host, blobs, machine, check
        self._loaded: OrderedDict[str, tuple[str, BatchRunner]] = OrderedDict()

    @activity.defn(name=payloads.STEP_ACTIVITY)
    async def run(self, batch: Batch) -> BatchResult:
        record_id, runner = self._loaded.pop(batch.run, ("", None))
        if record_id != batch.mark and not batch.records:
            return BatchResult(problem=payloads.NOT_LOADED)
        try:
            for item in batch.posts:
                item.body = await self._blobs.get(batch.run, item.body)
            runner = runner if runner and record_id == batch.mark else await self._load(batch)
            now = max(time.time(), batch.rung)
            try:
                result = runner.run(batch, now)
            except Unstorable as error:  # Repeat the batch, and fail the run at that advance.
                if not batch.records:
                    return BatchResult(problem=payloads.NOT_LOADED)
                crash, runner = (runner.advances, error), await self._load(batch)
                result = runner.run(batch, now, crash)
        except (Unreadable, Unstorable) as error:
            return BatchResult(problem=str(error))
        if result.busy or not result.over:
            self._loaded[batch.run] = result.mark, runner
            if len(self._loaded) > MAX_LOADED:
                self._loaded.popitem(last=False)
        return await offload(self._blobs, batch.run, result, len(runner.metadata["tasks"]))

    async def _load(self, batch: Batch) -> BatchRunner:
        id = batch.run
        texts = [await self._blobs.get(id, text) for text in batch.records]
        with opening_run(id):
            records = list(map(BatchRecord.loads, texts))
        reader = read_rows(id, (row for stored in records for row in stored.rows))
        self._check(tree := load_tree(self._machine, id, reader), reader)
        runner = BatchRunner(self._host, self._blobs, tree, reader)
        for stored in records:
            runner.metadata.apply(stored)
        runner.start_new_timers(reader)
        return runner


async def offload(blobs: BlobStore, run: str, result: BatchResult, tasks: int = 1) -> BatchResult:
    """Move the result's large parts to the blob store."""
    result.body = await blobs.put(run, result.body, tasks=tasks)
    result.errands = await blobs.put(run, result.errands)
    return result


class BatchRunner:
    """Advances a loaded run tree, a batch at a time. It cannot be used again after an error."""

    def __init__(
        self, host: Host, blobs: BlobStore, tree: RunTree, reader: RowReader | None = None
    ) -> None:
        self._host, self._blobs, self._tree = host, blobs, tree
        self._builder, self.metadata = GatedCommitBuilder(tree, reader), RunMetadata()
        self.advances = 0  # in the latest batch
        self._crash: tuple[int, Unstorable] | None = None

    def start_new_timers(self, reader: RowReader) -> None:
        """Start the timers of the wrappers that have joined the run as it was loaded."""
        for id, run in self._tree.runs.items():
            stored = fields_in(reader.document["runs"][id.removeprefix(self._tree.id)])["counter"]
            for timer in (timer for frame in run.frames for timer in frame.timers.values()):
                if timer.id > stored:
                    self.metadata.put("timers", f"{id}{SEPARATOR}{timer.id}", timer.due)

    def begin(self, machine: str, input: object, first: list[RunEffect], now: float) -> BatchResult:
        self._batch, self._now = BatchBuilder(self._host, self._builder, self.metadata, True), now
        self.metadata["about"].update(machine=machine, started=now, count=0)
        if tracer := trace_run(self._tree):
            self._builder.writer.trace = tracer.origin()
            tracer.leave("unloaded")
        self._builder.begin(input, now, first)
        self._collect()
        return self._batch.build(now)

    def reopen(
        self, before: RunMetadata, history_id: str, commit: Commit, now: float
    ) -> BatchResult:
        """Begin the history that follows a failed one. `commit` has the step of the retry."""
        self._batch, self._now = BatchBuilder(self._host, self._builder, self.metadata, True), now
        for table in ("about", "seen", "calls"):
            self.metadata[table].update(before[table])
        self.metadata["about"]["retried"] = history_id
        self._builder.commit.rows += commit.rows
        self._builder.commit.outbox += commit.outbox
        self._builder.record(None, now, self._tree.restart(now))
        self._collect()
        return self._batch.build(now)

    def run(
        self, batch: Batch, now: float, crash: tuple[int, Unstorable] | None = None
    ) -> BatchResult:
        """Process a batch. `crash` has the number of an unstorable advance, and its error."""
        self._batch = BatchBuilder(self._host, self._builder, self.metadata, batch.whole)
        self._now, self._deadline = now, time.monotonic() + BATCH_SECONDS
        self.advances, self._crash = 0, crash
        if batch.whole:
            self._write_checkpoint()
            return self._batch.build(now)
        for item in batch.posts:
            if not self._catch_up(min(item.time, now)):
                break
            self._receive(item)
            self._batch.result.took += 1
        else:
            self._catch_up(now)
        return self._batch.build(now)

    def _catch_up(self, until: float) -> bool:
        """Handle pending signals and the timers due by then. Return False if the batch is full."""
        timers, is_empty = self.metadata["timers"], not (self.advances or self._batch.result.took)
        while is_empty or (self._batch.size < BATCH_CHARS and time.monotonic() < self._deadline):
            key, is_empty = min(timers, key=timers.__getitem__, default=None), False
            if self._tree.pending:
                self._advance(None)
            elif key and timers[key] <= until and not self._tree.root.outcome:
                self.metadata.pop("timers", key)
                self._advance((parent_of(key), Expired(work_id_of(key))))
            else:
                return True
        return False

    def _receive(self, item: InboxItem) -> None:
        tree, metadata = self._tree, self.metadata
        match item.kind:
            case kind if kind in payloads.MESSAGE_KINDS:
                self._batch.record.read += not tree.root.outcome  # A retry delivers the rest.
                self._on_message(item)
            case "finished" | "lost" if metadata.pop("tasks", item.key):
                self._on_report(item)
            case "clash":
                self._advance((item.target, codec_of(tree.machine).loads(item.body)))
            case "answer":
                self._batch.answer(item.key, item.body, item.keep)
            case "watch" if item.target in tree.runs and not tree.root.outcome:
                metadata.put("watches", item.key, item.target)
            case "watch":
                down = Down(json.loads(item.body), registry.NO_SUCH_NAME)
                self._batch.send(signal_item(*registry.down_signal(item.key, down)))
            case "unwatch":
                metadata.pop("watches", item.key)
            case "cancel":
                self._advance((tree.id, Leave(shutdown_timeout(tree.machine, None))))
            case "restart" if self._begin_advance():
                self._builder.record(None, self._now, tree.restart(self._now))
                self._collect()

    def _on_message(self, item: InboxItem) -> None:
        metadata = self.metadata
        if item.key in metadata["seen"]:
            return
        if self._tree.root.outcome:
            if item.sender:
                why = f"the run {self._tree.id!r} is over"
                self._batch.send(signal_item(*inbox.bounce(item.sender, why)))
            return
        number = metadata["about"]["count"] + 1
        kind = cast(inbox.Kind, item.kind)
        message = inbox.InboxMessage(item.time, item.target, kind, None, item.sender, item.body)
        envelope, error = decode_message(self._tree, number, message)
        if item.keep:
            metadata.remember(item.key, record.ACCEPTED if kind == "signal" else record.UNANSWERED)
        if kind != "signal":
            metadata.put("about", "count", number)
            metadata.put("calls", str(number), [item.key, item.keep])
        if envelope:
            error = self._advance(envelope, is_message=True)
        self._builder.mark_consumed(number, message, error)
        self._collect()

    def _on_report(self, item: InboxItem) -> None:
        run = self._tree.runs.get(parent_of(item.key))
        if run and (found := record.find_task(run, item.key)):
            task, codec = found[0], codec_of(self._tree.machine)
            if item.kind == "finished":
                self._advance((run.id, record.read_result(codec, item.body, task.args)))
            else:  # Treat a lost task as a restart that all the run's other work has survived.
                work = (entry for frame in run.frames for entry in frame.work.items())
                survivors = tuple(id for id, other in work if other is not task)
                self._advance((run.id, Restarted(survivors)))
        self._collect()

    def _advance(self, envelope: Envelope | None, is_message: bool = False) -> Exception | None:
        """Advance the tree. For a message, return any refusal and let the caller collect."""
        if not self._begin_advance():
            return None
        run_effects = self._tree.advance(envelope, self._now, self._host.observe)
        self._host.observe()
        refusal = pop_refusal(run_effects) if is_message else None
        self._builder.record(envelope, self._now, run_effects)
        if not is_message:
            self._collect()
        return refusal

    def _write_checkpoint(self) -> None:
        if self._begin_advance():
            self._builder.writer.force_checkpoint()
            if row := self._builder.writer.row(None, self._now, note="Continued as new"):
                self._builder.commit.rows.append(row)
            self._collect()

    def _begin_advance(self) -> bool:
        """Count an advance. If it is the unstorable one, stop the run instead and return False."""
        self.advances += 1
        if not self._crash or self._crash[0] != self.advances:
            return True
        self._tree.pending.clear()
        self._advance((self._tree.id, Stop(self._crash[1])))
        return False

    def _collect(self) -> None:
        """Add the latest advance to the batch, check limits, and resume a run that has wound up."""
        before, tasks, winding = self._batch.size, self.metadata["tasks"], self.metadata["winding"]
        self._batch.collect()
        if (size := self._batch.size - before) > 2 * MAX_INLINE and not self._blobs.store:
            raise too_large("a step, with the data that it writes,", size, 2 * MAX_INLINE)
        if len(tasks) > (limit := min(MAX_TASKS, 1_000_000 // (len(self._tree.id) + 100))):
            raise Unstorable(
                f"a run and its children have {len(tasks):,} tasks at once, "
                f"and on Temporal may have {limit:,}"
            )
        owners = set(map(parent_of, tasks)) if winding else ()
        busy = {run for owner in owners for run in lineage(owner)}
        if idle := next((run for run in winding if run not in busy), None):
            self.metadata.pop("winding", idle)
            self._advance((idle, WoundUp()))


class GatedCommitBuilder(CommitBuilder):
    """Also records gates and the updates that they withhold, since every subscriber is remote."""

    def __init__(self, tree: RunTree, reader: RowReader | None) -> None:
        super().__init__(tree, "", 0, reader)
        self.gated: list[list[Any]] = []

    def _visible_update(self, run: Snapshot, effect: effects.Effect) -> object:
        visible, step = super()._visible_update(run, effect), self.writer.step + 1
        if isinstance(effect, effects.Gate):
            self.gated.append([step, run.id, effect.id, effect.change])
        elif isinstance(effect, effects.Publish) and visible is None:
            update = codec_of(self.tree.machine).dumps(effect.update)
            self.gated.append([step, run.id, update, effect.via])
        return visible


class BatchBuilder:
    """Translates the rows, outbox items and effects of a batch into a `BatchResult`."""

    def __init__(
        self, host: Host, builder: GatedCommitBuilder, metadata: RunMetadata, checkpoint: bool
    ) -> None:
        self._host, self._builder, self._metadata = host, builder, metadata
        self._id, self.size = builder.tree.id, 0
        self.record = BatchRecord(whole=checkpoint)
        self.result = BatchResult(mark=os.urandom(6).hex())
        self._outbox: list[list[Any]] = []  # a verb of `OutboxActivity`, then its arguments

    def collect(self) -> None:
        """Move the latest advance out of the commit builder."""
        builder, commit = self._builder, self._builder.commit
        self.record.rows += commit.rows
        self.record.gated += builder.gated
        self.size += sum(json_size(row.body) for row in commit.rows)
        self.size += sum(json_size(entry[2]) for entry in builder.gated)
        for item in commit.outbox:
            self._add_outbox_item(item)
        for run, effect in builder.run_effects:
            self._add_effect(run, effect)
        commit.rows, commit.outbox, builder.run_effects, builder.gated = [], [], [], []

    def build(self, now: float) -> BatchResult:
        metadata, result, tree = self._metadata, self.result, self._builder.tree
        step, (commit, _) = self._builder.writer.step, self._builder.build(now)
        summary = commit.summary
        assert summary
        about, latest = metadata["about"], [*summary[:-1], 0]
        last_error = commit.last_error and list(commit.last_error)
        if error_changed := about.get(last_errors.KEY) != last_error:
            metadata.put("about", last_errors.KEY, last_error)
        if about.get("summary") != latest or error_changed or self.record.whole:
            metadata.put("about", "summary", latest)
            result.memo = record.memo_of(about, tree.root.name, step, now)
        for command in result.orders:
            command.step = step
        self.record.book = metadata.take_changes(self.record.whole)
        result.body = self.record.dumps()
        result.errands = compact_json(self._outbox) if self._outbox else ""
        result.over, result.busy = summary.status in inbox.ENDED, bool(metadata["tasks"])
        if not result.over:
            result.wake = 0 if tree.pending else min(metadata["timers"].values(), default=None)
        return result

    def answer(self, number: str, reply: str, keep_reply: bool) -> None:
        if call := self._metadata.pop("calls", number):
            key, keep_key = call
            self.size += json_size(reply)
            if keep_reply and keep_key:
                self._metadata.remember(key, reply)
            else:
                self._metadata.pop("seen", key)
                self.record.answers[key] = reply

    def send(self, item: InboxItem, name: str | None = None) -> None:
        self.size += 2 * json_size(item.body)
        self._outbox.append(["post", vars(item)] if name is None else ["name", name, vars(item)])

    def _add_outbox_item(self, item: inbox.OutboxItem) -> None:
        match item:
            case inbox.StoreReply(self._id, number, reply, rejected):
                self.answer(str(number), reply, not rejected)
            case inbox.StoreReply(run, number, reply, rejected):
                self.send(InboxItem("answer", run, reply, str(number), keep=not rejected))
            case inbox.PostSignal(target, signal):
                self.send(signal_item(target, signal))
            case inbox.RequireName():
                pass  # `TemporalBackend` claims these names before the workflow exists.
            case inbox.BounceUnread():
                pass  # `BatchRunner` bounces each message that arrives after the end.
            case registry.ClaimName(run, name):
                self._outbox.append(["claim", name, run])
            case registry.SendByName(_, name, body):
                self.send(InboxItem("signal", "", body, sender=inbox.sender_of(item)), name)
            case registry.AddMonitor(key, name):
                self.send(InboxItem("watch", "", compact_json(name), key), name)
            case registry.RemoveMonitor(key, name):
                self.send(InboxItem("unwatch", key=key), name)
            case registry.ReportDown(run, down, release):
                if release:
                    self._outbox.append(["release", down.name, run])
                for key, monitored in list(self._metadata["watches"].items()):
                    if monitored == run:
                        self._metadata.pop("watches", key)
                        self.send(signal_item(*registry.down_signal(key, down)))
            case _:
                assert_never(item)

    def _add_effect(self, run: Snapshot, effect: effects.Effect) -> None:
        metadata, commands, prefix = self._metadata, self.result.orders, run.id + SEPARATOR
        match effect:
            case effects.StartTask(id, attempt):
                metadata.put("tasks", key := f"{prefix}{id}.{attempt}", self.result.mark)
                commands.append(TaskCommand(key, name=effect.key[:100], mark=self.result.mark))
                self.size += 200
            case effects.CancelTask(id):
                attempts = (key for key in metadata["tasks"] if key.startswith(f"{prefix}{id}."))
                commands += [TaskCommand(key, stop=True) for key in attempts]
            case effects.StartTimer(id, due):
                metadata.put("timers", f"{prefix}{id}", due)
            case effects.CancelTimer(id):
                metadata.pop("timers", f"{prefix}{id}")
            case effects.WindUp():
                metadata.put("winding", run.id, True)
            case effects.Publish(Approval() | Question() as approval) if self._host.on_approval:
                self._host.on_approval(approval)
            case effects.Log() | effects.Refuse():
                log_effect(self._builder.tree.machine, run, effect)
            case effects.End() if run.id != self._id:
                # The commands must fit a payload. The other children's workflows end when idle.
                if len(commands) < 2 * MAX_CONCURRENT:
                    commands.append(TaskCommand(prefix, stop=True))
            case effects.End(Failed(error)) | effects.Fall(Failed(error)):
                if not isinstance(error, Stopped):  # Only this process has the traceback.
                    machine, label = self._builder.tree.machine, run.name or run.id
                    log_run(logging.ERROR, machine, run, error, "the run %r failed", label)
