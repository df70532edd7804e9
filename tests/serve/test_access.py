"""Authentication, permissions, and the Host and Origin checks."""

import asyncio
import json
import threading

import pytest
from fastapi import HTTPException

from clickpen.serve import Access, create_app
from tests.serve.served import (
    REFUND,
    TOKEN,
    Till,
    add,
    agent,
    chat,
    client_of,
    echo,
    key,
    ok,
    refused,
    serving,
    settled,
    start,
)

pytestmark = pytest.mark.real_time


def by_header(request):
    if (user := request.headers.get("user")) == "banned":
        raise HTTPException(403, "not you")
    staff = user == "staff"
    return user and Access(user, context=user, all_runs=staff, may_decide=staff, may_inspect=staff)


def user(name):
    return {"user": name}


async def test_a_token_is_needed_for_everything_and_a_browser_can_send_it(file):
    async with serving(agent(REFUND, echo), file, token=TOKEN) as client:
        for wrong in ("", "Bearer", f"Bearer {TOKEN}x", TOKEN, "Basic !", b"Basic \xe9"):
            for path in ("/runs", "/openapi.json", "/"):
                response = await client.get(path, headers={"Authorization": wrong})
                assert TOKEN not in refused(response, 401)
                assert response.headers["WWW-Authenticate"].startswith("Basic ")
        await start(client, input="Refund", headers={"Authorization": f"Bearer {TOKEN}"})
        client.auth = "Grace", TOKEN
        (approval,) = (await settled(client))["approvals"]
        ok(await client.post("/runs/a/approve", json={"approval": approval["id"]}))
        await settled(client)
        updates = [u for step in ok(await client.get("/runs/a/history")) for u in step["updates"]]
        assert [each["by"] for each in updates if each["kind"] == "decision"] == ["Grace"]


async def test_the_hook_sets_the_context_and_each_caller_lists_their_own_runs(store):
    async def hook(request):
        return by_header(request)

    names = ["ada", "Ada", "ad", "ada:a", "a_a", "auth0|a/b~%"]
    async with serving(Till(), store, authenticate=hook, token=TOKEN, context="ours") as client:
        refused(await client.get("/runs"), 401)
        assert refused(await client.get("/runs", headers=user("banned")), 403) == "not you"
        for name in names:
            await start(client, headers=user(name))
            ok(await client.post("/runs", headers=user(name) | key("k")), 201)
        for name in names:
            runs = ok(await client.get("/runs", headers=user(name)))
            assert len(runs) == 2
            for id in ("a", *(run["id"] for run in runs)):
                said = await client.post(
                    f"/runs/{id}/call", json={"type": "Whose"}, headers=user(name)
                )
                assert ok(said) == {"reply": name}
        assert len(ok(await client.get("/runs", headers=user("staff")))) == 2 * len(names)
        for total, name in enumerate(["ada", "staff"], 1):  # Each caller has their own keys.
            said = await client.post("/runs/ada:a/call", json=add(1), headers=user(name) | key("x"))
            assert ok(said)["reply"]["total"] == total
        client.auth = "", TOKEN
        await start(client)
        assert ok(await client.post("/runs/a/call", json={"type": "Whose"})) == {"reply": "ours"}


async def test_no_route_reaches_the_run_of_another_caller(file):
    def hook(request):
        return Access(request.headers["user"], may_decide=True, may_inspect=True)

    async with serving(chat(REFUND, "Hi, Bob."), file, authenticate=hook) as client:
        await start(client, headers=user("ada"))
        await client.post("/runs/a/cast", json={"message": "Refund"}, headers=user("ada"))
        before = await settled(client, headers=user("ada"))
        approval, message = before["approvals"][0]["id"], {"message": "Hi"}
        bodies = {"call": message, "cast": message}
        bodies |= {"approve": {"approval": approval}, "deny": {"approval": approval}}
        bodies["answer"] = {"question": approval, "answer": "yes"}
        client.headers.update(user("bob"))
        paths = ok(await client.get("/openapi.json"))["paths"]
        routes = [(verb, path) for path in paths if "{id}" in path for verb in paths[path]]
        assert len(routes) >= 9
        for verb, path in routes:
            body = bodies.get(path.rpartition("/")[2])
            refused(await client.request(verb, path.replace("{id}", "ada:a"), json=body), 404)
        resume = [{"interruptId": approval, "status": "resolved", "payload": {"approved": True}}]
        turn = {"threadId": "ada:a", "runId": "1", "messages": [], "resume": resume}
        assert "refund" not in (await client.post("/ag-ui", json=turn)).text
        refused(await client.post("/runs/ada:a/approve", json={"approval": approval}), 409)
        fork = ok(await client.post("/runs/ada:a/fork", json={"id": "ada:b"}), 201)
        assert fork["id"] == "bob:ada:b"
        assert ok(await client.get("/runs", headers=user("ada"))) == [before]


async def test_a_caller_decides_forks_and_looks_inside_only_if_allowed(file):
    async with serving(
        agent(REFUND, KeyError("the inside")), file, authenticate=by_header
    ) as client:
        client.headers.update(user("ada"))
        await start(client, input="Refund")
        decision = {"approval": (await settled(client))["approvals"][0]["id"]}
        for verb, body in (("approve", decision), ("deny", decision), ("fork", None)):
            assert "you may not" in refused(await client.post(f"/runs/a/{verb}", json=body), 403)
        ok(await client.post("/runs/ada:a/approve", json=decision, headers=user("staff")))
        assert (await settled(client))["error"] == "the run is failed"
        for path in ("/runs", "/runs/ada:a", "/runs/ada:a/history"):
            assert "the inside" not in (await client.get(path)).text
            assert "the inside" in (await client.get(path, headers=user("staff"))).text


async def test_a_hook_that_gives_something_else_lets_nobody_in(file, caplog):
    async with serving(Till(), file, authenticate=lambda request: True) as client:
        refused(await client.get("/runs"), 500)
    assert "gives an Access or None" in caplog.text
    with pytest.raises(TypeError, match="named by some text"):
        Access("")


async def test_a_foreign_host_or_origin_is_refused(file):
    async with serving(Till(), file) as client:
        for host in ("localhost:1", "127.0.0.1:8000", "[::1]:8000", "LOCALHOST"):
            ok(await client.get("/runs", headers={"Host": host, "Origin": f"http://{host}"}))
        for host in ("foreign.test", "localhost.foreign.test", "a.test@localhost", "[", ""):
            assert "Host" in refused(await client.get("/runs", headers={"Host": host}), 403)
        for origin in ("http://foreign.test", "http://localhost:3000", "null", ""):
            assert "Origin" in refused(await client.post("/runs", headers={"Origin": origin}), 403)
        response = await client.get("/runs")
        assert (ok(response), response.headers["X-Frame-Options"]) == ([], "SAMEORIGIN")


async def test_hosts_and_origins_can_be_allowed(file):
    allowed = {"hosts": ["Agents.test"], "origins": ["http://localhost:3000/"], "token": TOKEN}
    async with serving(Till(), file, **allowed) as client:
        page = {"Host": "agents.test:443", "Origin": "http://localhost:3000"}
        asking = {"Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization"
        for response, status in (
            (await client.options("/runs", headers=page | asking), 200),
            (await client.get("/runs", headers=page), 401),
            (await client.post("/runs", headers=page, auth=("", TOKEN)), 201),
        ):
            assert response.status_code == status
            assert response.headers["Access-Control-Allow-Origin"] == page["Origin"]
        refused(await client.get("/runs", headers={"Host": "b.test"}, auth=("", TOKEN)), 403)


async def test_without_authentication_no_other_machine_is_served(file):
    """The addresses are only written into the request: nothing connects to them."""
    for token, status in ((None, 403), (TOKEN, 200)):
        app = create_app(Till(), store=file, token=token)
        async with app.lifespan():
            for ends in ({"client": ("192.0.2.1", 1)}, {"base_url": "http://192.0.2.2"}):
                async with client_of(app, auth=("", TOKEN), **ends) as client:
                    ok(await client.get("/runs"), status)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"token": ""}, "at least 16"),
        ({"token": "short"}, "at least 16"),
        ({"hosts": ["agents.test"]}, "needs a token"),
        ({"hosts": ["https://agents.test"], "token": TOKEN}, "a host is a name"),
        ({"context": object()}, "asks for a context"),
        ({"origins": ["*"]}, "an origin is"),
        ({"origins": ["localhost:3000"]}, "an origin is"),
    ],
)
def test_options_that_are_unsafe_or_of_no_use_are_refused(options, why):
    with pytest.raises((TypeError, ValueError), match=why):
        create_app(Till(), **options)


async def test_a_body_has_limits(file):
    async def in_pieces():
        for _ in range(3):
            yield b" " * 400

    async with serving(Till(), file, max_body=1000) as client:
        assert "Content-Type" in refused(await client.post("/runs", content="{}"), 415)
        client.headers["Content-Type"] = "application/json; charset=utf-8"
        ok(await client.post("/runs", content=b"\xef\xbb\xbf{}\r\n".ljust(1000)), 201)
        for body in (b"{}".ljust(1001), in_pieces()):
            assert "1,000 bytes" in refused(await client.post("/runs", content=body), 413)
        for depth, why in ((63, "the input is no"), (64, "nested 64"), (450, "nested 64")):
            body = '{"input":' + "[" * depth + "]" * depth + "}"
            assert why in refused(await client.post("/runs", content=body), 422)
        for body in ("{", '{"input": NaN}', '{"input": 1e999}', json.dumps("\ud800"), b'"\xff"'):
            assert "the body" in refused(await client.post("/runs", content=body), 422)


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_hook_that_hangs_lets_nobody_in_and_is_named(file, monkeypatch, kind):
    async def never(request):
        await asyncio.Event().wait()

    monkeypatch.setattr("clickpen.serve.auth.HOOK_SECONDS", 0.01)
    released, returned = threading.Event(), []
    hook = never if kind == "async" else lambda request: returned.append(released.wait(60))
    try:
        async with serving(Till(), file, authenticate=hook) as client:
            assert "authentication hook" in refused(await client.get("/runs"), 503)
            assert not returned
    finally:
        released.set()
