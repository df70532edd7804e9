"""A schema's strict form keeps its meaning, or there is none."""

import copy
import json
from collections import Counter
from dataclasses import dataclass
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

import pytest
from hypothesis import example as explicitly
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel, ConfigDict, Field, create_model

from clickpen.functions import to_text
from clickpen.llm import Tool
from clickpen.llm.local.prompt import outline_schema
from clickpen.llm.output import parser_for
from clickpen.llm.providers.schemas import ANTHROPIC, OPENAI, for_tool, inlined, strict
from tests.fake_anthropic import FakeAnthropic
from tests.fake_openai import check_format


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Order(BaseModel):
    title: str  # a field may be named like a keyword
    count: int = Field(1, ge=1, description="How many.")
    size: Size = Field(description="Of each.")
    notes: list[str] | None = None


def test_a_default_is_shown_and_never_becomes_null():
    schema = parser_for(Order).schema.json
    before = copy.deepcopy(schema)
    for rules, required in [(OPENAI, [*Order.model_fields]), (ANTHROPIC, ["title", "size"])]:
        form = strict(schema, rules)
        assert (form["required"], form["additionalProperties"]) == (required, False)
        assert form["properties"]["title"] == {"type": "string"}
        assert form["properties"]["count"] == {
            "type": "integer",
            "description": 'How many. {"default": 1, "minimum": 1}',
        }
        assert form["properties"]["size"] == {
            "type": "string",
            "enum": ["small", "large"],
            "description": "Of each.",
        }
    assert schema == before


@dataclass
class Tree:
    branches: list["Tree"]


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    known: int


class Stamped(BaseModel):
    id: UUID = Field(default_factory=uuid4)


def wide(count, field):
    return create_model("Wide", **{f"f{n}": field for n in range(count)})


def deep(levels):
    return create_model(f"Level{levels}", inner=(deep(levels - 1) if levels > 1 else int, ...))


CASES = {
    "mapping": (dict[str, int], False, False),
    "any mapping": (dict, False, False),
    "extra fields": (Open, False, False),
    "anything": (list[Any], False, False),
    "tuple": (tuple[int, str], False, False),
    "factory": (Stamped, False, True),
    "recursion": (Tree, True, False),
    "24 optional": (wide(24, (int, 0)), True, True),
    "25 optional": (wide(25, (int, 0)), True, False),
    "16 unions": (wide(16, (int | None, ...)), True, True),
    "17 unions": (wide(17, (int | None, ...)), True, False),
    "10 levels": (deep(10), True, True),
    "11 levels": (deep(11), False, True),
    "1000 values": (Literal[tuple(range(1000))], True, True),
    "1001 values": (Literal[tuple(range(1001))], False, True),
}


@pytest.mark.parametrize("case", CASES)
def test_a_schema_that_would_lose_values_or_pass_a_limit_has_no_strict_form(case):
    hint, *expected = CASES[case]
    schema = parser_for(hint).schema.json
    assert [strict(schema, rules) is not None for rules in (OPENAI, ANTHROPIC)] == expected


@pytest.mark.parametrize(
    ("hint", "shown"),
    [
        (
            Order,
            '{"title": string, "count": integer, "size": "small" | "large", '
            '"notes": [string, ...] | null}\ncount: How many. (at least 1)\nsize: Of each.',
        ),
        (Tree, '{"value": {"branches": [another Tree, ...]}}'),
        (dict[str, tuple[int, Any]], '{"value": {string: [integer, any], ...}}'),
    ],
)
def test_an_outline_shows_a_small_model_the_shape_and_the_descriptions(hint, shown):
    assert outline_schema(parser_for(hint).schema.json) == shown


def record(fields):
    """Return a new model and a value of it. The fields after the first have defaults."""
    (first, _), *rest = fields
    optional = {f"f{n}": (hint, value) for n, (hint, value) in enumerate(rest)}
    cls = create_model("Record", title=(first, Field(description="First.")), **optional)
    return cls, cls(title=fields[0][1])


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


# Each example is a type and a value of it.
LEAVES = [(Annotated[int, Field(ge=1)], 1), (str, "a"), (Size, Size.SMALL), (Tree, Tree([]))]
LEAVES += [(Literal["a", 1], 1), (date, date(2026, 1, 2)), (Path, Path("a")), (set[int], {1})]
LEAVES += [(Annotated[Cat | Dog, Field(discriminator="kind")], Dog(kind="dog")), (Any, None)]
typed_values = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(record),
        inner.map(lambda one: (list[one[0]], [one[1]])),
        inner.map(lambda one: (one[0] | None, one[1])),
        inner.map(lambda one: (dict[str, one[0]], {"items": one[1]})),
        st.lists(inner, max_size=3).map(
            lambda each: (tuple[tuple(hint for hint, _ in each)], [value for _, value in each])
        ),
    ),
    max_leaves=5,
)


def test_a_strict_form_keeps_its_providers_rules_and_loses_no_value():
    checks = {
        "openai": (
            OPENAI,
            lambda form: check_format({"name": "a", "schema": form, "strict": True}),
        ),
        "anthropic": (ANTHROPIC, FakeAnthropic()._check_schema),
    }
    checked = Counter()

    @settings(max_examples=80)
    @given(typed_values)
    def check(example):
        cls, value = record([example])
        for provider, (rules, check_rules) in checks.items():
            if form := strict(parser_for(cls).schema.json, rules):
                check_rules(form)
                Draft202012Validator(form).validate(json.loads(to_text(value)))
                checked[provider] += 1

    for leaf in LEAVES:
        check = explicitly(leaf)(check)
    check()
    assert min(checked[provider] for provider in checks) >= 10


def lacks_items(node):
    if isinstance(node, dict):
        bare = node.get("type") == "array" and not isinstance(node.get("items"), dict)
        return bare or lacks_items([*node.values()])
    return isinstance(node, list) and any(map(lacks_items, node))


@settings(max_examples=40)
@given(typed_values)
def test_a_tools_schema_has_items_on_every_array_and_loses_no_value(example):
    def take(items): ...

    take.__annotations__["items"], value = example
    schema = Tool(take).parameters
    before = copy.deepcopy(schema)
    for sent in for_tool(schema), inlined(for_tool(schema)):
        assert not lacks_items(sent)
        Draft202012Validator.check_schema(sent)
        Draft202012Validator(sent).validate(json.loads(to_text({"items": value})))
    assert schema == before


@pytest.mark.parametrize("keyword", ["oneOf", "anyOf", "allOf"])
def test_a_union_at_a_tools_root_becomes_properties_and_a_description(keyword):
    pair = {"type": "array", "items": [{"type": "number"}] * 2, "additionalItems": False}
    by_place = {"properties": {"by": {"const": "place"}, "at": pair}, "required": ["at"]}
    branches = [{"properties": {"by": {"const": "id"}}}, {"$ref": "#/definitions/ByPlace"}]
    sent = for_tool({"type": "object", keyword: branches, "definitions": {"ByPlace": by_place}})
    Draft202012Validator.check_schema(sent)
    assert keyword not in sent and json.dumps(branches) in sent["description"]
    assert sent["properties"]["by"] == {"anyOf": [{"const": "id"}, {"const": "place"}]}
    assert sent["properties"]["at"]["items"] == {"type": "number"}
    assert sent["properties"]["at"]["maxItems"] == 2


def test_the_forms_of_older_drafts_are_brought_up_to_date():
    size = {"minimum": 0, "exclusiveMinimum": True, "maximum": 9, "exclusiveMaximum": False}
    properties = {"size": size | {"required": True}, "required": {"type": "boolean"}}
    draft = "http://json-schema.org/draft-04/schema#"
    sent = for_tool({"$schema": draft, "properties": properties, "required": None})
    wanted = {"size": {"exclusiveMinimum": 0, "maximum": 9}, "required": {"type": "boolean"}}
    assert sent == {"properties": wanted}
