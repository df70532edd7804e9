"""The OpenAPI document: FastAPI's own, with the machines' types in place of "any value"."""

import copy
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import core_schema

from clickpen.core.events import Caller
from clickpen.llm.chain import Chain
from clickpen.serve.schemas import JsonType, ServedMachine

Schema = dict[str, Any]

_STRING = {"type": "string"}


def _object(required: Schema, optional: Schema | None = None, **keywords: Any) -> Schema:
    properties = {"properties": required | (optional or {}), "required": list(required)}
    return {"type": "object", **properties, "additionalProperties": False, **keywords}


_ERROR = _object({"type": _STRING, "message": _STRING})
_CHAIN = {
    "type": "array",
    "items": _object(
        {"role": {"enum": ["system", "user", "assistant", "tool"]}, "text": _STRING},
        additionalProperties=True,
    ),
}


class _SchemaGenerator(GenerateJsonSchema):
    """Describes values as `jsonable` writes them and `JsonType` parses them."""

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> Schema:
        if schema["cls"] is Chain:
            return dict(_CHAIN)
        if schema["cls"] is Caller:
            return {"not": {}}
        return super().dataclass_schema(schema) | self._forbid_extra()

    def dataclass_args_schema(self, schema: core_schema.DataclassArgsSchema) -> Schema:
        fields = [field for field in schema["fields"] if not _is_caller(field["schema"])]
        return super().dataclass_args_schema({**schema, "fields": fields})

    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        return super().model_schema(schema) | self._forbid_extra()

    def is_instance_schema(self, schema: core_schema.IsInstanceSchema) -> Schema:
        return dict(_ERROR) if issubclass(schema["cls"], BaseException) else {}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}

    def _forbid_extra(self) -> Schema:
        return {"additionalProperties": False} if self.mode == "validation" else {}


def _is_caller(schema: Any) -> bool:
    while schema["type"] in ("default", "nullable"):
        schema = schema["schema"]
    return f"{Caller.__module__}.Caller:" in schema.get("ref", schema.get("schema_ref", ""))


def with_machine_types(base: Schema, machines: list[ServedMachine], secured: bool) -> Schema:
    """Return a completed copy of FastAPI's document."""
    document = copy.deepcopy(base)
    components = document.setdefault("components", {})
    schemas, paths = components.setdefault("schemas", {}), document["paths"]
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    schemas["Problem"] = _object({"error": _ERROR})
    for operation in (operation for path in paths.values() for operation in path.values()):
        operation["responses"].pop("422", None)
        operation["responses"]["default"] = _response("What went wrong.", _ref("Problem"))
    if secured:
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    if not machines:
        return document
    by_type = _type_schemas(machines, schemas)
    id, several = schemas["Start"]["properties"]["id"], len(machines) > 1
    schemas["Start"] = _any_of([_start_schema(served, by_type, id, several) for served in machines])
    needs_body = several or not machines[0].input.accepts(None)
    paths["/runs"]["post"]["requestBody"] = _json_content(_ref("Start")) | {"required": needs_body}
    messages = [
        _object({"type": {"const": name}, "message": by_type[message]}, title=name)
        for served in machines
        for name, message in served.messages.items()
    ]
    schemas["Send"] = _any_of(messages)
    schemas["Run"]["properties"]["output"] = _any_of([by_type[m.output] for m in machines])
    replies = _any_of([by_type[reply] for served in machines for reply in served.replies])
    paths["/runs/{id}/call"]["post"]["responses"] |= {
        "200": _response("The reply.", _object({"reply": replies})),
        "202": _response("There is no reply yet.", _object({"key": _STRING})),
    }
    return document


def _type_schemas(machines: list[ServedMachine], components: Schema) -> dict[JsonType, Schema]:
    """Return each type's schema. Add its classes to `components`, with `_` after a taken name."""
    inputs: list[tuple[JsonType, JsonSchemaMode, TypeAdapter[Any]]] = []
    for served in machines:
        inputs += [(t, "validation", t.adapter) for t in (served.input, *served.messages.values())]
        inputs += [(t, "serialization", t.adapter) for t in (served.output, *served.replies)]
    generated, shared = TypeAdapter.json_schemas(
        inputs, ref_template="{model}", schema_generator=_SchemaGenerator
    )
    classes = shared.get("$defs", {})
    names = {name: f"{name}_" if name in components else name for name in classes}

    def rewrite_refs(node: Any) -> Any:
        if isinstance(node, list):
            return [rewrite_refs(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: rewrite_refs(item) for key, item in node.items()}
        if isinstance(node.get("propertyName"), str):  # A discriminator's mapping has stale refs.
            node.pop("mapping", None)
        return node | _ref(names[node["$ref"]]) if isinstance(node.get("$ref"), str) else node

    components |= {names[name]: rewrite_refs(schema) for name, schema in classes.items()}
    by_type = {}
    for (json_type, mode), schema in generated.items():
        members = list(json_type.enum_members)
        by_name = [{"enum": members}] if members and mode == "validation" else []
        by_type[json_type] = _any_of([*by_name, rewrite_refs(schema["prefixItems"][0])])
    return by_type


def _start_schema(
    served: ServedMachine, by_type: dict[JsonType, Schema], id: Schema, needs_name: bool
) -> Schema:
    fields = {"machine": {"const": served.name}, "input": by_type[served.input], "id": id}
    required = {"machine": needs_name, "input": not served.input.accepts(None)}
    return _object({k: v for k, v in fields.items() if required.get(k)}, fields, title=served.name)


def _any_of(schemas: list[Schema]) -> Schema:
    distinct = [schema for index, schema in enumerate(schemas) if schema not in schemas[:index]]
    if len(distinct) > 1:
        return {"anyOf": distinct}
    return distinct[0] if distinct else {"not": {}}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _response(description: str, schema: Schema) -> Schema:
    return {"description": description} | _json_content(schema)


def _json_content(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}
