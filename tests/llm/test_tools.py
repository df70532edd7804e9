import asyncio
import threading
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from typing_extensions import TypeAliasType

from clickpen import Context, IdempotencyKey, tool
from clickpen.functions import InvalidArguments
from clickpen.llm import Tool, toolbox


def google(city: str, days: int = 3):
    """Get a forecast.

    Args:
        city: Where.
    """


def numpy(city: str, days: int = 3):
    """Get a forecast.

    Parameters
    ----------
    city : str
        Where.
    """


def sphinx(city: str, days: int = 3):
    """Get a forecast.

    :param city: Where.
    """


def annotated(city: Annotated[str, Field(description="Where.")], days: int = Field(3)):
    """Get a forecast."""


@pytest.mark.parametrize("function", [google, numpy, sphinx, annotated])
def test_schema_comes_from_signature_and_docstring(function):
    made = Tool(function)
    assert (made.name, made.description) == (function.__name__, "Get a forecast.")
    assert made.parameters == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "default": 3},
        },
        "required": ["city"],
        "additionalProperties": False,
    }


class Guest(BaseModel):
    name: str


async def test_arguments_arrive_as_their_types_and_results_leave_as_json():
    async def book(day: date, /, guest: Guest, *, schema: Literal["a"] = "a", _id: int = 0):
        return {"year": day.year, "guest": guest, "rest": (schema, _id)}

    text = await Tool(book).run('{"day": "2026-01-02", "guest": {"name": "Zoë"}, "_id": 4}')
    assert text == '{"year":2026,"guest":{"name":"Zoë"},"rest":["a",4]}'


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ('{"days": 1}', "city: Field required"),
        ('{"city": "Oslo", "days": "many"}', "days: Input should be a valid integer"),
        ('{"city": "Oslo", "dyas": 1}', "dyas: Extra inputs"),
        ('{"city": "Os', "arguments: Invalid JSON"),
        ("[]", "arguments: Input should be an object"),
    ],
)
async def test_bad_arguments_are_named(arguments, problem):
    with pytest.raises(InvalidArguments, match=problem):
        await Tool(google).run(arguments)


@dataclass(frozen=True)
class Customer:
    id: int


async def test_context_and_key_are_supplied_and_no_model_can_see_or_set_them():
    def refund(order: str, customer: Context[Customer], key: IdempotencyKey):
        return f"{order} {customer.id} {key}"

    made = Tool(refund)
    assert list(made.parameters["properties"]) == ["order"]
    assert await made.run('{"order": "A"}', context=Customer(7), key="k") == "A 7 k"
    with pytest.raises(InvalidArguments, match="customer: Extra"):
        await made.run('{"order": "A", "customer": {"id": 1}}', context=Customer(7))


def test_optional_context_is_hidden_too():
    def greet(customer: Context[Customer] | None = None): ...

    assert Tool(greet).parameters["properties"] == {}


async def test_methods_partials_and_callable_objects_are_tools():
    class Shop:
        stock = 5

        @tool(name="count", idempotent=True)
        async def left(self, less: int = 0):
            return self.stock - less

        async def __call__(self, less: int):
            return -less

    def query(database: threading.Thread, token: str, sql: str):
        return f"{token} {sql}"

    shop = Shop()
    tools = toolbox([shop.left, shop, partial(query, threading.Thread(), token="secret")])
    assert (tools["count"].idempotent, tools["Shop"].idempotent) == (True, False)
    assert [await tools[name].run('{"less": 1}') for name in ("count", "Shop")] == ["4", "-1"]
    assert list(tools["query"].parameters["properties"]) == ["sql"]
    assert await tools["query"].run('{"sql": "x"}') == "secret x"
    assert await shop.left(2) == 3


async def test_plain_function_does_not_block_the_loop():
    go = threading.Event()
    waiting = asyncio.create_task(Tool(tool(lambda: go.wait(60), name="wait")).run("{}"))
    await asyncio.sleep(0)
    go.set()
    assert await waiting == "true"


def spread(*words: str): ...
def live(lock: asyncio.Lock): ...
def forward(item: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([spread], "name each parameter"),
        ([lambda: (yield)], "is a generator"),
        ([live], r"Mark it Context\["),
        ([forward], "'Missing' is not defined"),
        ([lambda: 1], "cannot be called '<lambda>'"),
        ([google, tool(numpy, name="google")], "two tools are called 'google'"),
        (google, r"tools=\[function\]"),
    ],
)
def test_function_that_cannot_be_a_tool_says_why(functions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        toolbox(functions)


Me = TypeAliasType("Me", Context[Customer])


class Smuggled(BaseModel, defer_build=True):
    customer: Context[Customer]


def test_no_wrapping_shows_a_model_what_is_bound_or_supplied():
    def refund(order: int, shop: str, me: Me): ...
    def nested(arguments: Smuggled): ...
    def bare(me: Context): ...

    wrapped = tool(partial(tool(refund), shop="ours"), name="refund")
    assert list(Tool(wrapped).parameters["properties"]) == ["order"]
    with pytest.raises(TypeError, match="not a field inside one"):
        Tool(nested)
    with pytest.raises(TypeError, match=r"as in Context\[Customer\]"):
        Tool(bare)
