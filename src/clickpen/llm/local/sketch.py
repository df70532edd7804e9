"""A JSON schema as a small model can read it: the shape of a reply, then what its fields mean."""

import json
from typing import Any

from clickpen.llm.providers.schemas import inlined

_BOUNDS = {
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "over {}",
    "exclusiveMaximum": "under {}",
    "maxLength": "at most {} characters",
    "format": "as {}",
    "pattern": "matching {}",
}


def sketch(schema: dict[str, Any]) -> str:
    """Such as `{"title": string, "tags": [string, ...]}`, and a line for each description."""
    notes: list[str] = []
    return "\n".join([_shape(inlined(schema), "", notes), *dict.fromkeys(notes)])


def _shape(node: Any, name: str, notes: list[str]) -> str:
    if not isinstance(node, dict):
        return "any"
    bounds = [words.format(node[key]) for key, words in _BOUNDS.items() if key in node]
    limits = [f"({', '.join(bounds)})"] if bounds and "prefixItems" not in node else []
    if about := " ".join([*node.get("description", "").split(), *limits]):
        notes.append(f"{name}: {about}" if name else about)
    match node:
        case {"$ref": str(target)}:  # only a recursive one is left
            return f"another {target.rpartition('/')[2]}"
        case {"enum": list(values)}:
            return " | ".join(json.dumps(value, ensure_ascii=False) for value in values)
        case {"anyOf": list(choices)}:
            return " | ".join(_shape(choice, name, notes) for choice in choices)
        case {"properties": dict(fields)}:
            pairs = (f'"{key}": {_shape(field, key, notes)}' for key, field in fields.items())
            return f"{{{', '.join(pairs)}}}"
        case {"type": "object"}:
            return f"{{string: {_shape(node.get('additionalProperties'), name, notes)}, ...}}"
        case {"prefixItems": list(items)}:
            return f"[{', '.join(_shape(item, name, notes) for item in items)}]"
        case {"type": "array"}:
            return f"[{_shape(node.get('items'), name, notes)}, ...]"
    return str(node.get("type", "any"))
