"""The names, signatures, flags and routes of every release still exist."""

from pathlib import Path

import pytest

from tests.released import interface
from tests.released.v0_1.cases import machine
from tests.test_api import listing

SERVED = "react-formatting", "conversation-queued", "supervisor-running", "server-idle", "table"


def released(name):
    paths = list(Path(__file__).parent.glob(f"*/data/{name}"))
    assert paths
    return [line for path in paths for line in path.read_text("utf-8").splitlines()]


def test_released_calls_still_fit_the_api():
    current = {line.partition("(")[0]: line for line in listing().splitlines()}
    broken = {}
    for line in released("api.txt"):
        now = current.get(line.partition("(")[0])
        if now is None or not interface.accepts_same_calls(line, now):
            broken[line] = now
    assert broken == {}


@pytest.mark.parametrize(
    ("old", "new", "fits"),
    [
        ("f(a, *, b=, c=)", "f(a=, d=, *, c=, e=, b=)", True),
        ("f(a, /, *, b)", "f(a, b)", True),
        ("f", "f(a=)", True),
        ("f", "f(a)", False),
        ("f(a=)", "f", False),
        ("f(a=)", "f(a)", False),
        ("f(a, b)", "f(b, a)", False),
        ("f(a)", "f(*, a)", False),
        ("f(a)", "f(a, /)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(*, a=)", "f(*, b=)", False),
        ("f(*rest)", "f(a=, *rest)", False),
        ("f(*rest)", "f()", False),
        ("f(**options)", "f()", False),
    ],
)
def test_a_signature_may_only_accept_more(old, new, fits):
    assert interface.accepts_same_calls(old, new) == fits


def test_released_commands_and_flags_exist():
    current = set(interface.command_line())
    current |= {line.removesuffix(" (optional)") for line in current}
    assert set(released("cli.txt")) - current == set()


def test_released_routes_and_schemas_exist():
    current = interface.http({id: machine(id) for id in SERVED})
    assert set(released("http.txt")) - set(current) == set()
