"""The SQL for runs' inboxes, names and monitors.

Only a run's owner steps it. Everyone else, in this process or another, posts to its inbox. Messages
are numbered under the lock of the run's row, so they are committed in the order of their numbers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Literal, NamedTuple, TypeAlias

from clickpen.core import registry
from clickpen.core.errors import NotRunning, Overloaded
from clickpen.core.events import Done, Down, Failed
from clickpen.core.routing import MAX_POSTPONED
from clickpen.core.run_tree import Envelope
from clickpen.core.signals import Decide, Signal
from clickpen.core.snapshot import parent_of, root_of
from clickpen.core.work import too_late
from clickpen.store.codec import Codec
from clickpen.store.database import PAGE, Connection, Pipelined, StatementResult, finish

Kind: TypeAlias = Literal["call", "receipted", "signal"]  # the first two get a reply

ENDED = ("done", "failed")
MAX_MESSAGE = 250_000_000  # characters

builtin_codec = cache(Codec)  # for values that a process can read without the machine


class InboxMessage(NamedTuple):
    time: float
    target: str
    kind: Kind
    id: str | None  # the sender's key for deduplication
    sender: str | None  # None if type-checked, "" if unchecked, or `sender_of` a run's send
    body: str | None


class NeedsReceipt(Overloaded):
    """The run might refuse this signal. Post it as `receipted` to learn the answer."""


class PostResult(NamedTuple):
    number: int
    duplicate: bool
    owner: str | None
    reply: str | None = None


@dataclass(frozen=True, slots=True)
class StoreReply:
    run: str
    number: int
    reply: str
    rejected: bool  # a call that is rejected unread loses its id, so that a resend is handled


@dataclass(frozen=True, slots=True)
class PostSignal:
    target: str
    signal: Signal


@dataclass(frozen=True, slots=True)
class RequireName:
    """Claim a name for a new or retried run, or fail the whole commit with `NameTaken`."""

    run: str
    name: str


@dataclass(frozen=True, slots=True)
class BounceUnread:
    """Send back the messages that other runs had sent to a run that has ended."""

    run: str


OutboxItem: TypeAlias = StoreReply | PostSignal | RequireName | BounceUnread | registry.Operation


def post(
    db: Connection,
    message: InboxMessage,
    bounded: bool = True,
    started: float | None = None,
    ended: bool = False,
) -> Pipelined[PostResult | Exception]:
    """Add a message to an inbox, or return the error that refuses it.

    `started` is the start time of the intended run, whose id may have been reused since. If the
    sender has seen the run end (`ended`), it can only get the reply to an earlier copy.
    """
    run = root_of(message.target)
    columns, earlier = "started, status, owner, posted - taken, aside", None
    locked = db.queue(f"SELECT {columns} FROM clickpen_runs WHERE id = ?{db.for_update}", run)
    if message.id is not None:
        message = message._replace(id=f"{message.target}\n{message.id}")
        sql = "SELECT number, kind, reply FROM clickpen_messages WHERE id = ?"
        earlier = db.queue(sql, message.id)
    yield
    if (row := locked.row) is None or started not in (None, row[0]):
        return NotRunning(f"the run {run!r} was deleted")
    _, status, owner, unread, postponed = row
    ended = ended or status in ENDED
    if earlier and (first := earlier.row):
        if (message.kind, *first[1:]) == ("signal", "receipted", None):
            return NeedsReceipt(f"the run {run!r} has yet to take or refuse a message with this id")
        if "signal" in (first[1], message.kind):
            return PostResult(first[0], True, owner, builtin_codec().dumps(Done()))
        if first[2] or not ended:
            return PostResult(first[0], True, owner, first[2])
    if ended:
        how = "has its result" if status == "done" else "failed"
        return NotRunning(f"the run {run!r} is over: it {how}")
    if bounded and unread >= MAX_POSTPONED:
        return Overloaded(f"{unread:,} messages wait for the run {run!r}, which is the limit")
    one_way = message.kind == "signal" and not message.sender  # nobody would hear of a refusal
    if bounded and one_way and (total := unread + postponed) >= MAX_POSTPONED:
        return NeedsReceipt(f"{total:,} messages wait for the run {run!r}, which is the limit")
    if len(message.body or "") > MAX_MESSAGE:
        return Overloaded(f"a message may have {MAX_MESSAGE:,} characters")
    db.queue("UPDATE clickpen_runs SET posted = posted + 1, due = 0 WHERE id = ?", run)
    number = "SELECT posted FROM clickpen_runs WHERE id = ?"  # another job may have posted since
    sql = f"INSERT INTO clickpen_messages VALUES (?,({number}),?,?,?,?,?,?,NULL)"
    db.queue(sql, run, run, *message)
    posted = db.queue(number, run)
    yield
    return PostResult(posted.row[0], False, owner)


def decide(db: Connection, now: float, approval: str, signal: Decide) -> PostResult | Exception:
    """Post the first decision on an approval, and remove the approval from the run's row."""
    run, codec = root_of(approval), builtin_codec()
    row = db.row(f"SELECT approvals FROM clickpen_runs WHERE id = ?{db.for_update}", run)
    waiting = codec.loads(row[0]) if row else []
    others = [item for item in waiting if item.id != approval]
    late = too_late(approval, signal.decision)
    if len(others) == len(waiting):
        return late
    key = f"\t{signal.id}"  # no sender's id has a tab
    message = InboxMessage(now, parent_of(approval), "receipted", key, None, codec.dumps(signal))
    posted = finish(post(db, message, bounded=False))
    db.queue("UPDATE clickpen_runs SET approvals = ? WHERE id = ?", codec.dumps(others), run)
    if not others:
        sql = "UPDATE clickpen_runs SET status = 'running' WHERE id = ? AND status = 'waiting'"
        db.queue(sql, run)
    return late if isinstance(posted, PostResult) and posted.duplicate else posted


def fetch_unread(db: Connection, run: str, after: int) -> list[tuple[int, InboxMessage]]:
    return messages_in(queue_unread(db, run, after))


def queue_unread(db: Connection, run: str, after: int) -> StatementResult:
    sql = "SELECT number, time, target, kind, id, sender, body FROM clickpen_messages"
    return db.queue(f"{sql} WHERE run = ? AND number > ? ORDER BY number", run, after)


def messages_in(unread: StatementResult) -> list[tuple[int, InboxMessage]]:
    return [(row[0], InboxMessage(*row[1:])) for row in unread.rows]


def consume(db: Connection, run: str, after: int, last: int) -> None:
    """Keep only what deduplication or a reply needs of these messages. Steps have their content."""
    where, values = "WHERE run = ? AND number > ? AND number <= ?", (run, after, last)
    db.queue(f"DELETE FROM clickpen_messages {where} AND id IS NULL AND kind = 'signal'", *values)
    db.queue(f"UPDATE clickpen_messages SET body = NULL {where}", *values)


def fetch_replies(db: Connection, calls: list[tuple[str, int]]) -> dict[str, dict[int, str]]:
    """Return the replies so far, by run and number. A call whose row is gone gets an error."""
    replies: dict[str, dict[int, str]] = {}
    for start in range(0, len(calls), PAGE):
        page = calls[start : start + PAGE]
        for run, number, reply in db.rows(  # with a join, PostgreSQL would scan the whole table
            f"WITH c (run, number) AS (VALUES {','.join(['(?,?)'] * len(page))}) "
            "SELECT run, number, (SELECT coalesce(reply, '') FROM clickpen_messages AS m "
            "WHERE m.run = c.run AND m.number = c.number) FROM c",
            *chain.from_iterable(page),
        ):
            if reply is None:
                error = LookupError(f"the run {run!r} has answered, but its reply was pruned")
                reply = builtin_codec().dumps(Failed(error))
            if reply:
                replies.setdefault(run, {})[number] = reply
    return replies


def discard(db: Connection, calls: list[tuple[str, int]]) -> None:
    """Delete consumed calls whose callers no longer need the reply."""
    for call in calls:
        db.queue(
            "DELETE FROM clickpen_messages WHERE run = ? AND number = ? AND body IS NULL", *call
        )


def apply(db: Connection, now: float, item: OutboxItem) -> None:
    """Carry out one item of a commit's outbox, in that commit's transaction."""
    match item:
        case StoreReply(run, number, reply, rejected):
            change = "reply = ?, id = NULL" if rejected else "reply = ?"
            sql = f"UPDATE clickpen_messages SET time = ?, {change} WHERE run = ? AND number = ?"
            db.queue(f"{sql} AND reply IS NULL", now, reply, run, number)
        case PostSignal(target, signal):
            _post_signal(db, now, target, signal)
        case RequireName(run, name):
            if not SqlNames(db).claim(name, run):
                raise registry.name_taken(name)
        case BounceUnread(run):
            where = "WHERE run = ? AND body IS NOT NULL AND sender <> ''"
            senders = db.rows(f"SELECT sender FROM clickpen_messages {where} ORDER BY number", run)
            for (sender,) in senders:
                _post_signal(db, now, *bounce(sender, f"the run {run!r} is over"))
            if senders:
                db.queue(f"UPDATE clickpen_messages SET body = NULL {where}", run)
        case _:  # `registry.apply` is exhaustive, and its type admits no other item
            for envelope in registry.apply(item, SqlNames(db), partial(_deliver, db, now)):
                _post_signal(db, now, *envelope)


def _post_signal(db: Connection, now: float, target: str, signal: Signal) -> None:
    """Post one of the engine's own signals. A run that has ended no longer needs it."""
    message = InboxMessage(now, target, "signal", None, None, builtin_codec().dumps(signal))
    finish(post(db, message, False))


def _deliver(db: Connection, now: float, target: str, send: registry.SendByName) -> str | None:
    message = InboxMessage(now, target, "signal", None, sender_of(send), send.message)
    posted = finish(post(db, message))
    return None if isinstance(posted, PostResult) else str(posted)


def sender_of(send: registry.SendByName) -> str:
    return f"{send.sender}\n{send.name}"


def bounce(sender: str, reason: str) -> Envelope:
    """Return the bounce for a message whose `sender` came from `sender_of`."""
    run, name = sender.split("\n")
    return registry.bounce(run, name, reason)


def unregister(db: Connection, now: float, run: str, reason: str) -> None:
    """Release the names and monitors of a run tree that ends without a last step."""
    for name, target in db.rows("SELECT name, target FROM clickpen_names WHERE run = ?", run):
        apply(db, now, registry.ReportDown(target, Down(name, reason), release=True))
    db.queue("DELETE FROM clickpen_watches WHERE run = ?", run)


@dataclass(slots=True)
class SqlNames:
    """The tables of names and monitors, as `registry.apply` uses them."""

    db: Connection

    def lookup(self, name: str, lock: bool = False) -> str | None:
        suffix = self.db.for_update if lock else ""
        row = self.db.row(f"SELECT target FROM clickpen_names WHERE name = ?{suffix}", name)
        return row[0] if row else None

    def claim(self, name: str, run: str) -> bool:
        values = name, root_of(run), run
        self.db.queue("INSERT INTO clickpen_names VALUES (?,?,?) ON CONFLICT DO NOTHING", *values)
        return self.lookup(name) == run

    def release(self, name: str) -> None:
        self.db.queue("DELETE FROM clickpen_names WHERE name = ?", name)

    def add_monitor(self, name: str, key: str) -> None:
        values = root_of(key), key, name
        self.db.queue("INSERT INTO clickpen_watches VALUES (?,?,?) ON CONFLICT DO NOTHING", *values)

    def remove_monitor(self, name: str, key: str) -> None:
        self.db.queue("DELETE FROM clickpen_watches WHERE run = ? AND work = ?", root_of(key), key)

    def pop_monitors(self, name: str) -> Iterator[str]:
        """Delete the monitors only after the caller has posted to their runs.

        A run's own commit locks its row before its monitors, so the reverse order could deadlock.
        """
        for (key,) in self.db.rows("SELECT work FROM clickpen_watches WHERE name = ?", name):
            yield key
        self.db.queue("DELETE FROM clickpen_watches WHERE name = ?", name)
