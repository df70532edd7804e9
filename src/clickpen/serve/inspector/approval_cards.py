"""What an approval's card shows, and the check of an edit before it is sent.

An agent that gets an invalid edit asks for a new approval, of the invalid arguments. Its card has
the first approval's arguments, and the rejected edit beside them, so that the person loses nothing.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from clickpen.core.approvals import Approval, Decision, json_arguments
from clickpen.core.blueprint import blueprint
from clickpen.core.machine import AnyMachine
from clickpen.core.questions import WRONG_FORMAT, schema_problem
from clickpen.core.record import Record, Verdict
from clickpen.core.snapshot import parent_of
from clickpen.core.step_state import work_id_of
from clickpen.flows.tool_loop import INVALID_EDIT, ToolLoop
from clickpen.llm.tools import Tool
from clickpen.serve.decisions import MAX_SEARCHED
from clickpen.serve.errors import redacted_line
from clickpen.store import RunInfo, Store
from clickpen.store.codec import compact_json
from clickpen.store.inbox import builtin_codec
from clickpen.store.records import fields_in, find_all, is_a, untagged, verdict_in
from clickpen.store.store import StepReader

Update = Approval | Decision | Verdict


async def approval_cards(
    store: Store, run: RunInfo, approvals: Sequence[Approval]
) -> list[dict[str, Any]]:
    updates, tasks = list[Update](), set[str]()
    if any(approval.why for approval in approvals):
        updates, tasks = await _recent_updates(store, run), await _held_tasks(store, run)
    return [_card(item, updates) | {"editable": item.id not in tasks} for item in approvals]


async def _held_tasks(store: Store, run: RunInfo) -> set[str]:
    """Return the ids of the approvals of tasks that a rule holds. An edit would block the task."""
    records = find_all(Record, (await store.dump(run.id))[run.id])
    return {run.id + place for record in records for place in untagged(fields_in(record)["held"])}


async def _recent_updates(store: Store, run: RunInfo) -> list[Update]:
    """Return the approvals, decisions and verdicts of the latest steps, the newest first."""
    found: list[Update] = []
    for step in await StepReader(store, run.id).read(max(0, run.step - MAX_SEARCHED), MAX_SEARCHED):
        for update in (update for update in step.updates if isinstance(update, dict)):
            if is_a(update, Approval, Decision):
                found.append(builtin_codec().loads(compact_json(update)))
            elif verdict := verdict_in(update):
                found.append(verdict)
    return found[::-1]


def _card(approval: Approval, updates: list[Update]) -> dict[str, Any]:
    card: dict[str, Any] = {"id": approval.id, "name": approval.name, "since": approval.since}
    first = approval
    if approval.why.startswith(INVALID_EDIT):
        call = approval.path, approval.key
        earlier = [u for u in updates if isinstance(u, Approval) and (u.path, u.key) == call]
        first = next((a for a in earlier if not a.why.startswith(INVALID_EDIT)), approval)
        ids = {a.id for a in earlier}
        reason = next((u.why for u in updates if isinstance(u, Decision) and u.id in ids), "")
        problem = _for_a_person(approval.why.removeprefix(INVALID_EDIT))
        edit = arguments_text(approval.arguments)
        card["rejected"] = {"edit": edit, "reason": reason, "problem": problem}
    return card | {"arguments": arguments_text(first.arguments)} | _reasons(first, updates)


def _reasons(approval: Approval, updates: list[Update]) -> dict[str, Any]:
    """Split an approval's `why` into the verdicts of rules and the rest."""
    why = "" if approval.why.startswith(INVALID_EDIT) else approval.why
    verdicts: list[dict[str, str]] = []
    for update in updates:
        if isinstance(update, Verdict) and update.call_id == (approval.key or approval.name):
            words = f"; {update.rule}: {update.reason}; " if update.reason else f"; {update.rule}; "
            if words in f"; {why}; ":
                why = f"; {why}; ".replace(words, "; ", 1)[2:-2]
                verdicts.insert(0, {"rule": update.rule, "reason": update.reason})
    return {"why": why, "verdicts": verdicts}


def arguments_text(arguments: object) -> str:
    """Arguments go as text, so a browser cannot round numbers. Invisible characters are escaped."""
    text = json.dumps(arguments, indent=2, ensure_ascii=False)
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)


async def tool_of(store: Store, machine: AnyMachine, approval: Approval) -> Tool | None:
    """Return the tool whose call waits, or None if the approval is not an agent's."""
    snapshot = await store.snapshot(parent_of(approval.id), machine)
    for frame in snapshot.frames:
        flow = blueprint(machine).machines[frame.place.flow].machine
        if work_id_of(approval.id) in frame.work and isinstance(flow, ToolLoop):
            return flow._tools.get(approval.name)
    return None


def edit_problem(text: str, tool: Tool | None) -> str | None:
    """Return why this text cannot replace a call's arguments, or None if nothing is known to."""
    try:
        arguments = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        return f"That is not JSON: there is a mistake at line {error.lineno}, column {error.colno}."
    except RecursionError:
        return "The arguments are nested too deeply."
    except ValueError as error:
        return str(error)
    if not isinstance(arguments, dict):
        return "The arguments must be a JSON object, with a name for each value."
    try:
        json_arguments(arguments)
    except TypeError:
        return "Each number must be finite."
    if tool is None:
        return None
    try:
        tool.validate(json.dumps(arguments))
    except Exception as error:  # A validator of the tool's own may raise anything.
        by_schema = None if tool._is_typed else schema_problem(tool.parameters, arguments)
        return by_schema or _for_a_person(str(error))
    return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The last of two values would win, and it may be the one that the person meant to replace."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{name:.100} is given more than once.")
    return dict(pairs)


def _for_a_person(error: str) -> str:
    """Shorten the error that a model would get. Only a model has a use for a pattern."""
    problems = redacted_line(error).split(" did not run. ", 1)[-1]
    return re.sub(r"String should match pattern '.*?'(?=; |$)", WRONG_FORMAT, problems)
