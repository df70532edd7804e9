"""Queries for Temporal's visibility search, which lists and counts runs without reading them.

Visibility has a row for each history, and is a moment late. A run's status and state are searchable
only if the namespace had the two search attributes when the run was started. A query therefore also
lets through the runs without them, and the caller checks each run's memo.
"""

import json
import re

from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError

from clickpen.store.listing import RunQuery
from clickpen.temporal.client import TemporalClient
from clickpen.temporal.payloads import MAX_KEYWORD, RUN_WORKFLOW, STATE_ATTRIBUTE, STATUS_ATTRIBUTE

PROBLEMS_ATTRIBUTE = "TemporalReportedProblems"  # The server sets it while workflow tasks fail.

OPEN = "ExecutionStatus = 'Running'"
_ANY = "WorkflowId IS NOT NULL"
_NOT_CONTINUED = "ExecutionStatus != 'ContinuedAsNew'"
_ENDED = {
    "done": "ExecutionStatus = 'Completed'",
    "failed": "ExecutionStatus IN ('Failed', 'Terminated', 'TimedOut', 'Canceled')",
}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def starts_with(attribute: str, text: str) -> str:
    return f"{attribute} STARTS_WITH {quoted(head)}" if (head := _plain(text)) else _ANY


def equals(attribute: str, text: str) -> str:
    return f"{attribute} = {quoted(text)}" if _plain(text) == text else starts_with(attribute, text)


def _plain(text: str) -> str:
    """Return the start of a text. The server's SQL stores mismatch quotes and backslashes."""
    return re.split(r"""["'\\]""", text)[0]


async def has_search_attributes(sdk: Client) -> bool:
    """Try a query, since Temporal Cloud does not let a client list a namespace's attributes."""
    query = f"WorkflowId = '~' AND {STATUS_ATTRIBUTE} = '~' AND {STATE_ATTRIBUTE} = '~'"
    try:
        await sdk.count_workflows(query)
    except RPCError:
        return False
    return True


def our_runs(client: TemporalClient) -> str:
    return f"WorkflowType = '{RUN_WORKFLOW}' AND {starts_with('TaskQueue', client.queue(''))}"


def query_for(client: TemporalClient, query: RunQuery) -> str:
    """Return a query that every matching run passes, and as few others as Temporal can tell."""
    is_open = query.status not in _ENDED and (query.status or query.unended)
    conditions = [our_runs(client), OPEN if is_open else _ENDED.get(query.status, _NOT_CONTINUED)]
    if query.prefix:
        conditions.append(starts_with("WorkflowId", query.prefix))
    if query.machine:
        conditions.append(equals("TaskQueue", client.queue(query.machine)))
    if query.status == "unreadable":
        conditions.append(f"{PROBLEMS_ATTRIBUTE} IS NOT NULL")
    elif query.status and is_open and client.indexed:
        conditions.append(_equal_or_unset(STATUS_ATTRIBUTE, query.status))
    if query.state and client.indexed:
        conditions.append(_equal_or_unset(STATE_ATTRIBUTE, query.state[:MAX_KEYWORD]))
    return " AND ".join(conditions)


def _equal_or_unset(attribute: str, value: str) -> str:
    return f"({equals(attribute, value)} OR {attribute} IS NULL)"


def has_problems(workflow: WorkflowExecution) -> bool:
    return bool(workflow.search_attributes.get(PROBLEMS_ATTRIBUTE))


async def latest_histories(client: TemporalClient, ids: set[str]) -> set[str]:
    """Return each run's latest history. A retry or a reset leaves a closed one behind."""
    latest: dict[str, WorkflowExecution] = {}
    for id in ids:
        if _plain(id) != id and (described := await client.describe(id)):
            latest[id] = described
    if listed := ", ".join(quoted(id) for id in ids if _plain(id) == id):
        query = f"WorkflowId IN ({listed}) AND {_NOT_CONTINUED}"
        async for workflow in client.sdk.list_workflows(query):
            if workflow.start_time >= latest.get(workflow.id, workflow).start_time:
                latest[workflow.id] = workflow
    return {workflow.run_id for workflow in latest.values()}


async def count_by_status(client: TemporalClient) -> dict[str, int]:
    """Count runs. An open run without search attributes counts as "open"."""
    conditions = _ENDED | {"open": OPEN}
    if client.indexed:
        conditions["open"] += f" AND {STATUS_ATTRIBUTE} IS NULL"
        for status in ("running", "idle", "waiting", "parked"):
            conditions[status] = f"{OPEN} AND {STATUS_ATTRIBUTE} = '{status}'"
    with client.rpc_errors():
        return {
            status: (await client.sdk.count_workflows(f"{our_runs(client)} AND {condition}")).count
            for status, condition in conditions.items()
        }
