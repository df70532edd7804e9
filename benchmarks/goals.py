"""The table of docs/benchmarks.md: each goal, beside the figures that meet or miss it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from benchmarks.timing import Figures

Results: TypeAlias = Mapping[str, Mapping[str, Figures]]  # by command, as in "react 10", and peer

_ASYNC = ("langgraph", "pydantic-graph", "burr", "transitions")
_AGENTS = ("langchain", "pydantic-ai", "openai-agents")
_PEAK = "peak_above_baseline_mib"
_FORMS = {
    "cpu_us": "{:,.1f} µs",
    "cpu_ms": "{:,.1f} ms",
    "cpu_s": "{:,.2f} s",
    _PEAK: "{:,.1f} MiB",
    "steps_per_s": "{:,.0f} steps/s",
    "bytes": "{:,.0f} bytes",
    "bytes_each": "{:,.0f} bytes",
}


def shown(key: str, value: float) -> str:
    return _FORMS[key].format(value)


def table(results: Results) -> str:
    head = ["| Workload | clickpen | Beside | Ratio | Goal |", "|---|--:|---|--:|---|"]
    return "\n".join(head + [f"| {' | '.join(row)} |" for row in _rows(results)])


def _rows(results: Results) -> Iterator[Sequence[str]]:
    def ahead(what: str, command: str, key: str, peers: Sequence[str], goal: float) -> list[str]:
        """Of the best of these peers."""
        ours, more = results[command]["clickpen"][key], key == "steps_per_s"
        theirs, name = (max if more else min)((results[command][n][key], n) for n in peers)
        ratio = ours / theirs if more else theirs / ours
        verdict = _verdict(f"at least {goal:g}×", ratio >= goal) if goal else ""
        said = f"{ratio:.2f}× {'more' if more else 'less'}"
        return [what, shown(key, ours), f"{name}, {shown(key, theirs)}", said, verdict]

    def within(what: str, key: str, ours: float, name: str, base: float, goal: float) -> list[str]:
        ratio = ours / base
        verdict = _verdict(f"at most {goal:g}×", ratio <= goal)
        return [what, shown(key, ours), f"{name}, {shown(key, base)}", f"{ratio:.2f}×", verdict]

    def near(what: str, command: str, key: str, floor: str, goal: float) -> list[str]:
        ours, base = (results[command][name][key] for name in ("clickpen", floor))
        return within(what, key, ours, floor, base, goal)

    yield ahead("`steps`, CPU a step", "steps", "cpu_us", _ASYNC, 5)
    yield near("", "steps", "cpu_us", "transitions-sync", 1)
    for turns in (10, 100):
        yield ahead(f"`react`, CPU of {turns} turns", f"react {turns}", "cpu_ms", _AGENTS, 15)
    long, short = (results[f"react {n}"]["clickpen"]["cpu_ms"] * 1e3 / n for n in (1000, 10))
    yield within("`react`, CPU a turn at 1,000", "cpu_us", long, "at 10 turns", short, 1.5)
    yield ahead("`react_http`, CPU of 100 turns", "react_http 100", "cpu_ms", _AGENTS, 7)
    yield near("", "react_http 100", "cpu_ms", "sdk-post", 1.25)
    for what, key, goal in (("CPU", "cpu_s", 15), ("memory", _PEAK, 8)):
        yield ahead(f"`crowd`, {what} of 1,000 agents", "crowd 1000", key, _AGENTS, goal)
        many, few = (results[f"crowd {n}"]["clickpen"][key] for n in (10_000, 1000))
        yield within(f"`crowd`, {what} of 10,000", key, many, "1,000 agents", few, 12)
    yield ahead("`durable`, 1,000 steps", "durable 1000", "steps_per_s", ["langgraph-delta"], 3)
    yield near("", "durable 1000", "bytes", "sqlite-full", 2)
    yield ahead("`imports`, CPU", "imports", "cpu_ms", ["langgraph", *_AGENTS], 10)
    yield ahead("", "imports", "cpu_ms", ["burr"], 0)
    *idle, _ = ahead("`idle`, a machine", "idle", "bytes_each", ["asyncio-task"], 0)
    yield *idle, _verdict("under 1 KB", results["idle"]["clickpen"]["bytes_each"] < 1000)
    soak = results["soak"]["clickpen"]  # which has figures only if its memory was flat
    first, last = (shown(_PEAK, soak[key]) for key in ("first_mib", "last_mib"))
    what, ratio = f"`soak`, after {soak['steps']:,} steps", soak["last_mib"] / soak["first_mib"]
    yield what, last, f"after a tenth, {first}", f"{ratio:.2f}×", _verdict("flat", ratio < 1.05)


def _verdict(goal: str, met: bool) -> str:
    return f"{goal}: {'met' if met else '**missed**'}"
