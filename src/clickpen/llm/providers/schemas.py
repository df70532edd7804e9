"""Pydantic's JSON schemas in the forms that providers take. Nothing here does I/O.

A strict form allows every value that the schema does. It may allow more, since bounds move into
descriptions and replies are validated afterwards. A schema that would lose values has none.
"""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uuid")
_BEYOND = {"additionalProperties", "allOf", "not", "patternProperties", "prefixItems"}
_DROPPED = {"$defs", "discriminator", "required", "title"}


@dataclass(frozen=True, slots=True)
class Rules:
    """A provider's strict form. `limits` bound what `_measure` counts."""

    all_required: bool
    limits: Mapping[str, int]


OPENAI = Rules(all_required=True, limits={"properties": 5000, "depth": 10, "values": 1000})
ANTHROPIC = Rules(all_required=False, limits={"optional": 24, "unions": 16, "cycles": 0})


class _Inexpressible(Exception):
    pass


def strict(schema: Json, rules: Rules) -> Json | None:
    """The schema in a provider's strict form, if it has one."""
    definitions = schema.get("$defs", {})
    try:
        form = _strict(schema, rules, definitions)
        if definitions:
            form["$defs"] = {k: _strict(v, rules, definitions) for k, v in definitions.items()}
    except _Inexpressible:
        return None
    size = _measure(form, form.get("$defs", {}), {})
    return form if all(size[name] <= most for name, most in rules.limits.items()) else None


def _strict(node: Any, rules: Rules, definitions: Json, within: tuple[str, ...] = ()) -> Json:
    if not isinstance(node, dict):
        raise _Inexpressible
    if "$ref" in node:
        name, notes = _target(node), {k: v for k, v in node.items() if k != "$ref"}
        if name not in definitions:
            raise _Inexpressible
        if not notes or name in within:
            return {"$ref": node["$ref"]}
        # OpenAI allows nothing beside a reference.
        return _strict(definitions[name] | notes, rules, definitions, (*within, name))

    form: Json = {}
    rest: Json = {}
    for key, value in node.items():
        if key == "properties":
            form[key] = {k: _strict(v, rules, definitions, within) for k, v in value.items()}
        elif key == "items":
            form[key] = _strict(value, rules, definitions, within)
        elif key in ("anyOf", "oneOf"):
            form["anyOf"] = [_strict(each, rules, definitions, within) for each in value]
        elif key in ("type", "enum", "const", "description") or (
            key == "format" and value in _FORMATS
        ):
            form[key] = value
        elif key in _BEYOND:
            if value is not False:
                raise _Inexpressible
        elif key not in _DROPPED:
            rest[key] = value
    if not form.keys() & {"type", "anyOf"} or any(
        isinstance(value, dict | list) for value in [*form.get("enum", ()), form.get("const")]
    ):
        raise _Inexpressible
    if form.get("type") == "object":
        form |= {"required": _required(node, rules), "additionalProperties": False}
    if rest:
        note = json.dumps(rest, ensure_ascii=False)
        form["description"] = f"{form.get('description', '')} {note}".strip()
    return form


def _required(node: Json, rules: Rules) -> list[str]:
    if "properties" not in node:
        raise _Inexpressible
    required = list(node.get("required", ()))
    if not rules.all_required:
        return required
    # The model can write out a default that it is shown, or an empty list. It cannot stand in for
    # a factory, and a null would not be the same as leaving the field out.
    for name, each in node["properties"].items():
        if name not in required and "default" not in each and each.get("type") != "array":
            raise _Inexpressible
    return list(node["properties"])


def _measure(node: Json, definitions: Json, known: dict[str, Counter[str]]) -> Counter[str]:
    """The size of a strict form, with its references written out."""
    if "$ref" in node:
        if (name := _target(node)) not in known:
            known[name] = Counter(cycles=1)  # what a reference back to it will find
            known[name] = _measure(definitions[name], definitions, known)
        return known[name]
    properties = node.get("properties", {})
    inner = [*properties.values(), *node.get("anyOf", ()), *filter(None, [node.get("items")])]
    sizes = [_measure(each, definitions, known) for each in inner]
    size = sum(sizes, Counter(properties=len(properties), values=len(node.get("enum", ()))))
    size["optional"] += len(properties) - len(node.get("required", ()))
    size["unions"] += "anyOf" in node or isinstance(node.get("type"), list)
    nests = node.get("type") in ("object", "array")
    size["depth"] = nests + max((each["depth"] for each in sizes), default=0)
    return size


def inlined(schema: Json) -> Json:
    """The schema in plainer words, for servers that skip `$ref`, `const` and `oneOf`.

    Only recursive definitions are left as references.
    """
    definitions, recursive = schema.get("$defs", {}), set[str]()

    def plain(node: Any, within: tuple[str, ...]) -> Any:
        if not isinstance(node, dict):
            return node
        if "$ref" in node and (name := _target(node)) in definitions:
            if name in within:
                recursive.add(name)
                return node
            notes = {key: value for key, value in node.items() if key != "$ref"}
            return plain(definitions[name] | notes, (*within, name))
        form: Json = {}
        for key, value in node.items():
            if key == "properties":
                form[key] = {k: plain(v, within) for k, v in value.items()}
            elif key in ("items", "additionalProperties", "propertyNames"):
                form[key] = plain(value, within)
            elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
                form["anyOf" if key == "oneOf" else key] = [plain(v, within) for v in value]
            elif key == "const":
                form["enum"] = [value]
            elif key not in ("$defs", "discriminator"):
                form[key] = value
        return form

    form: Json = plain(schema, ())
    return form | {"$defs": definitions} if recursive else form


def _target(reference: Json) -> str:
    return str(reference["$ref"]).removeprefix("#/$defs/")
