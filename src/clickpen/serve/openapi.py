"""The OpenAPI document: FastAPI's own, with the machines' types in place of "any value"."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import core_schema

from clickpen.core.events import Caller
from clickpen.llm.chain import Chain
from clickpen.serve.shapes import Served, Shape

Schema = dict[str, Any]

_TEXT = {"type": "string"}


def _object(required: Schema, optional: Schema | None = None, **more: Any) -> Schema:
    properties = {"properties": required | (optional or {}), "required": list(required)}
    return {"type": "object", **properties, "additionalProperties": False, **more}


_ERROR = _object({"type": _TEXT, "message": _TEXT})
_CHAIN = {
    "type": "array",
    "items": _object(
        {"role": {"enum": ["system", "user", "assistant", "tool"]}, "text": _TEXT},
        additionalProperties=True,
    ),
}


class _Generator(GenerateJsonSchema):
    """Describes values as `wire.jsonable` writes them and `Shape` reads them."""

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> Schema:
        if schema["cls"] is Chain:
            return dict(_CHAIN)
        if schema["cls"] is Caller:
            return {"not": {}}
        return super().dataclass_schema(schema) | self._closed()

    def dataclass_args_schema(self, schema: core_schema.DataclassArgsSchema) -> Schema:
        shown = [each for each in schema["fields"] if not _holds_caller(each["schema"])]
        return super().dataclass_args_schema({**schema, "fields": shown})

    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        return super().model_schema(schema) | self._closed()

    def is_instance_schema(self, schema: core_schema.IsInstanceSchema) -> Schema:
        return dict(_ERROR) if issubclass(schema["cls"], BaseException) else {}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}

    def _closed(self) -> Schema:
        return {"additionalProperties": False} if self.mode == "validation" else {}


def _holds_caller(schema: Any) -> bool:
    while schema["type"] in ("default", "nullable"):
        schema = schema["schema"]
    return f"{Caller.__module__}.Caller:" in schema.get("ref", schema.get("schema_ref", ""))


def describe(document: Schema, served: list[Served], secured: bool) -> Schema:
    """Adds to the document that FastAPI has made of the routes."""
    components = document.setdefault("components", {})
    schemas, paths = components.setdefault("schemas", {}), document["paths"]
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    schemas["Problem"] = _object({"error": _ERROR})
    for operation in (each for path in paths.values() for each in path.values()):
        operation["responses"].pop("422", None)
        operation["responses"]["default"] = _response("What went wrong.", _ref("Problem"))
    if secured:
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    if not served:
        return document
    found = _schemas(served, schemas)
    id = schemas["Start"]["properties"]["id"]
    schemas["Start"] = _any_of([_start(each, found, id, len(served) > 1) for each in served])
    needs_body = len(served) > 1 or not served[0].input.takes(None)
    paths["/runs"]["post"]["requestBody"] = _json(_ref("Start")) | {"required": needs_body}
    sent = [_send(name, found[s]) for each in served for name, s in each.messages.items()]
    schemas["Send"] = _any_of(sent)
    schemas["Run"]["properties"]["output"] = _any_of([found[each.output] for each in served])
    replies = _any_of([found[shape] for each in served for shape in each.replies])
    paths["/runs/{id}/call"]["post"]["responses"] |= {
        "200": _response("The reply.", _object({"reply": replies})),
        "202": _response("There is no reply yet.", _object({"key": _TEXT})),
    }
    return document


def _schemas(served: list[Served], components: Schema) -> dict[Shape, Schema]:
    """Each type's schema. Its classes join the components, with a mark if a name is taken."""
    inputs: list[tuple[Shape, JsonSchemaMode, TypeAdapter[Any]]] = []
    for each in served:
        inputs += [(s, "validation", s.adapter) for s in (each.input, *each.messages.values())]
        inputs += [(s, "serialization", s.adapter) for s in (each.output, *each.replies)]
    found, shared = TypeAdapter.json_schemas(
        inputs, ref_template="{model}", schema_generator=_Generator
    )
    classes = shared.get("$defs", {})
    names = {name: f"{name}_" if name in components else name for name in classes}

    def linked(node: Any) -> Any:
        if isinstance(node, list):
            return [linked(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: linked(item) for key, item in node.items()}
        if isinstance(node.get("propertyName"), str):  # a discriminator's mapping has names too
            node.pop("mapping", None)
        return node | _ref(names[node["$ref"]]) if isinstance(node.get("$ref"), str) else node

    components |= {names[name]: linked(schema) for name, schema in classes.items()}
    described = {}
    for (shape, mode), schema in found.items():
        by_name = [{"enum": list(shape.members)}] if shape.members and mode == "validation" else []
        described[shape] = _any_of([*by_name, linked(schema["prefixItems"][0])])
    return described


def _start(served: Served, found: dict[Shape, Schema], id: Schema, several: bool) -> Schema:
    parts = {"machine": {"const": served.name}, "input": found[served.input], "id": id}
    needed = {"machine": several, "input": not served.input.takes(None)}
    return _object({k: v for k, v in parts.items() if needed.get(k)}, parts, title=served.name)


def _send(name: str, message: Schema) -> Schema:
    return _object({"type": {"const": name}, "message": message}, title=name)


def _any_of(schemas: list[Schema]) -> Schema:
    distinct = [each for at, each in enumerate(schemas) if each not in schemas[:at]]
    return {"anyOf": distinct} if len(distinct) > 1 else (*distinct, {"not": {}})[0]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _response(description: str, schema: Schema) -> Schema:
    return {"description": description} | _json(schema)


def _json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}
