"""An on-call service for several tenants: triage, a specialist, approvals and a daily report.

export ON_CALL_TOKENS='{"t-17": ["acme", "engineer"], "t-42": ["acme", "manager"]}'
export OPS_URL=http://localhost:9000 WEBHOOK_URL=http://localhost:9000/approvals
uvicorn examples.on_call:app --timeout-graceful-shutdown 5

curl localhost:8000/agents/runs --oauth2-bearer t-17 --json '{"machine": "incident", "id": "api"}'
curl localhost:8000/agents/runs/api/cast --oauth2-bearer t-17 --json '{"message": "It is down."}'
curl 'localhost:8000/agents/runs/api?wait=60' --oauth2-bearer t-17

OPS_URL is your own service, with GET /TENANT/ENV/status and /logs, and POST /TENANT/ENV/restart.
The webhook gets each approval's `run` and `id`, which a manager posts to /agents/runs/RUN/approve.
The runs are in runs.db, or where CLICKPEN_STORE says. This needs clickpen[serve,schedules,openai].
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from hmac import compare_digest
from typing import Literal

from fastapi import FastAPI, Request
from httpx2 import AsyncClient, ReadError, ReadTimeout, RemoteProtocolError

from clickpen import (
    Approval,
    Budget,
    Context,
    Conversation,
    IdempotencyKey,
    Live,
    Notice,
    Notify,
    OutcomeUnknown,
    ReAct,
    Schedule,
    Team,
    ask_user,
    tool,
)
from clickpen.serve import Access, create_app

Environment = Literal["staging", "production"]


@dataclass(frozen=True)
class Tenant:
    name: str
    zone: str
    managed: bool  # True if we may restart its servers


TENANTS = {
    "acme": Tenant("acme", "Europe/Oslo", managed=True),
    "globex": Tenant("globex", "America/Chicago", managed=False),
}


@tool(idempotent=True)
async def status(env: Environment, tenant: Context[Tenant], http: Live[AsyncClient]) -> str:
    """Find out whether an environment is healthy."""
    return (await http.get(f"/{tenant.name}/{env}/status")).raise_for_status().text


@tool(idempotent=True)
async def logs(env: Environment, tenant: Context[Tenant], http: Live[AsyncClient]) -> str:
    """Read an environment's latest log lines."""
    return (await http.get(f"/{tenant.name}/{env}/logs")).raise_for_status().text


def is_managed(tenant: Context[Tenant]) -> bool:
    return tenant.managed


def affects_customers(env: Environment) -> str | None:
    return "customers will notice" if env == "production" else None


# It is not idempotent, so a restart that is cut off is never repeated unless a person approves.
@tool(when=is_managed, approval=affects_customers)
async def restart(env: Environment, tenant: Context[Tenant], http: Live[AsyncClient]) -> str:
    """Restart an environment's servers."""
    try:
        return (await http.post(f"/{tenant.name}/{env}/restart")).raise_for_status().text
    except (ReadError, ReadTimeout, RemoteProtocolError) as error:
        raise OutcomeUnknown("the request was sent, and no answer came") from error


async def post_approval(notice: Notice, key: IdempotencyKey, http: Live[AsyncClient]) -> None:
    """Tell the webhook. After a crash it may be told twice, with the same key."""
    if isinstance(notice.request, Approval):
        body = {"run": notice.run, "reminder": notice.reminder, **asdict(notice.request)}
        headers = {"Idempotency-Key": key}
        (await http.post(os.environ["WEBHOOK_URL"], json=body, headers=headers)).raise_for_status()


def triage_prompt(tenant: Context[Tenant]) -> str:
    return f"You take incident reports for {tenant.name}. Hand any outage to the specialist."


def specialist_prompt(tenant: Context[Tenant]) -> str:
    return f"You look after the servers of {tenant.name}. Ask which environment, unless you know."


team = Team(
    {
        "triage": ReAct(system=triage_prompt, tools=[status]),
        "specialist": ReAct(system=specialist_prompt, tools=[ask_user, status, restart, logs]),
    },
    handoffs={"triage": ["specialist"], "specialist": ["triage"]},
    descriptions={"specialist": "It repairs outages."},
)
agent = Notify(Budget(team, requests=20), post_approval, remind=[timedelta(minutes=15)])
incident = Conversation(agent, idle_timeout=timedelta(days=7))
report = ReAct(tools=[status])

# A schedule's name starts with its tenant's, so that the tenant owns its runs.
schedules = [
    Schedule(
        f"{name}:report",
        report,
        "0 9 * * *",
        zone=tenant.zone,
        input="Is production well?",
        context=tenant,
    )
    for name, tenant in TENANTS.items()
]


def authenticate(request: Request) -> Access | None:
    """A tenant's people share its runs. Any of them may answer, but only a manager approves."""
    given = request.headers.get("authorization", "").encode()
    for token, (name, role) in json.loads(os.environ["ON_CALL_TOKENS"]).items():
        if compare_digest(given, f"Bearer {token}".encode()):
            return Access(name, context=TENANTS[name], may_decide=role == "manager")
    return None


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.http = AsyncClient(base_url=os.environ["OPS_URL"], timeout=30)
    async with app.state.http, agents.lifespan():
        yield


app = FastAPI(lifespan=lifespan)
agents = create_app(
    {"incident": incident, "report": report},
    store=os.environ.get("CLICKPEN_STORE", "runs.db"),
    authenticate=authenticate,
    provide=lambda: {AsyncClient: app.state.http},
    schedules=schedules,
)
app.mount("/agents", agents)
