"""The time of each contender's usual import, best of several fresh processes.

The interpreter's start is left out. A first process, which is not counted, caches the bytecode.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.processes import peers_python, script
from benchmarks.timing import Figures, compared

SIZE = 5  # processes
STATEMENTS = {
    "clickpen": "from clickpen import ReAct, tool",
    "langgraph": "from langgraph.graph import StateGraph",
    "langchain": "from langchain.agents import create_agent",
    "langchain+openai": (
        "from langchain.agents import create_agent; from langchain_openai import ChatOpenAI"
    ),
    "pydantic-graph": "from pydantic_graph import GraphBuilder",
    "pydantic-ai": "from pydantic_ai import Agent",
    "pydantic-ai+openai": (
        "from pydantic_ai import Agent; from pydantic_ai.models.openai import OpenAIChatModel"
    ),
    "openai-agents": "from agents import Agent, Runner",
    "burr": "from burr.core import ApplicationBuilder",
    "transitions": "from transitions import Machine",
    "openai": "from openai import AsyncOpenAI",
}
PEERS = DEFAULT_PEERS = tuple(STATEMENTS)[1:]

_PROBE = """
import time
cpu, wall = time.process_time(), time.perf_counter()
{statement}
cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
import json, os, sys
assert os.path.exists(sys.modules[{name}.__module__].__cached__), "its bytecode is not cached"
print(json.dumps(dict(cpu=cpu, wall=wall)))
"""


def run(processes: int, peers: Sequence[str]) -> Iterator[Figures]:
    names = ("clickpen", *peers)
    _, *rounds = [{name: _once(name) for name in names} for _ in range(1 + processes)]
    for name in names:
        cpu, wall = (min(each[name][key] for each in rounds) * 1e3 for key in ("cpu", "wall"))
        yield {
            "workload": "imports",
            "peer": name,
            "cpu_ms": round(cpu, 1),
            "wall_ms": round(wall, 1),
        }


def _once(name: str) -> Figures:
    code = _PROBE.format(statement=STATEMENTS[name], name=STATEMENTS[name].split()[-1])
    return script(STATEMENTS[name], sys.executable if name == "clickpen" else peers_python(), code)


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    return compared(figures, "cpu_ms", "CPU")
