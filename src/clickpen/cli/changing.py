"""The commands that change a store, and run nothing: a worker acts on what they write."""

import json
import re
from contextlib import suppress
from typing import Any

from clickpen.cli.keyboard import login
from clickpen.cli.loading import load_named, read_json
from clickpen.cli.options import Place
from clickpen.cli.report import Report, WrongUsage, spelled
from clickpen.cli.stores import refusals, visit
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.machine import AnyMachine
from clickpen.store import Store

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def decide(
    where: Place,
    id: str,
    approved: bool,
    call: str | None,
    by: str | None,
    why: str,
    arguments: str | None,
) -> Report:
    edited = None if arguments is None else _parsed(arguments, "--arguments")
    if arguments is not None and not isinstance(edited, dict):
        raise WrongUsage("""--arguments is a JSON object, such as '{"amount": 5}'""")
    with refusals():
        decision = Decision(approved, by=login() if by is None else by, why=why, arguments=edited)

    async def record(store: Store) -> Approval:
        info = await store.run(id)
        if not info.approvals:
            raise LookupError(f"nothing in the run {id!r} waits for approval: it is {info.status}")
        if call is None and len(info.approvals) > 1:
            listed = "; ".join(f"{each.id} is {spelled(each)}" for each in info.approvals)
            raise WrongUsage(f"several calls wait, so choose one with --call: {listed}")
        return await store.decide(id, decision, info.approvals[0].id if call is None else call)

    approval = visit(where, record)
    told = {"approved": approved, "by": decision.by, "why": why, "arguments": edited}
    verdict = "approved" if approved else "denied"
    return Report({"approval": approval, **told}, f"{verdict} {spelled(approval, edited)}")


def message(
    text: str | None, data: str | None, target: str | None, kind: str | None
) -> tuple[object, AnyMachine | None]:
    """The message that `send` was given, and the machine if it was given one."""
    if (text is None) == (data is None and kind is None):
        raise WrongUsage("give the message either as TEXT, or with --data or --type")
    if target is None and kind is not None:
        raise WrongUsage("--type needs --machine FILE.py:NAME, which declares that class")
    machine = None if target is None else load_named(target)[1]
    if text is not None:
        return text, machine
    value = _parsed(data := "{}" if data is None else data, "--data")
    return value if machine is None else _typed(data, value, machine, kind), machine


def _typed(data: str, value: Any, machine: AnyMachine, kind: str | None) -> object:
    accepted = blueprint(machine).root.accepted()

    def read(hint: Any) -> object:
        return value if hint in (Any, object) else read_json(data, hint, "--data")

    if kind is not None or len(accepted) == 1:
        if (name := kind or next(iter(accepted))) not in accepted:
            raise WrongUsage(f"the machine takes no {kind}: it accepts {', '.join(accepted)}")
        return read(accepted[name])
    fitting = {}
    for name, hint in accepted.items():
        with suppress(WrongUsage):
            fitting[name] = read(hint)
    if len(fitting) != 1:
        fits = " and ".join(fitting) or f"none of {', '.join(accepted) or 'its messages'}"
        raise WrongUsage(f"--data fits {fits}: say which it is with --type")
    return fitting.popitem()[1]


def post(
    where: Place, id: str, message: object, machine: AnyMachine | None, message_id: str | None
) -> Report:
    visit(where, lambda store: store.send(id, message, id=message_id, machine=machine))
    return Report(text=f"sent to {id}")


def fork(where: Place, run: str, step: int | None, id: str | None) -> Report:
    new = visit(where, lambda store: store.fork(run, step, id=id))
    return Report(new, new, id=new)


def delete(where: str, id: str) -> Report:
    visit(where, lambda store: store.delete(id))
    return Report(text=f"deleted {id}")


def prune(where: Place, age: str) -> Report:
    if not (given := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", age)):
        raise WrongUsage(f"--older-than is a number and s, m, h or d, such as 30d, not {age!r}")
    count = visit(where, lambda store: store.prune(float(given[1]) * _UNITS[given[2]]))
    return Report({"deleted": count}, f"deleted {count:,} run{'s' * (count != 1)}")


def _parsed(text: str, option: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise WrongUsage(f"{option} is not JSON: {error}") from None
