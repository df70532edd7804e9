"""The JSON schema of a type as a model sees it, and the slips that such a schema explains."""

import json
import math
import operator
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, is_typeddict

import typing_extensions

from clickpen.docstrings import attribute_docstrings


def json_schema(adapter: Any) -> dict[str, Any]:
    """Return a pydantic TypeAdapter's JSON schema, without titles, for a model to read."""
    from pydantic.json_schema import GenerateJsonSchema

    class ForModels(GenerateJsonSchema):
        # A default may be a sentinel, which the model need not see.
        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

        def encode_default(self, dft: Any) -> Any:
            if isinstance(dft, float) and not math.isfinite(dft):  # JSON has no such number.
                return json.dumps(dft)
            return super().encode_default(dft)

        def generate_inner(self, schema: Any) -> Any:
            found = super().generate_inner(schema)
            if legend := _legend(schema):
                target = self.resolve_ref_schema(found)
                if legend not in (old := target.get("description", "")):
                    target["description"] = f"{old}\n{legend}".strip()
            return found

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False  # A title repeats the name, and costs tokens on each call.

        def model_schema(self, schema: Any) -> Any:
            return _with_notes(super().model_schema(schema), schema["cls"])

        def dataclass_schema(self, schema: Any) -> Any:
            return _with_notes(super().dataclass_schema(schema), schema["cls"])

        def typed_dict_schema(self, schema: Any) -> Any:
            return _with_notes(super().typed_dict_schema(schema), schema.get("cls"))

    schema: dict[str, Any] = adapter.json_schema(schema_generator=ForModels)
    schema.pop("title", None)
    return schema


def describe(schema: dict[str, Any], name: str, text: str) -> None:
    """Add text to the description of an object's property, if the object has that property."""
    properties = schema.get("properties", {})
    if text and name in properties and text not in (old := properties[name].get("description", "")):
        described = properties[name] | {"description": f"{old}\n{text}".strip()}
        properties[name] = dict(sorted(described.items()))


def _with_notes(schema: dict[str, Any], cls: Any) -> dict[str, Any]:
    """Describe each field by what pydantic ignores: `Annotated[int, "text"]`, and its docstring."""
    hints, aliases = {}, {}
    if hasattr(cls, "model_fields"):
        aliases = {name: field.alias for name, field in cls.model_fields.items()}
        hints = {f.alias or name: f.rebuild_annotation() for name, f in cls.model_fields.items()}
    elif cls:
        with suppress(NameError):  # pydantic can also see the names in a function's scope.
            hints = typing_extensions.get_type_hints(cls, include_extras=True)
    for name, hint in hints.items():
        for note in _notes(hint):
            describe(schema, name, note)
    for name, text in attribute_docstrings(cls).items() if cls else ():
        describe(schema, aliases.get(name) or name, text)
    return schema


def _legend(core_schema: Any) -> str:
    """Return the names of a named tuple's items or of an enum's numbers, which JSON leaves out."""
    match core_schema:
        case {"type": "enum", "members": members} if all(type(m.value) is int for m in members):
            return ", ".join(f"{member.value}: {member.name}" for member in members)
        case {"type": "named-tuple", "cls": cls} | {"type": "call", "function": cls}:
            return f"[{', '.join(cls._fields)}]" if hasattr(cls, "_fields") else ""
    return ""


def _notes(hint: Any) -> Iterator[str]:
    if get_origin(hint) is Annotated:
        for item in hint.__metadata__:
            if isinstance(text := getattr(item, "documentation", item), str):  # `Doc("text")`
                yield text
        yield from _notes(hint.__origin__)
    else:
        for argument in get_args(hint):
            yield from _notes(argument)


def for_pydantic(hint: Any, copies: dict[Any, Any] | None = None) -> Any:
    """Replace each `typing.TypedDict` in a hint, since pydantic refuses those on Python 3.11."""
    if sys.version_info >= (3, 12):
        return hint
    copies = {} if copies is None else copies
    if is_typeddict(hint):
        if hint not in copies:
            make: Any = typing_extensions.TypedDict
            copy = copies[hint] = make(hint.__name__, {}, total=hint.__total__)
            for name in ("__doc__", "__module__", "__required_keys__", "__optional_keys__"):
                setattr(copy, name, getattr(hint, name))
            fields = typing_extensions.get_type_hints(hint, None, {hint.__name__: hint}, True)
            copy.__annotations__ = {name: for_pydantic(f, copies) for name, f in fields.items()}
        return copies[hint]
    origin, old = get_origin(hint), get_args(hint)
    new = tuple(for_pydantic(argument, copies) for argument in old)
    if all(map(operator.is_, old, new)):
        return hint
    if origin in (Union, UnionType):
        return reduce(operator.or_, new)
    return origin[new if len(new) > 1 else new[0]]


def without_default_nulls(
    value: Any, schema: Any, root: Any = None, *, factories: bool = False
) -> Any:
    """Leave out each null whose property cannot be null and has a default, at any depth.

    With `factories`, an optional list has a default too: pydantic shows none for a factory.
    """
    if not isinstance(value, dict | list):
        return value
    root = root or schema
    kind = "object" if isinstance(value, dict) else "array"
    options = [option for option in _options(schema, root) if _allows(option, kind)]
    if len(options) != 1:  # In a union of objects, the null may be what tells them apart.
        return value
    if isinstance(value, list):
        items = None if "prefixItems" in options[0] else options[0].get("items")
        return [without_default_nulls(item, items, root, factories=factories) for item in value]
    properties, kept = options[0].get("properties", {}), {}
    for name, item in value.items():
        child = properties.get(name)
        may_be_default = False
        if item is None and isinstance(child, dict):
            is_optional = factories and name not in options[0].get("required", ())
            may_be_default = "default" in child or (is_optional and child.get("type") == "array")
        if not may_be_default or any(_allows(option, "null") for option in _options(child, root)):
            kept[name] = without_default_nulls(item, child, root, factories=factories)
    return kept


def unquoted(value: Any, schema: Any, root: Any = None) -> Any:
    """Parse each string that holds JSON, wherever the schema allows no string, at any depth."""
    root = root or schema
    options = _options(schema, root)
    if isinstance(value, str) and not any(_allows(option, "string") for option in options):
        with suppress(ValueError):
            value = json.loads(value, strict=False)
    if not isinstance(value, dict | list):
        return value
    kind = "object" if isinstance(value, dict) else "array"
    if len(options := [option for option in options if _allows(option, kind)]) != 1:
        return value
    if isinstance(value, list):
        items = None if "prefixItems" in options[0] else options[0].get("items")
        return [unquoted(item, items, root) for item in value]
    properties, rest = options[0].get("properties", {}), options[0].get("additionalProperties")
    return {name: unquoted(item, properties.get(name, rest), root) for name, item in value.items()}


def takes_any_key(schema: Any, root: Any) -> bool:
    """Return True if the schema allows an object whose keys it does not name."""
    objects = (option for option in _options(schema, root) if _allows(option, "object"))
    return any("properties" not in each or each.get("additionalProperties") for each in objects)


def _options(schema: Any, root: Any, seen: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    """Return the members of a union, with references followed. What is unknown allows anything."""
    if not isinstance(schema, dict):
        return [{}]
    if isinstance(reference := schema.get("$ref"), str):
        target = root.get("$defs", {}).get(reference.removeprefix("#/$defs/"))
        target = target or root.get("definitions", {}).get(reference.removeprefix("#/definitions/"))
        return [] if reference in seen else _options(target, root, (*seen, reference))
    members = schema.get("anyOf") or schema.get("oneOf")
    if "type" in schema or not isinstance(members, list):
        return [schema]
    return [option for member in members for option in _options(member, root, seen)]


def _allows(schema: dict[str, Any], kind: str) -> bool:
    types = schema.get("type", kind)
    return kind in types if isinstance(types, list) else bool(kind == types)
