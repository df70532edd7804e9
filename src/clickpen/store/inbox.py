"""Messages to runs, and the names and monitors that lead to them.

Only a run's owner steps it. Everyone else, in this process or another, posts to its inbox. Messages
are numbered under the lock of the run's row, so they are committed in the order of their numbers.
"""

from __future__ import annotations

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
from clickpen.store.codec import Codec
from clickpen.store.connection import Connection

Kind: TypeAlias = Literal["call", "receipted", "signal"]  # the first two get a reply

ENDED = ("done", "failed")
MAX_MESSAGE = 250_000_000  # characters

builtin_codec = cache(Codec)  # for what any process can read, whatever machines it has


class InboxMessage(NamedTuple):
    """`sender` is None if the message was checked against the machine.

    Else it is a run's id and the name that it sent to, on two lines, or "" if it is no run.
    """

    time: float
    target: str
    kind: Kind
    id: str | None
    sender: str | None
    body: str | None


class NeedsReceipt(Overloaded):
    """The run might have to refuse this signal. It can be posted as `receipted`, to find out."""


class PostResult(NamedTuple):
    number: int
    duplicate: bool  # whether its id had been seen
    owner: str | None
    reply: str | None = None


@dataclass(frozen=True, slots=True)
class StoreReply:
    run: str
    number: int
    reply: str
    unread: bool


@dataclass(frozen=True, slots=True)
class PostSignal:
    target: str
    signal: Signal


@dataclass(frozen=True, slots=True)
class RequireName:
    """Claim a name for a new run, or fail the whole commit with `NameTaken`."""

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
    over: bool = False,
) -> PostResult | Exception:
    """Accept a message, or give the reason why not.

    Args:
        started: When the run that is meant did. Another may have been given its id since.
        over: Whether the sender has seen the run end, and so can only be told an earlier reply.
    """
    run = root_of(message.target)
    columns = "started, status, owner, posted, posted - taken, aside"
    row = db.row(f"SELECT {columns} FROM clickpen_runs WHERE id = ?{db.lock}", run)
    if row is None or started not in (None, row[0]):
        return NotRunning(f"the run {run!r} was deleted")
    _, status, owner, posted, unread, aside = row
    over = over or status in ENDED
    if message.id is not None:
        message = message._replace(id=f"{message.target}\n{message.id}")
        found = db.row("SELECT number, kind, reply FROM clickpen_messages WHERE id = ?", message.id)
        if found and (message.kind, *found[1:]) == ("signal", "receipted", None):
            return NeedsReceipt(f"the run {run!r} has yet to take or refuse a message with this id")
        if found and "signal" in (found[1], message.kind):
            return PostResult(found[0], True, owner, builtin_codec().dumps(Done()))
        if found and (found[2] or not over):
            return PostResult(found[0], True, owner, found[2])
    if over:
        how = "has its result" if status == "done" else "failed"
        return NotRunning(f"the run {run!r} is over: it {how}")
    if bounded and unread >= MAX_POSTPONED:
        return Overloaded(f"{unread:,} messages wait for the run {run!r}, which is the limit")
    untold = message.kind == "signal" and not message.sender  # nobody would hear of a refusal
    if bounded and untold and unread + aside >= MAX_POSTPONED:
        return NeedsReceipt(
            f"{unread + aside:,} messages wait for the run {run!r}, which is the limit"
        )
    if len(message.body or "") > MAX_MESSAGE:
        return Overloaded(f"a message may have {MAX_MESSAGE:,} characters")
    db.run("UPDATE clickpen_runs SET posted = posted + 1, due = 0 WHERE id = ?", run)
    db.run("INSERT INTO clickpen_messages VALUES (?,?,?,?,?,?,?,?,NULL)", run, posted + 1, *message)
    return PostResult(posted + 1, False, owner)


def decide(db: Connection, now: float, approval: str, signal: Decide) -> PostResult | Exception:
    """Accept the first decision on an approval, and take that off the run's list."""
    run = root_of(approval)
    row = db.row(f"SELECT approvals FROM clickpen_runs WHERE id = ?{db.lock}", run)
    waiting = builtin_codec().loads(row[0]) if row else []
    others = [each for each in waiting if each.id != approval]
    late = LookupError(f"{approval!r} no longer waits for approval")
    if len(others) == len(waiting):
        return late
    key = f"\t{signal.id}"  # no sender's id has a tab
    posted = post(
        db,
        InboxMessage(
            now, parent_of(approval), "receipted", key, None, builtin_codec().dumps(signal)
        ),
        False,
    )
    db.run(
        "UPDATE clickpen_runs SET approvals = ? WHERE id = ?", builtin_codec().dumps(others), run
    )
    if not others:
        db.run(
            "UPDATE clickpen_runs SET status = 'running' WHERE id = ? AND status = 'waiting'", run
        )
    return late if isinstance(posted, PostResult) and posted.duplicate else posted


def tell(db: Connection, now: float, target: str, signal: Signal) -> None:
    """Post a signal of the engine's own. If the run is over, it no longer needs it."""
    post(db, InboxMessage(now, target, "signal", None, None, builtin_codec().dumps(signal)), False)


def unread(db: Connection, run: str, after: int) -> list[tuple[int, InboxMessage]]:
    found = db.rows(
        "SELECT number, time, target, kind, id, sender, body FROM clickpen_messages "
        "WHERE run = ? AND number > ? ORDER BY number",
        run,
        after,
    )
    return [(row[0], InboxMessage(*row[1:])) for row in found]


def consume(db: Connection, run: str, after: int, upto: int) -> None:
    """Keep no more of these than a resend or a reply needs. The steps have their content."""
    these = "WHERE run = ? AND number > ? AND number <= ?"
    db.run(
        f"DELETE FROM clickpen_messages {these} AND id IS NULL AND kind = 'signal'",
        run,
        after,
        upto,
    )
    db.run(f"UPDATE clickpen_messages SET body = NULL {these}", run, after, upto)


def answer(db: Connection, now: float, run: str, message: int, reply: str, unread: bool) -> None:
    """A call that was turned away `unread` loses its id, so that a resend is handled."""
    first = "WHERE run = ? AND number = ? AND reply IS NULL"
    change = "reply = ?, id = NULL" if unread else "reply = ?"
    db.run(f"UPDATE clickpen_messages SET time = ?, {change} {first}", now, reply, run, message)


def replies(db: Connection, calls: list[tuple[str, int]]) -> dict[str, dict[int, str]]:
    """By run and number. A call whose row has gone will never have one, and is told so."""
    found: dict[str, dict[int, str]] = {}
    for at in range(0, len(calls), 500):
        some = calls[at : at + 500]
        for run, message, reply in db.rows(  # as a join, PostgreSQL would scan the whole table
            f"WITH c (run, number) AS (VALUES {','.join(['(?,?)'] * len(some))}) "
            "SELECT run, number, (SELECT coalesce(reply, '') FROM clickpen_messages AS m "
            "WHERE m.run = c.run AND m.number = c.number) FROM c",
            *chain.from_iterable(some),
        ):
            if reply != "":
                found.setdefault(run, {})[message] = reply or _pruned(run)
    return found


def _pruned(run: str) -> str:
    error = LookupError(f"the run {run!r} has answered, but its reply was pruned")
    return builtin_codec().dumps(Failed(error))


def discard(db: Connection, calls: list[tuple[str, int]]) -> None:
    """Forget calls that have been taken, and whose callers are done with them."""
    for call in calls:
        db.run("DELETE FROM clickpen_messages WHERE run = ? AND number = ? AND body IS NULL", *call)


def apply(db: Connection, now: float, item: OutboxItem) -> None:
    """Carry out one item of a commit's outbox, in that commit's transaction."""
    match item:
        case StoreReply(run, number, reply, was_unread):
            answer(db, now, run, number, reply, was_unread)
        case PostSignal(target, signal):
            tell(db, now, target, signal)
        case RequireName(run, name):
            claim(db, now, run, name)
        case BounceUnread(run):
            _bounce_unread(db, now, run)
        case _:  # `registry.apply` is exhaustive, and its type admits no other item
            for envelope in registry.apply(item, SqlNames(db), partial(_deliver, db, now)):
                tell(db, now, *envelope)


@dataclass(slots=True)
class SqlNames:
    db: Connection

    def lookup(self, name: str, lock: bool = False) -> str | None:
        suffix = self.db.lock if lock else ""
        row = self.db.row(f"SELECT target FROM clickpen_names WHERE name = ?{suffix}", name)
        return row[0] if row else None

    def claim(self, name: str, run: str) -> bool:
        values = name, root_of(run), run
        self.db.run("INSERT INTO clickpen_names VALUES (?,?,?) ON CONFLICT DO NOTHING", *values)
        return self.lookup(name) == run

    def release(self, name: str) -> None:
        self.db.run("DELETE FROM clickpen_names WHERE name = ?", name)

    def add_monitor(self, name: str, key: str) -> None:
        values = root_of(key), key, name
        self.db.run("INSERT INTO clickpen_watches VALUES (?,?,?) ON CONFLICT DO NOTHING", *values)

    def remove_monitor(self, name: str, key: str) -> None:
        self.db.run("DELETE FROM clickpen_watches WHERE run = ? AND work = ?", root_of(key), key)

    def pop_monitors(self, name: str) -> list[str]:
        rows = self.db.rows("SELECT work FROM clickpen_watches WHERE name = ?", name)
        self.db.run("DELETE FROM clickpen_watches WHERE name = ?", name)
        return [key for (key,) in rows]


def claim(db: Connection, now: float, target: str, name: str) -> None:
    if not SqlNames(db).claim(name, target):
        raise registry.name_taken(name)


def sender_of(send: registry.SendByName) -> str:
    return f"{send.sender}\n{send.name}"


def bounce(sender: str, reason: str) -> Envelope:
    """Return the bounce for a message whose `sender` came from `sender_of`."""
    run, name = sender.split("\n")
    return registry.bounce(run, name, reason)


def _deliver(db: Connection, now: float, holder: str, send: registry.SendByName) -> str | None:
    posted = post(db, InboxMessage(now, holder, "signal", None, sender_of(send), send.message))
    return None if isinstance(posted, PostResult) else str(posted)


def _bounce_unread(db: Connection, now: float, run: str) -> None:
    these = "WHERE run = ? AND body IS NOT NULL AND sender <> ''"
    found = db.rows(f"SELECT sender FROM clickpen_messages {these} ORDER BY number", run)
    for (sender,) in found:
        tell(db, now, *bounce(sender, f"the run {run!r} is over"))
    if found:
        db.run(f"UPDATE clickpen_messages SET body = NULL {these}", run)


def vanish(db: Connection, now: float, run: str, reason: str) -> None:
    """Free the names of a family that takes no last step."""
    for name, target in db.rows("SELECT name, target FROM clickpen_names WHERE run = ?", run):
        apply(db, now, registry.ReportDown(target, Down(name, reason), release=True))
    db.run("DELETE FROM clickpen_watches WHERE run = ?", run)
