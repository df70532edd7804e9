"""The tags of the library's classes are part of the stored format, whatever Python calls them."""

import json
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import pytest

import clickpen
from clickpen import (
    Answer,
    Budget,
    Conversation,
    Guardrail,
    Machine,
    Orchestrate,
    ReAct,
    Reflect,
    Request,
    Router,
    goto,
    state,
)
from clickpen.core.blueprint import blueprint
from clickpen.core.events import Event
from clickpen.core.typecheck import is_model
from clickpen.flows import ByModel
from clickpen.stateless import Agent, Server
from clickpen.store import Codec, tags
from clickpen.store.codec import _ENGINE
from clickpen.supervision import Supervisor
from clickpen.testing import ScriptedModel

ROWS = [(module, f"@{name}", home) for home, (module, name) in tags._BY_HOME.items()]


class Counter(Agent):
    pass


def built_in_machines():
    model = ScriptedModel()
    flow = ReAct(model)
    return [
        Answer(model),
        Budget(flow, requests=1),
        Conversation(flow),
        Guardrail(flow, input=[lambda text: None]),
        Orchestrate(model, flow),
        Reflect(flow),
        Router({"work": flow}, ByModel(model, {"work": "Work"}), fallback="work"),
        Supervisor(kinds={"flow": flow}),
        Server(Counter()),
    ]


def home_of(cls):
    return f"{cls.__module__}:{cls.__qualname__}"


def storable_classes():
    """Return the library's classes that the engine or a built-in machine can store."""
    classes = set(_ENGINE)
    for machine in built_in_machines():
        classes |= blueprint(machine).storable.classes()
    # The library makes its pydantic models at run time, from a user's name or a literal name.
    return {cls for cls in classes if tags.is_library_class(cls) and not is_model(cls)}


def test_every_released_tag_is_in_the_table():
    lines = (Path(__file__).parent / "released_tags.txt").read_text("utf-8").splitlines()
    released = {(where, tag) for where, *found in map(str.split, lines) for tag in found}
    assert released <= {(module.replace(".", "/"), tag) for module, tag, _ in ROWS}


def test_every_entry_names_the_home_of_one_class():
    for _, _, home in ROWS:
        assert home_of(pkgutil.resolve_name(home)) == home
    entries = [f"{at}:{name}" for at, names in tags.RELEASED.items() for name in names.split()]
    assert len(entries) == len(ROWS)
    assert tags.MOVED.keys() <= set(entries)


def test_every_class_that_can_be_stored_has_an_entry():
    public = [getattr(clickpen, name) for name in clickpen.__all__]
    errors = {cls for cls in public if isinstance(cls, type) and issubclass(cls, Exception)}
    homes = set(map(home_of, storable_classes() | errors))
    assert homes - {home for _, _, home in ROWS} == set()


def test_classes_whose_python_name_is_stored_as_text_keep_that_name():
    """The core stores these names as work keys, in transitions, in `Raised` and in `Retry.on`."""
    public = (Path(__file__).parents[1] / "api.txt").read_text("utf-8")
    for _, tag, home in ROWS:
        cls = pkgutil.resolve_name(home)
        is_public_error = issubclass(cls, Exception) and f".{tag[1:]}" in public
        if is_public_error or issubclass(cls, (Request, *get_args(Event))):
            assert f"@{cls.__name__}" == tag


@pytest.mark.parametrize(
    ("module", "name", "written"),
    [
        ("flows.conversation", "Talk", ["@Talk"]),
        ("stateless.server", "Life", ["clickpen", "stateless", "server:Life"]),
    ],
)
def test_a_class_that_is_renamed_and_moved_keeps_its_tag(monkeypatch, module, name, written):
    @dataclass(frozen=True)
    class Renamed:
        count: int

    Renamed.__module__, Renamed.__qualname__ = "clickpen.elsewhere", "Renamed"
    monkeypatch.setitem(tags._BY_HOME, home_of(Renamed), (module, name))

    class Holder(Machine[None, Renamed, None]):
        def init(self, input):
            return goto(self.idle, data=Renamed(0))

        @state
        def idle(self, event, data):
            return None

    text = Codec(Holder()).dumps(Renamed(2))
    assert json.loads(text) == {".".join(written): {"count": 2}}
    assert Codec(Holder()).loads(text) == Renamed(2)


def test_a_renamed_subclass_that_no_annotation_names_is_found_by_its_tag(monkeypatch):
    @dataclass(frozen=True)
    class Base:
        pass

    @dataclass(frozen=True)
    class Renamed(Base):
        pass

    Renamed.__module__, Renamed.__qualname__ = "clickpen.elsewhere", "Renamed"
    monkeypatch.setitem(tags._BY_HOME, home_of(Renamed), ("flows", "Original"))

    class Holder(Machine[None, Base, None]):
        def init(self, input):
            return goto(self.idle, data=Base())

        @state
        def idle(self, event, data):
            return None

    assert Codec(Holder()).dumps(Renamed()) == '{"@Original":{}}'
    assert Codec(Holder()).loads('{"@Original":{}}') == Renamed()
