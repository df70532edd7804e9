import asyncio
import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime, timedelta
from enum import Enum, Flag
from fractions import Fraction
from functools import cached_property
from ipaddress import ip_address, ip_network
from pathlib import PurePosixPath
from typing import Any, Generic, Literal, NamedTuple, TypedDict, TypeVar
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, PrivateAttr, SecretStr, field_validator

from clickpen import Crashed, Raised, emit, fail, internal, keep, task
from clickpen.core import Unstorable
from clickpen.store import Codec, Unreadable
from tests.driver import Driver
from tests.machines import OutOfStock, Probe


def holding(*types):
    return type("Holder", (Probe,), {"events": types})()


def round_trip(value, *types):
    """Write the value with one codec and read it with another, as a restart does."""
    return Codec(holding(*types)).loads(Codec(holding(*types)).dumps(value))


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(st.characters()),
    st.sampled_from(["tuple", "dict", "@Done", "\0", "\ud800"]),
    st.binary(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.datetimes(timezones=st.sampled_from([None, UTC])),
    st.timedeltas(),
)
values = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner), st.lists(inner).map(tuple), st.dictionaries(scalars, inner, max_size=2)
    ),
    max_leaves=8,
)
CODEC = Codec(Probe())


@given(values)
def test_plain_values_come_back_exactly(value):
    text = CODEC.dumps(value)
    json.loads(text, parse_constant=pytest.fail)
    assert repr(CODEC.loads(text)) == repr(value)


def test_dict_shaped_like_a_tag_stays_a_dict():
    for value in ({"tuple": [1]}, {"@Done": {"value": 1, "key": ""}}, {"dict": {"a": 1}}):
        assert round_trip(value) == value


def test_nan_sets_and_zones_come_back():
    assert math.isnan(round_trip(math.nan))
    assert round_trip([{1, "a"}, frozenset({(1, 2)})]) == [{1, "a"}, frozenset({(1, 2)})]
    at = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    for each in (at, at.timetz(), at.replace(month=3, day=29)):  # the last is in the spring gap
        assert repr(round_trip(each)) == repr(each)
    assert round_trip(at) + timedelta(days=200) == at + timedelta(days=200)


def test_the_standard_librarys_values_come_back_and_run_in_memory():
    reordered = OrderedDict(a=1, b=2)
    reordered.move_to_end("a")
    value = [Counter("aab"), Counter([(1, 2)]), reordered, deque([(1,)], maxlen=2)]
    value += [defaultdict(list, {1: [2]}), defaultdict(None), defaultdict(Counter, a=Counter("x"))]
    value += [1j, Fraction(1, 3), ZoneInfo("Europe/Paris"), ip_address("::1"), ip_network("::/64")]
    assert repr(round_trip(value, Counter[str], deque[int], Fraction)) == repr(value)
    run = Driver(Probe(lambda *_: keep(emit(value))))
    run.cast("go")
    assert run.snapshot.outcome is None


def test_a_defaultdict_with_a_function_is_refused_in_memory_and_in_a_store():
    value = defaultdict(lambda: 1)
    with pytest.raises(Unstorable, match="factory is <lambda>"):
        CODEC.dumps(value)
    run = Driver(Probe(lambda *_: keep(emit(value))))
    run.cast("go")
    assert "factory is <lambda>" in str(run.error)


def test_a_users_class_called_counter_keeps_its_tag():
    own = made("Counter", ("n", int))
    assert Codec(holding(own)).dumps(own(1)) == '{"Counter":{"n":1}}'
    assert round_trip([own(1), Counter("n")], own) == [own(1), Counter("n")]
    with pytest.raises(Unreadable, match="no such class"):
        CODEC.loads('{"Counter":{"n":1}}')


class Size(Enum):
    SMALL = (1, 1)


class Can(Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int


class Row(TypedDict):
    at: Point


class Command:
    pass


@dataclass(frozen=True, slots=True)
class Click(Command):
    times: int


@dataclass(frozen=True, slots=True)
class Refill(Command):
    times: int
    at: Point | None = None


T = TypeVar("T")


@dataclass
class Box(Generic[T]):
    item: T
    next: "Box[T] | None" = None
    doubled: int = field(init=False, default=1)

    def __post_init__(self):
        self.doubled *= 2

    @cached_property
    def size(self):
        return 1


class Order(BaseModel):
    model_config = ConfigDict(extra="allow")
    code: str = Field(alias="Code")
    link: HttpUrl | None = None
    what: Click | Refill | Literal[Size.SMALL] | None = None
    _seen: int = PrivateAttr(0)

    @field_validator("code")
    @classmethod
    def prefix(cls, code):
        return f"#{code}"


def test_declared_classes_come_back_as_themselves():
    box = Box(Size.SMALL, Box(Size.SMALL))
    assert box.size == 1
    value = [box, Can.READ | Can.WRITE, {"at": Point(1)}, PurePosixPath("a/b")]
    assert repr(round_trip(value, Box[Size], Can, Row, PurePosixPath)) == repr(value)


def test_union_members_and_subclasses_of_one_shape_are_told_apart():
    value = [Click(1), Refill(1, Point(2))]
    assert round_trip(value, Click | Refill) == value
    assert round_trip(value, Command) == value


def test_pydantic_model_is_restored_and_not_validated_twice():
    order = Order(Code="1", what=Refill(1), link="https://example.com/a", note="extra")
    order._seen = 3
    for each in (order, Order(Code="2")):
        loaded = round_trip(each, Order)
        assert loaded == each
        assert loaded.model_dump(exclude_unset=True) == each.model_dump(exclude_unset=True)


def test_errors_are_the_same_after_a_restart():
    crash = Crashed("M", "s", "e", Raised("X", "why", ("Exception",)), "", ("one",))
    for error in (crash, OutOfStock("tea", 2), FileNotFoundError(2, "gone", "a"), KeyError("k")):
        loaded = round_trip(error)
        assert (type(loaded), str(loaded)) == (type(error), str(error))
    assert round_trip(OutOfStock("tea", 2)).left == 2


def made(name, *fields, module="app"):
    cls = make_dataclass(name, fields, frozen=True)
    cls.__module__ = module
    return cls


def test_class_may_move_or_gain_a_field_with_a_default():
    old, new = made("Cart", ("n", int)), made("Cart", ("n", int), ("m", int, 7), module="moved")
    assert Codec(holding(new)).loads(Codec(holding(old)).dumps(old(1))) == new(1, 7)


@pytest.mark.parametrize(
    ("now", "message"),
    [
        (made("Basket", ("n", int)), "a Cart is stored, but the machine declares no such class"),
        (made("Cart"), "Cart.n is stored, but is no longer a field"),
        (made("Cart", ("n", int), ("m", int)), "Cart.m is not stored, and has no default"),
    ],
)
def test_value_that_no_longer_fits_is_refused_by_name(now, message):
    old = made("Cart", ("n", int))
    with pytest.raises(Unreadable, match=message):
        Codec(holding(now)).loads(Codec(holding(old)).dumps(old(1)))


def test_classes_of_one_name_do_not_mix():
    types = [made("Done", ("n", int), module=m) for m in ("one", "two")] + [made("date")]
    value = [types[0](1), types[1](1), types[2](), datetime(2026, 1, 1).date()]
    assert round_trip(value, *types) == value


@pytest.mark.parametrize(
    "text", ['{"subprocess:Popen":{}}', '{"SystemExit":{"$args":[]}}', '{"a":1,"b":2}', "[1,"]
)
def test_stored_text_cannot_choose_what_is_built(text):
    with pytest.raises(Unreadable):
        CODEC.loads(text)


@pytest.mark.parametrize("hint", [asyncio.Lock, Callable[[], int], list[type[int]], SecretStr])
def test_machine_that_could_not_be_stored_does_not_start(hint):
    with pytest.raises(Unstorable, match=r"Cart\.live (has the type|is a secret)"):
        Driver(holding(made("Cart", ("live", hint))))


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (lambda self: keep(internal(Click(1))), "add Click to the machine's `events`"),
        (lambda self: keep(emit([Click(1)])), "add Click to the machine's `events`"),
        (lambda self: keep(data=Click(1)), "add Click to the machine's `Machine[Input, Data"),
        (lambda self: keep(task(self.work, object())), "object, which cannot be stored"),
        (lambda self: fail(json.JSONDecodeError("", "", 0)), "JSONDecodeError to the machine's `r"),
    ],
)
def test_undeclared_value_is_refused_when_it_appears(move, message):
    run = Driver(Probe(lambda self, *_: move(self)))
    run.cast("go")
    assert message in str(run.error)


def test_nothing_is_lost_in_silence():
    codec, box, loop = Codec(holding(Box[Any])), Box(1), []
    with pytest.raises(Unstorable, match=r"Box\.item has the type object"):
        codec.dumps(Box(object()))
    box.extra = 1
    with pytest.raises(Unstorable, match=r"Box\.extra is not a field"):
        codec.dumps(box)
    loop.append(loop)
    with pytest.raises(Unstorable, match="contains itself"):
        codec.dumps(loop)


def test_what_is_storable_does_not_depend_on_what_was_seen_before():
    run = Driver(type("Holder", (Probe,), {"events": Command})(lambda *_: keep(data=Point(1))))
    run.cast("go")  # Point is a field of a subclass that this machine has never met
    assert round_trip(run.data, Command) == Point(1)


@dataclass(slots=True)
class Slotted(Exception):
    code: int


def test_error_keeps_its_slots_and_a_stand_in_its_built_in_base():
    assert round_trip(Slotted(code=7), Slotted).code == 7
    run = Driver(Probe(lambda s, _, event, d: keep(data=event.error), lambda s: [task(s.work)]))
    run.finish("work", json.JSONDecodeError("bad", "", 0))
    loaded = round_trip(run.data)
    assert isinstance(loaded, ValueError) and isinstance(loaded, Raised)
    assert str(loaded) == str(run.data) and loaded.type == "JSONDecodeError"
