"""Rewrites pydantic's JSON schemas into the forms that providers accept. Nothing here does I/O.

A strict form allows every value that the schema allows. It may allow more, because bounds move into
descriptions and replies are validated afterwards. A schema that would lose values has no such form.
"""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uuid")
_UNSUPPORTED_KEYWORDS = {"additionalProperties", "allOf", "not", "patternProperties", "prefixItems"}
_KEPT_KEYWORDS = {"const", "description", "enum", "type"}
_DROPPED_KEYWORDS = {"$defs", "discriminator", "required", "title"}
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_NOT_AT_ROOT = {*_COMBINATORS, "$ref", "const", "enum", "not"}
_SUBSCHEMAS = {*_COMBINATORS, "additionalProperties", "else", "items", "prefixItems", "then"}
_NAMED_SUBSCHEMAS = {"$defs", "definitions", "patternProperties", "properties"}


@dataclass(frozen=True, slots=True)
class StrictRules:
    """A provider's rules for strict schemas. `limits` bounds the counts from `_measure`."""

    all_required: bool
    limits: Mapping[str, int]


OPENAI = StrictRules(all_required=True, limits={"properties": 5000, "depth": 10, "values": 1000})
ANTHROPIC = StrictRules(all_required=False, limits={"optional": 24, "unions": 16, "cycles": 0})


class _Inexpressible(Exception):
    pass


def strict(schema: Json, rules: StrictRules) -> Json | None:
    """Return the schema in a provider's strict form, or None if it has none."""
    definitions = schema.get("$defs", {})
    try:
        result = _strict(schema, rules, definitions)
        if definitions:
            result["$defs"] = {k: _strict(v, rules, definitions) for k, v in definitions.items()}
    except _Inexpressible:
        return None
    size = _measure(result, result.get("$defs", {}), {})
    return result if all(size[name] <= limit for name, limit in rules.limits.items()) else None


def _strict(
    node: Any, rules: StrictRules, definitions: Json, ancestors: tuple[str, ...] = ()
) -> Json:
    if not isinstance(node, dict):
        raise _Inexpressible
    if "$ref" in node:
        name, siblings = _target(node), {k: v for k, v in node.items() if k != "$ref"}
        if name not in definitions:
            raise _Inexpressible
        if not siblings or name in ancestors:
            return {"$ref": node["$ref"]}
        # OpenAI allows nothing beside a reference.
        return _strict(definitions[name] | siblings, rules, definitions, (*ancestors, name))

    result: Json = {}
    rest: Json = {}
    for key, value in node.items():
        if key == "properties":
            result[key] = {k: _strict(v, rules, definitions, ancestors) for k, v in value.items()}
        elif key == "items":
            result[key] = _strict(value, rules, definitions, ancestors)
        elif key in ("anyOf", "oneOf"):
            result["anyOf"] = [_strict(child, rules, definitions, ancestors) for child in value]
        elif key in _KEPT_KEYWORDS or (key == "format" and value in _FORMATS):
            result[key] = value
        elif key in _UNSUPPORTED_KEYWORDS:
            if value is not False:
                raise _Inexpressible
        elif key not in _DROPPED_KEYWORDS:
            rest[key] = value
    values = [*result.get("enum", ()), result.get("const")]
    if not result.keys() & {"type", "anyOf"} or any(isinstance(v, dict | list) for v in values):
        raise _Inexpressible
    if result.get("type") == "object":
        result |= {"required": _required(node, rules), "additionalProperties": False}
    if rest:
        note = json.dumps(rest, ensure_ascii=False)
        result["description"] = f"{result.get('description', '')} {note}".strip()
    return result


def _required(node: Json, rules: StrictRules) -> list[str]:
    if "properties" not in node:
        raise _Inexpressible
    required = list(node.get("required", ()))
    if not rules.all_required:
        return required
    # The model can write out a default that it is shown, or an empty list. It cannot reproduce a
    # default factory, and a null is not the same as an absent field.
    for name, child in node["properties"].items():
        if name not in required and "default" not in child and child.get("type") != "array":
            raise _Inexpressible
    return list(node["properties"])


def _measure(node: Json, definitions: Json, cache: dict[str, Counter[str]]) -> Counter[str]:
    """Count the features of a strict schema that providers limit, with references expanded."""
    if "$ref" in node:
        if (name := _target(node)) not in cache:
            cache[name] = Counter(cycles=1)  # A reference back to this definition finds this.
            cache[name] = _measure(definitions[name], definitions, cache)
        return cache[name]
    properties = node.get("properties", {})
    children = [*properties.values(), *node.get("anyOf", ()), *filter(None, [node.get("items")])]
    sizes = [_measure(child, definitions, cache) for child in children]
    size = sum(sizes, Counter(properties=len(properties), values=len(node.get("enum", ()))))
    size["optional"] += len(properties) - len(node.get("required", ()))
    if "anyOf" in node or isinstance(node.get("type"), list):
        size["unions"] += 1
    size["depth"] = max((child["depth"] for child in sizes), default=0)
    if node.get("type") in ("object", "array"):
        size["depth"] += 1
    return size


def inlined(schema: Json) -> Json:
    """Rewrite the schema without `$ref`, `const` and `oneOf`, for servers that ignore them.

    Only recursive definitions are left as references.
    """
    definitions, recursive = schema.get("$defs", {}), set[str]()

    def inline(node: Any, ancestors: tuple[str, ...]) -> Any:
        if not isinstance(node, dict):
            return node
        if "$ref" in node and (name := _target(node)) in definitions:
            if name in ancestors:
                recursive.add(name)
                return node
            siblings = {key: value for key, value in node.items() if key != "$ref"}
            return inline(definitions[name] | siblings, (*ancestors, name))
        result: Json = {}
        for key, value in node.items():
            if key == "properties":
                result[key] = {k: inline(v, ancestors) for k, v in value.items()}
            elif key in ("items", "additionalProperties", "propertyNames"):
                result[key] = inline(value, ancestors)
            elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
                result["anyOf" if key == "oneOf" else key] = [inline(v, ancestors) for v in value]
            elif key == "const":
                result["enum"] = [value]
            elif key not in ("$defs", "discriminator"):
                result[key] = value
        return result

    result: Json = inline(schema, ())
    return result | {"$defs": definitions} if recursive else result


def _target(reference: Json) -> str:
    return str(reference["$ref"]).removeprefix("#/$defs/")


def for_tool(schema: Json) -> Json:
    """Rewrite a tool's schema so that no provider refuses it. It allows every value that it did.

    OpenAI and Anthropic take only a plain object at the root, and OpenAI wants `items` on every
    array. What the root loses is shown in its description, and the tool's own check enforces it.
    """
    if moved := {key: value for key, value in schema.items() if key in _NOT_AT_ROOT}:
        note = f"The arguments must also fit: {json.dumps(moved, ensure_ascii=False)}"
        properties = _branch_properties(schema, schema, ()) | schema.get("properties", {})
        schema = {key: value for key, value in schema.items() if key not in moved}
        schema.pop("unevaluatedProperties", None)
        description = f"{schema.get('description', '')} {note}".strip()
        schema |= {"properties": properties, "description": description}
    result: Json = _in_current_draft(schema)
    result.pop("$schema", None)  # It may name an older draft, and Gemini has refused it.
    return result


def _branch_properties(node: Any, root: Json, seen: tuple[str, ...]) -> Json:
    """Return the properties of a schema's branches. One that they disagree on becomes a union."""
    if not isinstance(node, dict):
        return {}
    branches = [branch for key in _COMBINATORS for branch in node.get(key, ())]
    if (reference := str(node.get("$ref", ""))) and reference not in seen:
        section, _, name = reference.removeprefix("#/").partition("/")
        branches.append(root.get(section, {}).get(name))
        seen = (*seen, reference)
    forms: dict[str, list[Any]] = {}
    for found in node.get("properties", {}), *(_branch_properties(b, root, seen) for b in branches):
        for name, form in found.items():
            if form not in forms.setdefault(name, []):
                forms[name].append(form)
    return {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}


def _in_current_draft(node: Any) -> Any:
    """Replace the forms of older drafts, which OpenAPI still uses, and give each array `items`."""
    if isinstance(node, list):
        return [*map(_in_current_draft, node)]
    if not isinstance(node, dict):
        return node
    node = dict(node)
    if isinstance(node.get("items"), list):  # Anthropic refuses this older form of a tuple.
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    for flag, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)
    if not isinstance(node.get("required", []), list):
        del node["required"]
    for key in node.keys() & _SUBSCHEMAS:
        node[key] = _in_current_draft(node[key])
    for key in node.keys() & _NAMED_SUBSCHEMAS:
        if isinstance(node[key], dict):
            node[key] = {name: _in_current_draft(child) for name, child in node[key].items()}
    kind = node.get("type")
    is_array = kind == "array" or (isinstance(kind, list) and "array" in kind)
    if is_array and not isinstance(node.get("items"), dict):
        prefix = node.get("prefixItems", [])
        if node.get("items") is False:
            node["maxItems"] = len(prefix)
        node["items"] = {}
        # Some servers read only `items`, so it repeats the types of a tuple that has no others.
        if prefix and node.get("maxItems") == len(prefix):
            forms = [form for index, form in enumerate(prefix) if form not in prefix[:index]]
            node["items"] = forms[0] if len(forms) == 1 else {"anyOf": forms}
    return node
