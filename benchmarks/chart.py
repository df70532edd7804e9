"""`python -m benchmarks.chart FILE`: write the chart and the table of docs/benchmarks.md.

The file has the workloads' `--json` lines. Of two for one workload and size, the later counts.
"""

import argparse
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from pathlib import Path

from benchmarks.goals import Results, shown, table
from benchmarks.timing import Figures

DOCS = Path(__file__).parent.parent / "docs"

_SIZES = {"react": "turns", "react_http": "turns", "crowd": "agents", "durable": "steps"}
_PANELS = (
    ("CPU a step", "steps", "cpu_us"),
    ("CPU to import", "imports", "cpu_ms"),
    ("CPU of an agent's 100 turns", "react 100", "cpu_ms"),
    ("CPU of 100 turns over HTTP", "react_http 100", "cpu_ms"),
    ("CPU of 1,000 agents at once", "crowd 1000", "cpu_s"),
    ("Memory of 1,000 agents at once", "crowd 1000", "peak_above_baseline_mib"),
    ("Stored steps (more is better)", "durable 1000", "steps_per_s"),
    ("Memory of an idle machine", "idle", "bytes_each"),
)
# An image cannot know its page's theme, so each colour stands out from both white and near black.
_TEXT, _OURS, _THEIRS = "#747c87", "#2f7de1", "#8b949e"
_PANEL, _NAME, _BAR, _ROW = 440, 135, 195, 20  # in pixels
_TABLE = re.compile(r"^\| Workload \| clickpen \|.*(?:\n\|.*)*", re.MULTILINE)


def read(lines: Iterable[str]) -> Results:
    results = {}
    for figures in map(json.loads, filter(str.strip, lines)):
        ours = figures["clickpen"]
        size = _SIZES.get(ours["workload"])
        results[ours["workload"] + (f" {ours[size]}" if size else "")] = figures
    return results


def chart(results: Results) -> str:
    shapes, top = list[str](), 0
    for pair in zip(_PANELS[::2], _PANELS[1::2], strict=True):
        for left, (title, command, key) in zip((0, _PANEL), pair, strict=True):
            panel = _panel(title, results[command], key)
            shapes += f'<g transform="translate({left} {top})">', *panel, "</g>"
        top += _ROW * (max(len(results[command]) for _, command, _ in pair) + 2)
    size = f'width="{2 * _PANEL}" height="{top}" viewBox="0 0 {2 * _PANEL} {top}"'
    style = f'font-family="system-ui, sans-serif" font-size="13" fill="{_TEXT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style} role="img">'
    return "\n".join([head, "<title>clickpen beside its peers</title>", *shapes, "</svg>\n"])


def _panel(title: str, figures: Mapping[str, Figures], key: str) -> Iterator[str]:
    """Bars from zero on a linear scale, the best first."""
    yield f'<text x="4" y="16" font-size="14" font-weight="bold">{escape(title)}</text>'
    bars = sorted(((f[key], name) for name, f in figures.items()), reverse=key == "steps_per_s")
    for row, (value, name) in enumerate(bars, 1):
        y, width = 18 + row * _ROW, max(1, round(_BAR * value / max(bars)[0]))
        fill = _OURS if name == "clickpen" else _THEIRS
        style = f' fill="{_OURS}" font-weight="bold"' if name == "clickpen" else ""
        yield f'<text x="{_NAME - 6}" y="{y}" text-anchor="end"{style}>{escape(name)}</text>'
        yield f'<rect x="{_NAME}" y="{y - 11}" width="{width}" height="13" fill="{fill}"/>'
        yield f'<text x="{_NAME + width + 6}" y="{y}"{style}>{shown(key, value)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("file", type=Path)
    try:
        results = read(parser.parse_args().file.read_text("utf-8-sig").splitlines())
        picture, rows = chart(results), table(results)
    except KeyError as error:
        parser.error(f"the file lacks {error}: docs/benchmarks.md lists the commands")
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the lines of --json: {error}")
    page, found = _TABLE.subn(rows, (DOCS / "benchmarks.md").read_text("utf-8"))
    if found != 1:
        parser.error("docs/benchmarks.md must have one table that begins | Workload | clickpen |")
    (DOCS / "benchmarks.md").write_text(page, "utf-8")
    (DOCS / "benchmarks.svg").write_text(picture, "utf-8")


if __name__ == "__main__":
    main()
