import threading
from dataclasses import FrozenInstanceError, dataclass
from datetime import date
from functools import partial
from typing import TypeVar

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from clickpen import tool
from clickpen.stateless import Agent, AgentError, Instruction, action
from tests.stateless.shop import Address, Clerk, Order, add, double, giving, names, sign


def refused(kind, match, operation, *args, **kwargs):
    with pytest.raises(AgentError, match=match) as caught:
        operation(*args, **kwargs)
    assert caught.value.kind == kind
    return caught.value


def test_new_agent_has_defaults_and_is_open_to_match():
    assert (Clerk.name, Clerk.description, Clerk.schema) == ("Clerk", "Takes one order.", Order)
    assert Clerk().id != Clerk().id
    assert Clerk("a") == Clerk("a") != Clerk("a").set({"cents": 1})
    match Clerk("a", {"customer": "c"}):
        case Clerk(id="a", state=state, pending=[], actions=["add", *_], dirty=False, result=None):
            assert state == {"customer": "c", "cents": 0, "status": "open", "address": None}
        case other:
            pytest.fail(repr(other))


def test_subclass_inherits_the_schema_and_adds_actions():
    class Senior(Clerk, name="senior", description="Signs.", actions=[giving(1)]): ...

    assert (Senior.name, Senior.description, Senior.schema) == ("senior", "Signs.", Order)
    assert Senior().actions == (*Clerk().actions, "give")


def test_mistakes_in_a_class_say_what_to_write():
    with pytest.raises(TypeError, match=r"class Bad\(Agent\[...\], actions=...\)"):
        type("Bad", (Agent,), {"actions": [add]})
    with pytest.raises(TypeError, match="would not be part of the state"):
        type("Bad", (Agent,), {"__annotations__": {"cents": int}})
    with pytest.raises(TypeError, match="must be a pydantic model"):
        type("Bad", (Agent,), {"schema": dict})
    with pytest.raises(TypeError, match=r"Clerk\(id=..., state=...\)"):
        Clerk({"cents": 1})


@pytest.mark.parametrize("name", ["id", "state", "other"])
def test_agent_cannot_be_assigned_to(name):
    with pytest.raises(FrozenInstanceError, match="an agent is a value"):
        setattr(Clerk(), name, 1)


def test_set_merges_deeply_converts_and_marks_dirty():
    agent = Clerk().set({"address": Address(city="Oslo"), "notes": {"a": [1], "b": 1}})
    agent = agent.set({"cents": "5", "address": {"zip": "1", "floor": 2}, "notes": {"a": [2]}})
    assert agent.state == {
        "cents": 5,
        "status": "open",
        "address": {"city": "Oslo", "zip": "1", "floor": 2},
        "notes": {"a": [2], "b": 1},
    }
    assert agent.dirty
    assert not agent.mark_clean().set({}).dirty


def test_required_fields_may_arrive_later_at_any_depth():
    agent = Clerk().set({"address": {"zip": "1"}})
    refused("validation", "customer: Field required; address.city: Field", agent.validate)
    whole = agent.set({"customer": "c", "address": {"city": "Oslo"}}).validate()
    assert whole == Order(customer="c", address=Address(city="Oslo", zip="1"))


@pytest.mark.parametrize("first", [{}, {"customer": "c"}])
def test_bad_state_is_refused_whether_or_not_it_is_whole(first):
    agent = Clerk(state=first)
    refused("validation", "in Clerk: status: Input should be 'open'", agent.set, {"status": "x"})
    refused("validation", "colour: Extra", agent.set, {"colour": 1}, strict=True)
    nested = {"address": {"city": "a", "floor": 1}}
    refused("validation", "address.floor: Extra", agent.set, nested, strict=True)
    refused("validation", "colour: Extra", Clerk, state=first | {"colour": 1}, strict=True)
    refused("validation", "must be a mapping, not list", agent.set, [1])


def test_schemas_own_rules_hold():
    class Stay(BaseModel):
        model_config = ConfigDict(extra="forbid")
        guest: str = Field(alias="Guest", exclude=True)
        start: date
        end: date
        rooms: list[Address] = []

        @field_validator("guest")
        @classmethod
        def lower(cls, guest):
            return guest.lower()

        @model_validator(mode="after")
        def ordered(self):
            assert self.start < self.end, "it ends before it starts"
            return self

    class Hotel(Agent[Stay]): ...

    agent = Hotel().set({"guest": "A", "start": "2026-01-02"})
    assert agent.state == {"guest": "a", "start": date(2026, 1, 2), "rooms": []}
    refused("validation", "ends before it starts", agent.set, {"end": "2026-01-01"})
    refused("validation", "colour: Extra", agent.set, {"colour": 1})
    refused("validation", "rooms.0.city: Field required", agent.set, {"rooms": [{}]})
    assert agent.set({"end": "2026-01-03"}).state["guest"] == "a"


def test_live_objects_and_endless_values_are_refused():
    loop = {}
    loop["loop"] = loop
    refused("validation", "contains itself, or is over 100 deep", Clerk().set, loop)
    refused("validation", "functools.partial", Clerk().set, {"lock": threading.Lock()})
    refused("validation", "context cannot be copied", Clerk().plan, add, context=threading.Lock())


def test_actions_are_registered_and_deregistered_one_or_many():
    agent = Agent().register(add).register([double, sign], add)
    assert agent.actions == ("add", "double", "sign")
    assert agent.deregister(double).actions == ("add", "sign")
    assert agent.deregister(["add", sign]).actions == ("double",)
    assert Clerk().deregister(add).register("add").actions[-1] == "add"
    refused("planning", "Agent.nope: it is not registered", agent.deregister, "nope")
    refused("planning", "register the function itself", agent.register, "nope")
    refused("planning", "two functions have this name", agent.register, giving(1, name="add"))


def test_action_is_named_by_its_mark_or_its_tools():
    agent = Agent().register(tool(add, name="plus"), action(add, name="more"), partial(double, 1))
    assert agent.actions == ("plus", "more", "double")
    assert names(agent.plan(double)) == ["double"]


def test_plan_takes_one_action_a_pair_or_a_list_with_a_shared_context():
    agent = Clerk().plan(double).plan("add", {"price": 1}).plan((add, {"price": 2}))
    agent = agent.plan([sign, (add, {"price": 3})], context="me")
    assert agent.pending == (
        Instruction("double"),
        Instruction("add", {"price": 1}),
        Instruction("add", {"price": 2}),
        Instruction("sign", {}, "me"),
        Instruction("add", {"price": 3}, "me"),
    )
    assert Clerk().plan(agent.pending).pending == agent.pending
    assert not agent.dirty
    assert agent.clear_pending().pending == ()


def test_plan_refuses_what_is_not_registered():
    agent = Clerk()
    error = refused("planning", "The actions are: add, double", agent.plan, [add, giving(1)])
    assert (error.agent, error.action, agent.pending) == ("Clerk", "give", ())
    refused("planning", "another function of its name", agent.plan, giving(1, name="add"))
    refused("planning", "parameters go with one action", agent.plan, [add], {"price": 1})
    refused("planning", "a function or its name, not dict", agent.plan, [add, {"price": 1}])
    refused("planning", "up to 10,000", agent.plan([sign] * 10_000).plan, sign)


def test_generic_base_leaves_the_schema_to_its_subclass():
    schema = TypeVar("schema", bound=BaseModel)

    class Base(Agent[schema], actions=[add]): ...

    class Shop(Base[Order]): ...

    assert (Shop.schema, Shop().actions) == (Order, ("add",))


def test_dict_merges_into_a_dataclass_and_a_model_replaces():
    @dataclass
    class Size:
        wide: int
        high: int = 0

    class Parcel(BaseModel):
        size: Size = Size(1)
        to: Address | Order = Address(city="Oslo")

    class Post(Agent[Parcel]): ...

    parcel = Post().set({"size": {"high": 2}, "to": Order(customer="c")}, strict=True).validate()
    assert parcel == Parcel(size=Size(1, 2), to=Order(customer="c"))


@pytest.mark.parametrize("first", [{}, {"to": "Oslo"}], ids=["incomplete", "complete"])
def test_unknown_key_inside_a_dataclass_is_kept_like_any_other(first):
    @dataclass
    class Size:
        wide: int
        high: int = 0

    @dataclass(slots=True)
    class Box:
        sizes: list[Size]

    class Parcel(BaseModel):
        to: str
        size: Size = Size(1)
        box: Box | None = None

    class Post(Agent[Parcel]): ...

    odd = {"size": {"deep": 3}, "box": {"sizes": [{"wide": "4"}, {"wide": "5", "deep": 6}]}}
    post = Post(state=first).set(odd).set({"size": {"high": "2"}})
    assert post.state["size"] == {"wide": 1, "high": 2, "deep": 3}
    assert post.state["box"] == {"sizes": [Size(4), {"wide": 5, "high": 0, "deep": 6}]}
    assert post.set({"to": "Bergen"}).validate().size == Size(1, 2)
    refused("validation", "deep", Post(state=first).set, odd, strict=True)
    refused("validation", "lid", post.set, {"box": {"lid": True}})
