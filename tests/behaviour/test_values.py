"""A run holds the same values in memory as in any store."""

import math
import re
from collections import Counter, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from ipaddress import ip_interface
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy
import pytest
from numpy.typing import NDArray

from clickpen import Call, Done, Machine, goto, internal, keep, postpone, reply, run, state, task
from clickpen.cli import output
from clickpen.core import Unstorable
from clickpen.core.storable import SAMPLE_SIZE
from clickpen.serve import schemas
from clickpen.store import Codec
from clickpen.testing.explorer.fingerprint import Hasher

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]


class Sku(str):
    def __new__(cls, text):
        return super().__new__(cls, f"#{text}")

    def __repr__(self):
        return f"Sku({self[1:]!r})"


class Score(float):
    pass


def ordinary():
    values = [
        Counter("aab"),
        deque([1], 2),
        Decimal("1.10"),
        Fraction(1, 3),
        Path("a"),
        UUID(int=1),
    ]
    values += [
        datetime(2026, 3, 29, tzinfo=ZoneInfo("Europe/Paris")),
        {(1, 2): math.nan, None: {1}},
    ]
    values += [UTC, timezone(timedelta(hours=1), "CET"), ip_interface("10.0.0.1/8"), range(1, 9, 2)]
    values += [
        re.compile("a+", re.I),
        re.compile(b"\xff"),
        bytearray(b"\0"),
        Sku("a"),
        Score("inf"),
    ]
    values += [SimpleNamespace(a=(1,)), MappingProxyType({1: "a"})]
    values += [numpy.bool_(False), numpy.uint64(2**64 - 1), numpy.float32(0.1), numpy.float64(-0.0)]
    values += [numpy.float16("nan"), numpy.complex64(1j), numpy.str_("é"), numpy.bytes_(b"\xff")]
    values += [numpy.datetime64("2026-01-02", "ns"), numpy.timedelta64("NaT", "D")]
    values += [numpy.arange(60.0).reshape(3, 20).T[::2], numpy.array(1, ">i2"), numpy.zeros((0, 3))]
    values += [numpy.array(["a", "bc"]), numpy.array([[1], "a"], object), {numpy.int8(1): 1}]
    return [*values, numpy.array(["2026-01-02"], "datetime64[D]")]


@dataclass(frozen=True)
class Held:
    value: Any = None
    sums: NDArray[numpy.floating] = field(default_factory=lambda: numpy.zeros(2))


class Holder(Machine[None, Held, Held]):
    """Keeps what its task returns. A call of "add" changes an array in place."""

    accepts = str
    events = Sku | Score
    make: Any = ordinary

    def init(self, input):
        return goto(self.making, task(self.work), data=Held())

    async def work(self):
        return self.make()

    @state(to=["holding"])
    def making(self, event, data):
        if isinstance(event, Call):
            return keep(postpone())
        return goto(self.holding, data=Held(event.value if type(event) is Done else event.error))

    @state
    def holding(self, event, data):
        if event.message == "end":
            return self.stop(data, reply(event.caller, None))
        data.sums[0] += 1
        return keep(reply(event.caller, data))


def described(values):
    return [(type(value), repr(value)) for value in values]


async def test_ordinary_values_come_back_exactly(opened, caplog):
    async with opened(holder := Holder()) as runtime:
        ref = await runtime.spawn(holder)
        assert described((await ref.call("add")).value) == described(ordinary())
        await ref.call("add")
        await ref.call("end")
        held = await ref.result()
    assert described(held.value) == described(ordinary())
    assert held.sums.tolist() == [2, 0]
    assert "would fail" not in caplog.text


class Stamp(datetime):
    pass


class Frame:
    shape = to_dict = None


def noted():
    sku = Sku("a")
    sku.note = 1
    return sku


REFUSED = [
    (Frame, "type Frame, which cannot be stored. Use its data"),
    (lambda: Stamp(2026, 1, 1), "Use a plain datetime"),
    (lambda: SimpleNamespace(names={}.keys()), "Use a list of its items"),
    (lambda: numpy.array([object()]), "type object, which cannot be stored"),
    (lambda: numpy.zeros(1, "i4,i4"), r"use its tolist\(\)"),
]


async def test_a_task_whose_result_cannot_be_stored_fails(opened):
    makers = iter(REFUSED)
    async with opened(holder := Holder(lambda: next(makers)[0]())) as runtime:
        for _, message in REFUSED:
            error = (await (await runtime.spawn(holder)).call("add")).value
            assert isinstance(error, Unstorable) and re.search(message, str(error))


class Filler(Machine[None, Held, None]):
    """Puts a value in a field, after some steps that are sound."""

    events = Sku | int
    make: Any
    steps: int = 3

    def init(self, input):
        return goto(self.filling, internal(0), data=Held())

    @state
    def filling(self, event, data):
        value = self.make() if event.content == self.steps else event.content
        if event.content > self.steps:
            return self.stop(None)
        return keep(internal(event.content + 1), data=Held([value]))


@pytest.mark.parametrize(("make", "message"), [*REFUSED, (noted, r"Sku\.note is not a field")])
async def test_memory_warns_once_of_a_field_that_a_store_refuses(make, message, caplog):
    filler = Filler(make)
    with pytest.raises(Unstorable, match=message):
        Codec(filler).dumps(Held([make()]))
    assert [await run(filler), await run(filler)] == [None, None]
    (warning,) = caplog.messages
    assert warning.startswith("the data of Filler would fail with a store")
    assert re.search(message, warning)


async def test_a_machines_later_values_are_not_walked(caplog):
    await run(Filler(object, steps=SAMPLE_SIZE))
    assert not caplog.messages


def test_a_client_and_the_command_get_an_arrays_data():
    held = Held([numpy.int64(3), SimpleNamespace(a=1), range(2)], numpy.arange(1200))
    data = {"value": [3, {"a": 1}, [0, 1]], "sums": list(range(1200))}
    assert schemas.jsonable(held) == output.jsonable(held) == data


def test_the_explorer_tells_apart_arrays_that_print_alike():
    one, other = numpy.zeros(2000), numpy.zeros(2000)
    other[1000] = 1
    assert Hasher().shape(one) == Hasher().shape(one.copy()) != Hasher().shape(other)
