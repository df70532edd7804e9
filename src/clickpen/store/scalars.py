"""The standard types that JSON lacks and that hold no other value: each to JSON and back."""

import base64
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo


def _write_clock(value: datetime | time) -> list[Any]:
    """The reading and its fold, and the zone's name, which keeps arithmetic right across DST."""
    if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
        return [value.replace(tzinfo=None).isoformat(), value.fold, value.tzinfo.key]
    return [value.isoformat(), value.fold]


def _read_clock(cls: type[datetime | time], parts: list[Any]) -> datetime | time:
    value = cls.fromisoformat(parts[0]).replace(fold=parts[1])
    return value.replace(tzinfo=ZoneInfo(parts[2])) if parts[2:] else value


SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: (repr, float),  # only nan and the infinities come here
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    date: (date.isoformat, date.fromisoformat),
    time: (_write_clock, partial(_read_clock, time)),
    datetime: (_write_clock, partial(_read_clock, datetime)),
    timedelta: (lambda v: [v.days, v.seconds, v.microseconds], lambda parts: timedelta(*parts)),
}
