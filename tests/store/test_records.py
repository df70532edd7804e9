"""Stored JSON is read without the machine through typed views."""

import ast
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import clickpen
from clickpen import Chain, Done, Machine, state
from clickpen.core.signals import Finished, Signal
from clickpen.core.snapshot import Timer
from clickpen.llm import Assistant, Reply, ToolCall, User
from clickpen.llm.messages import Message
from clickpen.store import Codec, records


@dataclass(frozen=True)
class Signed(Assistant):
    signature: str = ""


class Holder(Machine[Chain | Reply, None, None]):
    @state
    def idle(self, event, data):
        return None


def stored(value):
    return json.loads(Codec(Holder()).dumps(value))


def test_no_tag_is_spelled_outside_the_table_and_the_views():
    package, spelled = Path(clickpen.__file__).parent, set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Constant) and re.search(r'(^|")@[A-Z]', str(node.value)):
                spelled.add(path.relative_to(package).as_posix())
    assert spelled == {"store/tags.py", "store/records.py"}


def test_a_view_has_the_engines_classes_around_the_machines_json():
    signal = records.view(Signal, stored(Finished(3, Done((1, User("hi")), "key"))))
    assert signal == Finished(3, Done(stored((1, User("hi"))), "key"))


def test_a_view_reads_tuples_and_infinite_floats():
    message = Assistant("hi", (ToolCall("1", "look"),))
    assert records.view(Message, stored(message)) == message
    assert records.view(Timer, stored(Timer(1, math.inf))) == Timer(1, math.inf)


def test_a_users_subclass_is_viewed_as_its_base():
    assert records.view(Message, stored(Signed("hi", signature="x"))) == Assistant("hi")


def test_data_that_looks_like_a_tag_is_not_taken_for_one():
    node = stored({"@User": {"text": "hi"}})
    assert records.view_as(User, node) is None
    assert records.find_all(User, node) == []


def test_chains_are_found_in_nested_values():
    chain = Chain("Be brief.").user("hi")
    (found,) = records.chains_in(stored({"key": [(chain,)]}))
    assert found == ("Be brief.", "", [stored(User("hi"))], stored(chain))
