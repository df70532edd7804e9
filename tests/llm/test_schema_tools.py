import asyncio
from dataclasses import dataclass

import pytest

from clickpen import Answer, Context, IdempotencyKey, Live, Memory, ReAct, ToolReturn, run
from clickpen.flows import FlowTool
from clickpen.functions import InvalidArguments
from clickpen.llm import Tool, ToolResult
from clickpen.testing import ScriptedModel, calls

PAY = {
    "type": "object",
    "properties": {"amount": {"type": "integer"}, "unit": {"default": "EUR"}, "memo": True},
    "required": ["amount"],
}


@dataclass(frozen=True)
class Total:
    paid: int = 0


class Bank:
    name = "the bank"


def echo(arguments):
    return arguments


def is_admin(role: Context[str]):
    return role == "admin"


async def results(tools, *wanted, **options):
    agent = ReAct(ScriptedModel(calls(*wanted), "Done."), tools=tools)
    chain = (await run(agent, "Go", full=True, **options)).chain
    return [message.text for message in chain if isinstance(message, ToolResult)]


async def test_function_gets_the_arguments_as_given_and_only_if_they_fit():
    pay = Tool.from_schema("pay", "Pay.", PAY, echo)
    assert (pay.description, pay.parameters["properties"]["memo"]) == ("Pay.", {})
    good, bad = await results([pay], ("pay", {"amount": 1}), ("pay", {"amount": "lots"}))
    assert good == '{"amount":1}'
    assert "pay did not run. amount: 'lots' is not of type 'integer'" in bad


async def test_model_cannot_set_an_injected_parameter():
    def pay(arguments, who: Context[str], bank: Live[Bank], key: IdempotencyKey):
        return f"{who} paid {bank.name}, {bool(key)}"

    tools, forged = [Tool.from_schema("pay", "", PAY, pay)], {"amount": 1, "who": "eve", "bank": 0}
    said = await results(tools, ("pay", forged), context="ada", provide={Bank: Bank()})
    assert said == ["ada paid the bank, True"]
    with pytest.raises(TypeError, match=r"pay .* needs Live\[Bank\]"):
        await results(tools, ("pay", forged), context="ada")


async def test_parallel_calls_change_a_memory():
    def pay(arguments, total: Memory[Total]):
        paid = total.paid + arguments["amount"]
        return ToolReturn(paid, memory=Total(paid))

    tools = [Tool.from_schema("pay", "", PAY, pay)]
    assert await results(tools, ("pay", {"amount": 1}), ("pay", {"amount": 2})) == ["1", "3"]


async def test_approval_rule_takes_properties_with_their_defaults():
    pay = Tool.from_schema("pay", "", PAY, echo, approval=lambda unit, memo: f"{unit} {memo}")
    assert await pay.why_ask('{"amount": 1}') == "EUR None"


async def test_when_hides_a_schema_tool_and_a_flow():
    tools = [
        Tool.from_schema("pay", "", PAY, echo, when=is_admin),
        FlowTool(Answer(ScriptedModel("Oslo")), "atlas", "Knows places.", when=is_admin),
    ]
    wanted = ("pay", {"amount": 1}), ("atlas", {"input": "Where?"})
    assert all("no tool called" in text for text in await results(tools, *wanted, context="guest"))
    assert await results(tools, *wanted, context="admin") == ['{"amount":1}', "Oslo"]


@pytest.mark.virtual_time
async def test_calls_that_run_alone_each_get_the_whole_timeout():
    async def wait(arguments):
        await asyncio.sleep(arguments["amount"])
        return asyncio.get_running_loop().time() - start

    start = asyncio.get_running_loop().time()
    tools = [Tool.from_schema("wait", "", PAY, wait, alone=True, timeout=5)]
    first, second, late = await results(tools, *(("wait", {"amount": n}) for n in (4, 4, 6)))
    assert (round(float(first)), round(float(second))) == (4, 8) and "timed out" in late


async def test_schema_that_cannot_be_applied_refuses_calls_unless_it_is_unchecked():
    schema = {"properties": {"a": {"$ref": "#/$defs/missing"}}}
    with pytest.raises(InvalidArguments, match="leads nowhere"):
        await Tool.from_schema("f", "", schema, echo).run('{"a": 1}')
    assert await Tool.from_schema("f", "", schema, echo, check_schema=False).run('{"a": 1}')


def clashing(arguments, amount: Context[int]): ...


@pytest.mark.parametrize(
    ("name", "schema", "function", "message"),
    [
        ("a b", PAY, echo, "cannot be called 'a b'"),
        ("f", {"type": "dict"}, echo, r"schema of f is not valid. \$.type"),
        ("f", {"type": "string"}, echo, 'needs "type": "object"'),
        ("f", {"enum": {1}}, echo, "must be a dict of JSON"),
        ("f", "{}", echo, "must be a dict of JSON"),
        ("f", echo, PAY, "write Tool.from_schema"),
        ("f", PAY, lambda amount, unit: 0, "takes a dict of the arguments"),
        ("f", PAY, clashing, "'amount' is also in the schema"),
    ],
)
def test_mistakes_are_explained(name, schema, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Tool.from_schema(name, "", schema, function)
