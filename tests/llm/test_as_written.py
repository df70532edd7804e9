"""Tools as people write them, and replies as models write them."""

import json
import math
import sqlite3
from collections import deque
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, NotRequired, TypedDict

import attrs
import numpy
import pytest
from pydantic import BaseModel, Field
from typing_extensions import Doc

from clickpen import Chain, ReAct, run
from clickpen.functions import InvalidArguments, to_text
from clickpen.injection import Hook
from clickpen.llm import Assistant, Document, Reply, Tool, User
from clickpen.llm.output import parser_for
from clickpen.llm.providers.encoding import MediaSupport, normalize
from clickpen.testing import ScriptedModel, calls

if TYPE_CHECKING:
    from decimal import Decimal

ARGS = "Args:\n    town: Where.\n    days (int): How\n        long."
OTHERS = "Note:\n    Europe only.\n\nReturns:\n    town: Its name.\n\nExamples:\n    >>> f('Oslo')"
NUMPY = "Parameters\n----------\ntown : str\n    Where.\n\nOther Parameters\n-----\ndays\n    How\n    long."  # noqa: E501
SPHINX = ":param town: Where.\n:type town: str\n:param int days: How\n    long."


def documented(text):
    def forecast(town: str, days: int = 1): ...

    forecast.__doc__ = text
    return Tool(forecast)


@pytest.mark.parametrize(
    ("text", "description"),
    [
        (f"Rain.\n{ARGS}", "Rain."),
        (f"\n{ARGS}", ""),
        ("Rain.\n\n" + ARGS.replace("Args:", "Args:\n"), "Rain."),
        ("Rain.\n\n" + ARGS.replace("    days", "\nKeyword Args:\n    days"), "Rain."),
        (f"Rain.\n\n{ARGS}\n\n{OTHERS}", f"Rain.\n\n{OTHERS}"),
        (f"Rain.\n\n{NUMPY}\n\nNotes\n-----\nSlow.", "Rain.\n\nNotes\n-----\nSlow."),
        (f"Rain.\n\n{SPHINX}\n:returns: Inches.", "Rain.\n\n:returns: Inches."),
    ],
)
def test_parameters_leave_a_docstring_and_the_rest_stays(text, description):
    made = documented(text)
    described = [p["description"].split() for p in made.parameters["properties"].values()]
    assert (made.description, described) == (description, [["Where."], ["How", "long."]])


@pytest.mark.parametrize("entry", ["days - how long", "days, hours: how long"])
def test_a_section_that_is_not_understood_stays_whole(entry):
    text = f"Rain.\n\nArgs:\n    town: Where.\n    {entry}"
    assert documented(text).description == text


@dataclass
class Box:
    grams: Annotated[int, "Net."] = 5


class Parcel(TypedDict):
    label: Annotated[str, "As printed."]
    inside: NotRequired[list["Parcel"]]


def test_every_description_of_a_parameter_or_field_is_shown():
    def send(
        count: Annotated[int, "How many.", Field(description="Whole.")],
        box: Annotated[Box, Doc("Which.")] | None,
        parcel: Parcel,
    ):
        """Send.

        Args:
            count: At most ten.
        """

    schema = Tool(send).parameters
    assert schema["properties"]["count"]["description"] == "Whole.\nHow many.\nAt most ten."
    assert schema["properties"]["box"]["description"] == "Which."
    assert schema["$defs"]["Box"]["properties"]["grams"]["description"] == "Net."
    assert schema["$defs"]["Parcel"]["properties"]["label"]["description"] == "As printed."


async def test_only_what_the_model_sees_needs_a_type():
    def price(rate: "Decimal", item: "str", *, tax: "Decimal", **rest: "Decimal") -> "Decimal":
        return [rate, item, tax, rest]

    def hook(amount: "Decimal"): ...
    def anything(**fields): ...

    made = Tool(partial(price, 1, tax=2))
    assert made.parameters["properties"] == {"item": {"type": "string"}}
    assert await made.run('{"item": "mug"}') == '[1,"mug",2,{}]'
    assert Hook(hook, "a hook", ["an amount"]).parameters == {}
    with pytest.raises(TypeError, match="'Decimal' is not defined"):
        Tool(price)
    with pytest.raises(TypeError, match="name each parameter"):
        Tool(anything)


def test_a_standard_typed_dict_is_validated_at_any_depth():
    def send(parcels: list[Parcel] | None): ...

    given = {"parcels": [{"label": "a", "inside": [{"label": "b"}]}]}
    assert Tool(send).validate(json.dumps(given)) == given
    with pytest.raises(InvalidArguments, match=r"inside\.0\.label: Field required"):
        Tool(send).validate('{"parcels": [{"label": "a", "inside": [{}]}]}')
    assert parsed('[{"label": "a"}]', list[Parcel]).value == [{"label": "a"}]


def test_a_result_is_its_data_and_not_its_display_form():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    row = database.execute("select 1 as id").fetchone()
    database.close()
    for value, data in [
        (numpy.arange(1200), list(range(1200))),
        ({numpy.int64(1): [numpy.bool_(False), numpy.float32(0.5)]}, {"1": [False, 0.5]}),
        (numpy.array(["2026-01-02"], "datetime64[ns]"), ["2026-01-02T00:00:00.000000000"]),
        ([row], [{"id": 1}]),
        ([MappingProxyType({"a": 1}), {"a": 1}.keys(), deque([1])], [{"a": 1}, ["a"], [1]]),
    ]:
        assert json.loads(to_text(value)) == data


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_text_file_is_read_by_its_byte_order_mark(encoding):
    message = User("", (Document("Tromsø".encode(encoding), "text/csv"),))
    assert normalize([message], MediaSupport(), "m")[0].text == "<document>\nTromsø\n</document>"


@pytest.mark.parametrize("name", ["a.yaml", "a.LOG", "a.toml", "a.xml"])
def test_common_text_files_are_known_by_name(name, tmp_path):
    (tmp_path / name).write_text("rain")
    message = User("", (Document.read(tmp_path / name),))
    assert "\nrain\n" in normalize([message], MediaSupport(), "m")[0].text


async def test_null_stands_for_a_default_unless_it_could_mean_something_else():
    def pack(boxes: list[Box], days: int = 3, note: str | None = "x", by: dict[str, int] = {}):  # noqa: B006
        return [boxes, days, note]

    made, given = Tool(pack), '{"boxes": [{"grams": null}], "days": null, "note": null}'
    assert made.validate(given) == {"boxes": [Box(5)], "days": 3, "note": None, "by": {}}
    assert await made.run(given) == '[[{"grams":5}],3,null]'
    assert made.shown(json.loads(given))["days"] == 3
    for unclear in '{"boxes": null}', '{"boxes": [null]}', '{"boxes": [], "by": {"a": null}}':
        with pytest.raises(InvalidArguments):
            made.validate(unclear)


async def test_null_stands_for_a_default_in_a_tool_from_a_schema():
    properties = {"days": {"type": "integer", "default": 3}, "due": {"type": "string"}}
    made = Tool.from_schema("plan", "", {"properties": properties}, lambda given: given)
    assert made.validate('{"days": null}') == {"days": 3, "due": None}
    assert await made.run('{"days": null}') == "{}"
    with pytest.raises(InvalidArguments, match="due"):  # It may mean "clear the date".
        made.validate('{"due": null}')


class Slot(BaseModel):
    day: str
    hour: int = 9
    tags: list[str] = Field(default_factory=list)


def parsed(text, hint):
    return parser_for(hint).parse(Chain().user("When?"), Reply(Assistant(text)))


@pytest.mark.parametrize(
    "text",
    [
        '<think>Not {"day": "Sun"}.</think>\n\n{"day": "Mon"}',
        'The template opened the tag.</think>```json\n{"day": "Mon"}\n```',
        'Here it is:\r\n\r\n```JSON\r\n{"day": "Mon"}\r\n```\r\n',
        '```{"day": "Mon", "hour": null, "tags": null}```',
        'Here it is:\n{"day": "Mon", "tags": "[]",\n}',
        '<thought>Hm.</thought><answer>{"day": "Mon"}</answer>',
        '<reasoning>Hm.</reasoning>"{\\"day\\": \\"Mon\\"}"',
    ],
)
def test_an_answer_that_can_mean_one_thing_is_accepted(text):
    assert parsed(text, Slot).value == Slot(day="Mon")


def test_a_bare_value_is_accepted_and_a_quoted_tag_is_text():
    assert parsed("[1, 2]", list[int]).value == [1, 2]
    assert parsed("no\n", Literal["yes", "no"]).value == "no"
    assert parsed("True", bool).value is True
    assert parsed('{"day": "a,\n}"}', Slot | None).value == Slot(day="a,\n}")
    assert parsed('{"result": 1}', dict[str, int]).problem
    assert parsed("no, yes", Literal["yes", "no"]).problem
    assert parsed('```json\n{"day": "</think>"}\n```', Slot).value == Slot(day="</think>")


@pytest.mark.parametrize(
    "text",
    [
        '<think>{"day": "Mon"}',
        '<think>{"day": "Mon"}</think>',
        '```json\n{"day": "Mon"}\n```\nor\n```json\n{"day": "Tue"}\n```',
        '```json\n{"day": "Mon"}\n```\nBut that is wrong.',
        '{"day": null}',
        '{"day": "Mon", "tags": [,]}',
        '{"day": "Mon", "tags": "red"}',
        '{"day": "Mon"',
    ],
)
def test_an_ambiguous_answer_is_sent_back(text):
    assert parsed(text, Slot).problem


class Priority(Enum):
    LOW = auto()
    URGENT = auto()


class Place(NamedTuple):
    latitude: float
    longitude: float


class Ticket(BaseModel):
    title: str = Field(alias="Title")
    """One line."""
    priority: Priority
    place: Place


def test_what_a_class_says_of_its_fields_is_shown():
    def file(ticket: Ticket): ...

    shown = Tool(file).parameters["$defs"]
    assert shown["Ticket"]["properties"]["Title"]["description"] == "One line."
    assert shown["Priority"]["description"] == "1: LOW, 2: URGENT"
    assert shown["Place"]["description"] == "[latitude, longitude]"


def test_an_object_shows_both_its_docstrings_and_a_model_none_of_pydantics():
    class Search:
        """Searches the shop."""

        def __call__(self, query: str, *args, **kwargs):
            """Use few words.

            Args:
                query: What to find.
            """

    made = Tool(Search())
    assert made.description == "Searches the shop.\n\nUse few words."
    assert made.parameters["properties"] == {
        "query": {"description": "What to find.", "type": "string"}
    }
    assert Tool(Slot).description == ""
    assert Tool(Slot).parameters["properties"]["day"] == {"type": "string"}


def test_a_default_that_json_lacks_does_not_spoil_the_schema():
    unset = object()

    def find(below: float = math.inf, shop: str = unset): ...

    made = Tool(find)
    assert "Infinity" in json.dumps(made.parameters, allow_nan=False)
    assert made.validate('{"below": null}') == {"below": math.inf, "shop": unset}


def test_one_part_that_json_lacks_does_not_cut_the_rest_of_a_result():
    class NaTType(datetime):  # pydantic fails on this value of pandas, as it does on this class
        year = math.nan

    @attrs.define
    class Readings:
        values: object
        key: str = attrs.field(default="secret", repr=False)

    value = {"raw": b"\xff", "at": NaTType(1, 1, 1), "all": Readings(numpy.arange(1200))}
    data = {"raw": "b'\\xff'", "at": None, "all": {"values": list(range(1200))}}
    assert json.loads(to_text(value)) == data


def order(ids: list[int], note: str = "", box: Box | None = None, size: Literal[1, 2] = 1):
    return [ids, note, box, size]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"ids": "[1, 2]", "note": "[3]"}', {"ids": [1, 2], "note": "[3]"}),
        ('{"ids": [], "box": "{\\"grams\\": 1}"}', {"ids": [], "box": {"grams": 1}}),
        ('{"ids": [], "box": "null", "size": "2"}', {"ids": [], "box": None, "size": 2}),
        ('"{\\"ids\\": [1]}"', {"ids": [1]}),
        ('```json\n{"ids": [1,], "note": "a,]\nb"}\n```', {"ids": [1], "note": "a,]\nb"}),
    ],
)
async def test_a_call_that_can_mean_one_thing_is_mended_before_anything_sees_it(written, meant):
    model = ScriptedModel(calls(("order", written)), "Done.")
    await run(ReAct(model, tools=[order]), "Go")
    *_, said, result = model.chains[1]
    assert (said.calls[0].args, result.error) == (meant, False)


@pytest.mark.parametrize(
    "written",
    ['{"ids": ["1"]}', '{"ids": "1, 2"}', '{"ids": [1', '{"ids": "[1]", "size": 3}', "null"],
)
async def test_a_call_that_works_or_is_unclear_stays_as_written(written):
    reply = await ScriptedModel(calls(("order", written))).complete(Chain().user("Go"), [order])
    assert reply.message.calls[0].arguments == written
