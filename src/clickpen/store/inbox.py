"""Messages to runs, and the names and monitors that lead to them.

Only a run's owner steps it. Everyone else, in this process or another, posts to its inbox. Messages
are numbered under the lock of the run's row, so they are committed in the order of their numbers.
"""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from clickpen.core.draft import number
from clickpen.core.errors import NameTaken, NotRunning, Overloaded
from clickpen.core.events import Done, Down, Info, Undelivered
from clickpen.core.routing import MAX_POSTPONED
from clickpen.core.signals import Decide, Finished, Signal, Stop
from clickpen.core.snapshot import parent_of, root_of
from clickpen.store.codec import Codec
from clickpen.store.connection import Connection, marks

Kind: TypeAlias = Literal["call", "decision", "signal"]  # the first two get a reply

ENDED = ("done", "failed")
NOBODY = "no run has that name"
MAX_MESSAGE = 250_000_000  # characters

plain = cache(Codec)  # for what any process can read, whatever machines it has


class Message(NamedTuple):
    """`sender` is None if the message was checked against the machine.

    Else it is a run's id and the name that it sent to, on two lines, or "" if it is no run.
    """

    time: float
    target: str
    kind: Kind
    id: str | None
    sender: str | None
    body: str | None


class Posted(NamedTuple):
    number: int
    again: bool  # whether its id had been seen
    owner: str | None
    reply: str | None = None


def post(
    db: Connection,
    message: Message,
    bounded: bool = True,
    started: float | None = None,
    over: bool = False,
) -> Posted | Exception:
    """Accept a message, or give the reason why not.

    Args:
        started: When the run that is meant did. Another may have been given its id since.
        over: Whether the sender has seen the run end, and so can only be told an earlier reply.
    """
    run = root_of(message.target)
    columns = "started, status, owner, posted, posted - taken + aside"
    row = db.row(f"SELECT {columns} FROM clickpen_runs WHERE id = ?{db.lock}", run)
    if row is None or started not in (None, row[0]):
        return NotRunning(f"the run {run!r} was deleted")
    _, status, owner, posted, waiting = row
    over = over or status in ENDED
    if message.id is not None:
        message = message._replace(id=f"{message.target}\n{message.id}")
        found = db.row("SELECT number, kind, reply FROM clickpen_messages WHERE id = ?", message.id)
        if found and "signal" in (found[1], message.kind):
            return Posted(found[0], True, owner, plain().dumps(Done()))
        if found and (found[2] or not over):
            return Posted(found[0], True, owner, found[2])
    if over:
        how = "has its result" if status == "done" else "failed"
        return NotRunning(f"the run {run!r} is over: it {how}")
    if bounded and waiting >= MAX_POSTPONED:
        return Overloaded(f"{waiting:,} messages wait for the run {run!r}, which is the limit")
    if len(message.body or "") > MAX_MESSAGE:
        return Overloaded(f"a message may have {MAX_MESSAGE:,} characters")
    db.run("UPDATE clickpen_runs SET posted = posted + 1, due = 0 WHERE id = ?", run)
    db.run("INSERT INTO clickpen_messages VALUES (?,?,?,?,?,?,?,?,NULL)", run, posted + 1, *message)
    return Posted(posted + 1, False, owner)


def decide(db: Connection, now: float, approval: str, signal: Decide) -> Posted | Exception:
    """Accept the first decision on an approval, and take that off the run's list."""
    run = root_of(approval)
    row = db.row(f"SELECT approvals FROM clickpen_runs WHERE id = ?{db.lock}", run)
    waiting = plain().loads(row[0]) if row else []
    others = [each for each in waiting if each.id != approval]
    late = LookupError(f"{approval!r} no longer waits for approval")
    if len(others) == len(waiting):
        return late
    key = f"\t{signal.id}"  # no sender's id has a tab
    posted = post(
        db, Message(now, parent_of(approval), "decision", key, None, plain().dumps(signal)), False
    )
    db.run("UPDATE clickpen_runs SET approvals = ? WHERE id = ?", plain().dumps(others), run)
    if not others:
        db.run(
            "UPDATE clickpen_runs SET status = 'running' WHERE id = ? AND status = 'waiting'", run
        )
    return late if isinstance(posted, Posted) and posted.again else posted


def tell(db: Connection, now: float, target: str, signal: Signal) -> None:
    """Post a signal of the engine's own. If the run is over, it no longer needs it."""
    post(db, Message(now, target, "signal", None, None, plain().dumps(signal)), False)


def unread(db: Connection, run: str, after: int) -> list[tuple[int, Message]]:
    found = db.rows(
        "SELECT number, time, target, kind, id, sender, body FROM clickpen_messages "
        "WHERE run = ? AND number > ? ORDER BY number",
        run,
        after,
    )
    return [(row[0], Message(*row[1:])) for row in found]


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
    db.run(f"UPDATE clickpen_messages SET {change} {first}", reply, run, message)


def replies(db: Connection, run: str, messages: list[int]) -> dict[int, str]:
    found: dict[int, str] = {}
    for at in range(0, len(messages), 500):
        some = messages[at : at + 500]
        these = f"run = ? AND number IN ({marks(some)}) AND reply IS NOT NULL"
        found |= dict(
            db.rows(f"SELECT number, reply FROM clickpen_messages WHERE {these}", run, *some)
        )
    return found


def discard(db: Connection, calls: list[tuple[str, int]]) -> None:
    """Forget calls that have been taken, and whose callers are done with them."""
    for call in calls:
        db.run("DELETE FROM clickpen_messages WHERE run = ? AND number = ? AND body IS NULL", *call)


def holder(db: Connection, name: str, lock: bool = False) -> str | None:
    """The id of the run that has a name."""
    row = db.row(f"SELECT target FROM clickpen_names WHERE name = ?{db.lock * lock}", name)
    return row[0] if row else None


def claim(db: Connection, now: float, target: str, name: str) -> None:
    values = name, root_of(target), target
    db.run("INSERT INTO clickpen_names VALUES (?,?,?) ON CONFLICT DO NOTHING", *values)
    if holder(db, name) != target:
        raise NameTaken(f"the name {name!r} is taken")


def register(db: Connection, now: float, target: str, name: str) -> None:
    try:
        claim(db, now, target, name)
    except NameTaken as error:
        tell(db, now, target, Stop(error))


def send(db: Connection, now: float, sender: str, name: str, body: str) -> None:
    target, sender = holder(db, name), f"{sender}\n{name}"
    posted = post(db, Message(now, target, "signal", None, sender, body)) if target else NOBODY
    if not isinstance(posted, Posted):
        bounce(db, now, sender, str(posted))


def bounce(db: Connection, now: float, sender: str, reason: str) -> None:
    run, name = sender.split("\n")
    tell(db, now, run, Info(Undelivered(name, reason)))


def bounce_unread(db: Connection, now: float, run: str) -> None:
    """A run has ended: send back what other runs had sent it."""
    these = "WHERE run = ? AND body IS NOT NULL AND sender <> ''"
    found = db.rows(f"SELECT sender FROM clickpen_messages {these} ORDER BY number", run)
    for (sender,) in found:
        bounce(db, now, sender, f"the run {run!r} is over")
    if found:
        db.run(f"UPDATE clickpen_messages SET body = NULL {these}", run)


def watch(db: Connection, now: float, work: str, name: str) -> None:
    if holder(db, name, lock=True):  # so that it cannot end unseen before this commits
        values = root_of(work), work, name
        db.run("INSERT INTO clickpen_watches VALUES (?,?,?) ON CONFLICT DO NOTHING", *values)
    else:
        tell(db, now, parent_of(work), Finished(number(work), Done(Down(name, NOBODY))))


def unwatch(db: Connection, now: float, work: str) -> None:
    db.run("DELETE FROM clickpen_watches WHERE run = ? AND work = ?", root_of(work), work)


def fall(db: Connection, now: float, target: str, down: Down, for_good: bool) -> None:
    if holder(db, down.name, lock=True) != target:
        return
    for (work,) in db.rows("SELECT work FROM clickpen_watches WHERE name = ?", down.name):
        tell(db, now, parent_of(work), Finished(number(work), Done(down)))
    db.run("DELETE FROM clickpen_watches WHERE name = ?", down.name)
    if for_good:
        db.run("DELETE FROM clickpen_names WHERE name = ?", down.name)


def vanish(db: Connection, now: float, run: str, reason: str) -> None:
    """Free the names of a family that takes no last step."""
    for name, target in db.rows("SELECT name, target FROM clickpen_names WHERE run = ?", run):
        fall(db, now, target, Down(name, reason), True)
    db.run("DELETE FROM clickpen_watches WHERE run = ?", run)
