"""OAuth, and credentials for each run's user, against the SDK's own servers."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlencode

import httpx2
import pytest
from mcp.client.oauth import BrowserAuth, InMemoryOAuthStore, OAuthApp
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.shared.auth import OAuthToken
from pydantic import Field

from clickpen import Context, Live, ReAct, run
from clickpen.mcp import MCPTools
from clickpen.mcp.transports import Credentials
from clickpen.testing import ScriptedModel, explore
from tests.ecosystem.conftest import speak_2025, told, until
from tests.ecosystem.office import listening, office
from tests.ecosystem.test_spans import traces  # noqa: F401

pytestmark = pytest.mark.real_time

WHOAMI, SUBJECT = ("whoami", {}), ("subject", {})


@dataclass(frozen=True)
class User:
    name: str


def as_user(user: Context[User]):
    return {"X-User": user.name}


async def who(tools, name, **options):
    (result,) = await told(tools, WHOAMI, context=User(name), **options)
    return result.text


async def test_each_user_has_a_session_and_none_gets_the_shared_headers(protocol, http_office):
    async def from_vault(user: Context[User], vault: Live[dict]):
        return {"X-User": vault[user.name]}

    names, provide = ["a", "b", "a", "b"], {dict: {"a": "Ann", "b": "Bob"}}
    async with MCPTools(http_office.url, headers={"X-Key": "k"}, per_user=from_vault) as tools:
        seen = await asyncio.gather(*(who(tools, name, provide=provide) for name in names))
        with pytest.raises(TypeError, match="User"):
            await run(ReAct(ScriptedModel(), tools=[*tools]), "Go", provide=provide)
        with pytest.raises(TypeError, match=r"needs Live\[dict\]"):
            await who(tools, "a")
    assert [each.split()[:2] for each in seen] == [["Ann", "-"], ["Bob", "-"]] * 2
    sessions = [each.split()[2] for each in seen]
    assert sessions[:2] == sessions[2:] and (protocol == "2026" or sessions[0] != sessions[1])


@pytest.mark.parametrize("elicitation", [False, True])
async def test_a_users_session_learns_which_arguments_go_in_headers(http_office, elicitation):
    @http_office.tool()
    def route(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        return region

    async with MCPTools(http_office.url, per_user=as_user, elicitation=elicitation) as tools:
        (result,) = await told(tools, ("route", {"region": "eu"}), context=User("a"))
    assert result.text == "eu"


@pytest.mark.parametrize("given", [None, {}, {"X-User": None}, {"X-User": "secret\nmore"}])
async def test_a_run_without_credentials_sends_no_call(http_office, given):
    async with MCPTools(http_office.url, headers={"X-Key": "k"}, per_user=lambda: given) as tools:
        (result,) = await told(tools, ("pay_online", {}))
    assert result.error and "secret" not in result.text and http_office.visits == 0


async def test_sessions_are_bounded_and_only_an_idle_one_gives_way(http_office, monkeypatch):
    speak_2025(monkeypatch)
    monkeypatch.setattr("clickpen.mcp.connection.MAX_USERS", 2)
    started, release = [], []

    @http_office.tool()
    async def slow() -> str:
        started.append(1)
        await until(lambda: release)
        return "finished"

    async with MCPTools(http_office.url, per_user=as_user) as tools:
        a, b, _, _, a_again, b_again = [await who(tools, name) for name in "abacab"]
        assert a == a_again and b != b_again
        busy = asyncio.gather(*(told(tools, ("slow", {}), context=User(name)) for name in "ab"))
        await until(lambda: len(started) == 2)
        assert "not sent: 2 other users are calling" in await who(tools, "c")
        release.append(1)
        assert [result.text for (result,) in await busy] == ["finished"] * 2
        monkeypatch.setattr("clickpen.mcp.connection.IDLE_SECONDS", 0)
        for name in "ab":
            await who(tools, name)
        await until(lambda: len(tools._connection._sessions) == 1)


def test_the_explorer_calls_no_server_and_no_per_user_function(http_office):
    asked = []

    def noting(user: Context[User]):
        asked.append(user)

    options = {"only": ["pay_online"], "approval": True, "elicitation": True, "new_tools": True}
    with MCPTools(http_office.url, per_user=noting, **options) as tools:
        agent = ReAct(ScriptedModel(), tools=[*tools], max_turns=2)
        report = explore(agent, invariants=[lambda run: not run.started("pay_online")])
    assert [finding.kind for finding in report.findings] == ["invariant"]
    assert (asked, http_office.visits) == ([], 0)


class Authority:
    """The provider behind the SDK's authorization routes. It signs in whoever is `present`."""

    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.present, self.issued = "ann", []

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        self.codes[code] = AuthorizationCode(
            code=(code := secrets.token_hex()),
            scopes=[],
            expires_at=time.time() + 600,
            client_id=client.client_id,
            subject=self.present,
            **params.model_dump(exclude={"state", "scopes"}),
        )
        return f"{params.redirect_uri}?{urlencode({'code': code, 'state': params.state})}"

    async def load_authorization_code(self, client, code):
        return self.codes.get(code)

    async def load_refresh_token(self, client, token):
        return self.refresh.get(token)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def exchange_authorization_code(self, client, grant, scopes=()):
        self.issued += (access := secrets.token_hex()), (refresh := secrets.token_hex())
        facts = {"client_id": client.client_id, "scopes": [], "subject": grant.subject}
        self.access[access] = AccessToken(token=access, **facts)
        self.refresh[refresh] = RefreshToken(token=refresh, **facts)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    exchange_refresh_token = exchange_authorization_code


@pytest.fixture
def guarded(monkeypatch):
    def make(origin):
        settings = AuthSettings(
            issuer_url=origin,
            resource_server_url=f"{origin}/mcp",
            validate_token_resource=False,
            client_registration_options=ClientRegistrationOptions(enabled=True),
        )
        server = office(auth=settings, auth_server_provider=(authority := Authority()))
        server.add_tool(lambda: get_access_token().subject, "subject")
        server.authority = authority
        return server

    monkeypatch.setattr("mcp.server.mcpserver.server.configure_logging", lambda level: None)
    with listening(make) as server:
        yield server


async def browse(url):
    async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as browser:
        await browser.get(url)


async def test_it_signs_in_and_refreshes_and_no_token_is_kept(guarded, tmp_path, caplog, traces):  # noqa: F811
    caplog.set_level(logging.DEBUG)
    authority, store = guarded.authority, tmp_path / "runs.db"
    with pytest.raises(ConnectionError, match="HTTP 401"):
        await MCPTools(guarded.url).__aenter__()
    async with MCPTools(guarded.url, auth=BrowserAuth("test", open_url=browse)) as tools:
        (first,) = await told(tools, SUBJECT, store=store)
        authority.access.clear()
        (refreshed,) = await told(tools, SUBJECT, store=store)
    assert (first.text, refreshed.text) == ("ann", "ann") and len(authority.codes) == 1
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("runs.db*")).decode("latin-1")
    spans = "".join(span.to_json() for span in traces.exporter.get_finished_spans())
    assert len(authority.issued) >= 4
    for kept in stored, spans, caplog.text:
        assert "subject" in kept and not any(token in kept for token in authority.issued)


async def test_each_user_calls_with_their_own_token_or_not_at_all(protocol, guarded):
    app = OAuthApp(
        "test", store=InMemoryOAuthStore(), redirect_uri=f"{guarded.url}/{{issuer_hash}}/back"
    )
    for name in "service", "ann", "bob":
        guarded.authority.present = name
        request = await app.auth(guarded.url, user_id=name).start_authorization(session_id="s")
        async with httpx2.AsyncClient(trust_env=False) as browser:
            callback = (await browser.get(request.url)).headers["Location"]
        await app.finish_authorization(callback, user_id=name, session_id="s")

    def signed_in(user: Context[User]):
        return app.auth(guarded.url, user_id=user.name)

    async def subject(name):
        (result,) = await told(tools, SUBJECT, context=User(name))
        return result

    service = app.auth(guarded.url, user_id="service")
    async with MCPTools(guarded.url, auth=service, per_user=signed_in) as tools:
        names = ["ann", "bob", "ann"]
        assert [each.text for each in await asyncio.gather(*map(subject, names))] == names
        assert len(tools._connection._sessions) == 3
        await app.auth(guarded.url, user_id="bob").delete_tokens(revoke=False)
        for result in await subject("bob"), await subject("eve"):
            assert result.status == "failed" and "authorization failed" in result.text


def test_two_apps_with_the_same_user_id_share_no_session():
    one, two = (OAuthApp("test", store=InMemoryOAuthStore()) for _ in range(2))
    auths = [app.auth("http://127.0.0.1/mcp", user_id="1") for app in (one, one, two)]
    first, same, other = (Credentials.of_user(auth).key for auth in auths)
    assert first == same != other
