"""The kit's files, which users commit, merge and edit: JSON that is checked as it is read."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, TypeVar

from clickpen.llm.text import escape_controls

T = TypeVar("T")

MAX_FILE = 1_000_000_000  # bytes


def read(path: Path, kind: str, shape: type[T]) -> T:
    """The contents, if this is a file of that kind and of format 1. Else a `ValueError`."""
    from pydantic import TypeAdapter, ValidationError

    if (size := path.stat().st_size) > MAX_FILE:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {MAX_FILE:,}")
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
        first = max(error.errors(), key=lambda each: len(each["loc"]))
        where = "".join(f"[{part!r}]" for part in first["loc"])
        raise ValueError(escape_controls(f"{path} is damaged at {where}: {first['msg']}")) from None


def write(path: Path, text: str) -> None:
    """All or nothing. A lone surrogate becomes its escape, which is the same in JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(text.encode(errors="backslashreplace"))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
