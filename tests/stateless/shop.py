"""The agent that most of these tests use."""

import asyncio
from typing import Literal

from pydantic import BaseModel

from clickpen import Context
from clickpen.stateless import Agent, State


class Address(BaseModel):
    city: str
    zip: str = ""


class Order(BaseModel):
    customer: str
    cents: int = 0
    status: Literal["open", "paid"] = "open"
    address: Address | None = None


async def add(price: int, state: State[dict]):
    return {"cents": state["cents"] + price}


async def double(cents: int):
    return {"cents": cents * 2}


async def sign(who: Context[str]):
    return {"signed": who}


async def nap(seconds: float):
    await asyncio.sleep(seconds)
    return {"slept": seconds}


async def boom():
    raise ConnectionError("down")


class Clerk(Agent[Order], actions=[add, double, sign, nap, boom]):
    """Takes one order."""


def giving(*returned, name="give"):
    """An action that returns these."""

    async def give():
        return returned if len(returned) > 1 else returned[0]

    give.__name__ = name
    return give


def names(agent):
    return [instruction.action for instruction in agent.pending]
