"""The OpenAPI document, and requests that are generated from it."""

import jsonschema_rs
import pytest
import schemathesis
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from pydantic import create_model
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from clickpen.serve import create_app
from tests.serve.served import REFUND, TOKEN, Receipt, Till, add, agent, chat, ok

pytestmark = pytest.mark.real_time


def fits(document, schema, value):
    return jsonschema_rs.is_valid(schema | {"components": document["components"]}, value)


def test_the_document_has_the_machines_own_types():
    document = create_app({"till": Till(), "typed": agent(output=Receipt)}, token=TOKEN).openapi()
    schemas = document["components"]["schemas"]
    call = document["paths"]["/runs/{id}/call"]["post"]["responses"]["200"]
    assert {"$ref": "#/components/schemas/Receipt"} in (
        call["content"]["application/json"]["schema"]["properties"]["reply"]["anyOf"]
    )
    assert schemas["Run"]["properties"]["output"] == {"$ref": "#/components/schemas/Receipt"}
    assert list(schemas["Add"]["properties"]) == ["amount"]
    assert fits(document, schemas["Send"], add(1))
    assert not fits(document, schemas["Send"], add("1"))
    assert not fits(document, schemas["Send"], {"type": "Timeout", "message": {}})
    assert fits(document, schemas["Start"], {"machine": "till", "input": {"total": 1}})
    assert not fits(document, schemas["Start"], {"machine": "till", "input": {"total": -1}})
    assert not fits(document, schemas["Start"], {"machine": "typed"})
    assert document["security"] == [{"token": []}]
    assert "/runs" in create_app().openapi()["paths"]


def test_schemathesis_finds_no_server_error(file, request):
    """Most requests go to runs that exist, and none may wait for long."""
    app = create_app({"till": Till(), "chat": chat(), "agent": agent(REFUND)}, store=file)
    examples, statuses = request.config.getoption("--requests"), set()
    with TestClient(app, "http://localhost") as client:
        schema = schemathesis.openapi.from_dict(ok(client.get("/openapi.json")))
        for id, input in (("till", None), ("chat", None), ("agent", "Refund")):
            ok(client.post("/runs", json={"id": id, "machine": id, "input": input}), 201)
        ok(client.post("/runs", json={"id": "over", "machine": "till"}), 201)
        ok(client.post("/runs/over/cancel"))
        operations = [each.ok() for each in schema.get_all_operations()]
        for operation in sorted(operations, key=lambda each: each.path.endswith("cancel")):
            endless = operation.path.endswith("events")
            ids = st.sampled_from(
                ["over", None] if endless else ["till", "chat", "agent", "over", None]
            )
            cases = st.one_of([operation.as_strategy(generation_mode=m) for m in GenerationMode])

            @settings(
                max_examples=examples,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(cases, ids)
            def check(case, id):
                if id and "id" in case.path_parameters:
                    case.path_parameters["id"] = id
                if case.path.endswith("call"):
                    case.query["timeout"] = 0.05
                sent = case.as_transport_kwargs(base_url="http://localhost")
                wanted = {k: sent[k] for k in ("params", "json", "headers") if k in sent}
                wanted["headers"] = {k: v.encode("latin-1") for k, v in sent["headers"].items()}
                response = client.request(sent["method"], sent["url"], **wanted)
                statuses.add(response.status_code)
                checks = [not_a_server_error, response_schema_conformance]
                case.validate_response(response, checks=checks)

            check()
    assert {200, 201, 404, 409, 422} <= statuses


def test_a_route_that_a_user_adds_keeps_its_own_schema():
    app = create_app(Till())

    @app.post("/mine")
    def mine(body: create_model("StartBody", x=int)): ...

    assert list(app.openapi()["components"]["schemas"]["StartBody"]["properties"]) == ["x"]
