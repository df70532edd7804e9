"""The standard types that JSON lacks and that hold no other value: each to JSON and back."""

import base64
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo


def _write_datetime(value: datetime) -> list[str]:
    # The offset fixes the instant; the zone's name keeps arithmetic right across a DST change.
    zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    return [value.isoformat(), zone] if zone else [value.isoformat()]


def _read_datetime(parts: list[str]) -> datetime:
    value = datetime.fromisoformat(parts[0])
    return value.astimezone(ZoneInfo(parts[1])) if parts[1:] else value


SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: (repr, float),  # only nan and the infinities come here
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    datetime: (_write_datetime, _read_datetime),
    timedelta: (lambda v: [v.days, v.seconds, v.microseconds], lambda parts: timedelta(*parts)),
}
