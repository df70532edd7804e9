"""Saved runs, recordings, encoded values and pickles that the release wrote are still read."""

import json
import pickle

import pytest

from clickpen.llm import Native
from clickpen.store import Codec
from clickpen.testing import recorded, replay_run
from tests.fake_anthropic import FakeAnthropic
from tests.released.v0_1 import cases, recordings, values
from tests.released.v0_1.cases import DATA
from tests.released.v0_1.program import Button, Light, Receipt, Shop

pytestmark = pytest.mark.in_memory

EXPECTED = json.loads((DATA / "expected.json").read_text("utf-8"))


@pytest.mark.parametrize("id", cases.SAVED_RUNS)
def test_a_saved_run_replays_step_for_step(id):
    last = replay_run(DATA / "saved" / f"{id}.json", cases.machine(id))
    assert [str(last.state), type(last.outcome).__name__] == EXPECTED["saved"][id]


async def test_a_recording_of_a_named_model_plays_back():
    shop = Shop()
    with FakeAnthropic() as server, recorded(DATA / "recording-named.json"):
        outcome = await recordings.ask_named_model(shop, server.url)
    assert (outcome.output, shop.tools_run) == (Receipt(text="paid"), ["pay 1"])
    assert (outcome.usage.tokens, outcome.chain[3].text) == (45, "It is\npaid, é.")
    assert isinstance(outcome.chain[1].native, Native) and not server.requests


async def test_a_recording_of_a_users_model_plays_back():
    with recorded(DATA / "recording-own.json", models=[Shop]):
        answer = await recordings.ask_own_model(Shop(stall="outage"))
    assert answer == "(pay 1 ok + email 2 ok)"


def test_encoded_values_are_read():
    codec = Codec(values.everything())
    lines = (DATA / "values.jsonl").read_text("utf-8").splitlines()
    for line, value in zip(lines, values.STORED, strict=True):
        read = codec.loads(line)
        assert isinstance(read, type(value)) and type(read).__name__ == type(value).__name__
        if isinstance(value, Exception):
            assert (str(read), repr(vars(read))) == (str(value), repr(vars(value)))
        else:
            assert read == value


def test_encoded_values_of_private_classes_are_read():
    codec = Codec(values.everything())
    lines = (DATA / "private-values.jsonl").read_text("utf-8").splitlines()
    subtask, off_edge, limit = map(codec.loads, lines)
    assert (subtask.chain, subtask.depth) == (values.CHAIN, 1)
    assert (off_edge.state, str(off_edge.error)) == ("open", "no edge")
    assert (str(limit), limit.usage) == ("a limit", values.USAGE)


def test_pickles_load():
    loaded, (table, cursor) = pickle.loads((DATA / "values.pickle").read_bytes())
    assert loaded == values.PICKLED
    assert loaded[0].user("More.")[-1].text == "More."
    assert table.start().transition(Button.PRESS) is Light.ON
    assert (cursor.state, cursor.transition(Button.PRESS)) == (Light.ON, Light.OFF)
