"""The chart and the table say what the figures do."""

import json
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import chart

pytestmark = pytest.mark.benchmark

KEYS = "cpu_us cpu_ms cpu_s peak_above_baseline_mib steps_per_s bytes bytes_each first_mib last_mib"
PEERS = (
    "langgraph pydantic-graph burr transitions transitions-sync langchain pydantic-ai "
    "openai-agents sdk-post langgraph-delta sqlite-full asyncio-task"
)
COMMANDS = [
    *((name, 1) for name in ("steps", "imports", "idle", "soak")),
    *(("react", turns) for turns in (10, 100, 1000)),
    *[("react_http", 100), ("crowd", 1000), ("crowd", 10_000), ("durable", 1000)],
]


def line(workload, size, **values):
    """Each figure is 10 for clickpen and 100 for a peer, unless it is given."""
    values = {"clickpen": 10} | dict.fromkeys(PEERS.split(), 100) | values
    head = {"workload": workload, "turns": size, "agents": size, "steps": size}
    return json.dumps({name: head | dict.fromkeys(KEYS.split(), v) for name, v in values.items()})


@pytest.fixture
def written(tmp_path, monkeypatch):
    def write(*lines):
        (tmp_path / "figures").write_text("\n".join(lines))
        chart.main()
        return [(tmp_path / f"benchmarks.{kind}").read_text("utf-8") for kind in ("md", "svg")]

    (tmp_path / "benchmarks.md").write_bytes((chart.DOCS / "benchmarks.md").read_bytes())
    monkeypatch.setattr(chart, "DOCS", tmp_path)
    monkeypatch.setattr(sys, "argv", ["chart", str(tmp_path / "figures")])
    return write


def test_a_goal_is_judged_by_the_best_peer_in_the_latest_line(written):
    lines = [line(*command) for command in COMMANDS]
    first, _ = written(*lines)
    assert "| 10.0 µs | burr, 100.0 µs | 10.00× less | at least 5×: met |" in first
    assert "| langgraph-delta, 100 steps/s | 0.10× more | at least 3×: **missed** |" in first
    second, picture = written(*lines, line("steps", 1, transitions=40))
    changed = set(second.splitlines()) - set(first.splitlines())
    assert [row.split(" | ")[2:] for row in changed] == [
        ["transitions, 40.0 µs", "4.00× less", "at least 5×: **missed** |"]
    ]
    bars = ElementTree.fromstring(picture).findall("{*}g[1]/{*}rect")
    assert [int(bar.get("width")) for bar in bars[:3]] == [20, 78, 195]


def test_a_missing_workload_is_named_and_nothing_is_written(written, capsys, tmp_path):
    with pytest.raises(SystemExit):
        written(*(line(*command) for command in COMMANDS[:-1]))
    assert "lacks 'durable 1000'" in capsys.readouterr().err
    assert not (tmp_path / "benchmarks.svg").exists()
