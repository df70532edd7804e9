"""The explorer runs no function that could do I/O, however that is reached."""

import itertools
import sqlite3
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import pytest
from pydantic import BaseModel

from clickpen import Context, Guardrail, tool
from clickpen.rules import Ask, rule
from clickpen.testing.explorer.user_code import is_pure, named_by
from tests.testing.test_explorer_agents import agent, passes, restart

pytestmark = pytest.mark.in_memory

RECENT, NUMBERS, TOUCHED = deque(), itertools.count(), []


@cache
def blocked_words():
    return Path("words.txt").read_text().split()


@cache
def limit():
    return 100


class Audited:
    _db = sqlite3.connect(":memory:")

    def __call__(self, text):
        self._db.execute(text)


class Remote(Mapping):
    def __getitem__(self, key):
        TOUCHED.append(key)

    def __iter__(self):
        TOUCHED.append("listed")
        return iter(())

    def __len__(self):
        return 0


class Lazy(dict):
    def __missing__(self, key):
        return Path(key).read_text()


def with_a_client(text):
    return with_a_client.db.execute(text)


with_a_client.db = Audited._db
REMOTE, LAZY = Remote(), Lazy()


@pytest.mark.parametrize(
    ("function", "pure"),
    [
        (lambda text: len(text) > limit(), True),
        (lambda text: "a" in map(str.lower, text) or text in RECENT, True),
        (lambda text: text in blocked_words(), False),
        (blocked_words, False),
        (Audited(), False),
        (lambda text: REMOTE[text], False),
        (lambda text: LAZY[text], False),
        (lambda text: RECENT.append(text), False),
        (lambda text: next(NUMBERS), False),
        (with_a_client, False),
    ],
)
def test_io_is_seen_behind_a_wrapper_a_class_or_a_container(function, pure):
    assert (is_pure(function), TOUCHED) == (pure, [])


class Note(BaseModel):
    text: str

    @cached_property
    def known(self):
        TOUCHED.append(self.text)


@dataclass(frozen=True)
class Tenant:
    log: Path


def test_io_through_an_argument_is_not_run(tmp_path):
    def write(path: Path, notes: list[Note]) -> None: ...

    def logged(call, who: Context[Tenant]):
        who.log.write_text(call.name)

    given = {"arguments": {"write": [{"path": tmp_path / "a.py", "notes": [{"text": "a"}]}]}}
    for asks in (lambda path: path.touch(), lambda notes: any(note.known for note in notes)):
        report = passes(agent(tool(write, approval=asks)), **given)
        assert "may do I/O" in " ".join(report.assumptions)
    passes(Guardrail(agent(restart), tools=[logged]), context=Tenant(tmp_path / "log"))
    assert (list(tmp_path.iterdir()), TOUCHED) == ([], [])
    by_name = tool(write, approval=lambda path: path.suffix == ".py")
    passes(agent(by_name), rules=[rule(write)(lambda: Ask())], **given | {"max_failures": 0})


def test_the_constants_of_an_installed_application_are_read(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "an_app.py").write_text("def limit(): return 77\ndef over(n): return n > limit()")
    monkeypatch.syspath_prepend(folder)
    assert 77 in named_by([__import__("an_app").over])
