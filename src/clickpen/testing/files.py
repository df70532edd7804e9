"""Reads and writes recordings and saved runs. Users edit and merge them, so reads validate."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, TypeVar

from clickpen.llm.text import escape_controls

T = TypeVar("T")

MAX_FILE_BYTES = 1_000_000_000


def read(path: Path, kind: str, shape: type[T]) -> T:
    """Return the contents. Raise `ValueError` unless it is a format 1 file of this kind."""
    from pydantic import TypeAdapter, ValidationError

    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    try:
        data: Any = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(data, dict) or data.pop("clickpen", None) != kind:
        raise ValueError(f'{path} is no {kind}: it lacks "clickpen": "{kind}"')
    if (format := data.pop("format", None)) != 1:
        raise ValueError(f"{path} has format {format!r:.20}, and this clickpen reads format 1")
    try:
        return TypeAdapter(shape).validate_python(data, strict=True, extra="forbid")
    except ValidationError as error:
        deepest = max(error.errors(), key=lambda item: len(item["loc"]))
        where = "".join(f"[{part!r}]" for part in deepest["loc"])
        raise ValueError(
            escape_controls(f"{path} is damaged at {where}: {deepest['msg']}")
        ) from None


def write(path: Path, text: str) -> None:
    """Write atomically. A lone surrogate becomes its escape, which means the same in JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        temporary.write_bytes(text.encode(errors="backslashreplace"))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
