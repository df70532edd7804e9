"""mypy --strict passes users' correct code, and flags each line marked `# wrong` and no other."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.test_docs import PAGES, code_of

MACHINE = """
from dataclasses import dataclass
from typing import assert_type
from clickpen import *

@dataclass(frozen=True)
class Cart:
    items: int = 0

@dataclass(frozen=True)
class Count(Request[int]): ...

class Shop(Machine[str, Cart, float, bytes]):
    accepts = Count | str
    name: str

    def init(self, input: str) -> Next[Cart]:
        assert_type(self.context, bytes)
        return goto(self.open, task(self.fetch, 1, timeout=5), data=Cart())

    async def fetch(self, page: int) -> str:
        return ""

    @state
    def open(self, event: Event, data: Cart) -> Next[Cart]:
        match event:
            case Call(Count() as count):
                return keep(reply(count, data.items))
        return self.stop(1.5)
"""


def in_a_state(line):
    return f"""
class Wrong(Shop):
    agent: ReAct

    @state
    def more(self, event: Event, data: Cart) -> Next[Cart]:
        {line}  # wrong
"""


def in_a_caller(*lines):
    body = textwrap.indent("\n".join(lines), "    ")
    return f"async def use(runtime: Runtime, ref: Ref[float], agent: ReAct) -> None:\n{body}\n"


CASES = {
    "correct": in_a_caller(
        "shop = await runtime.spawn(Shop('a'), 'input')",
        "assert_type(await shop.call(Count()), int)",
        "assert_type(await shop.result(), float)",
        "assert_type(await run(Shop('a'), 'input'), float)",
        "assert_type(await run(agent, 'Hi'), str)",
        "assert_type(run_sync(agent, Chain()), str)",
        "assert_type(await run(agent, 'Hi', full=True), Outcome[str])",
        "assert_type(await run(ReAct(output=Cart), 'Hi'), Cart)",
        "assert_type(await run(Answer(output=list[int]), 'Hi'), list[int])",
        "cart: Cart = await run(Budget(Guardrail(Reflect(Answer(output=Cart)))), 'Hi')",
        "assert_type(await load_model().ask('Hi', Cart | int), tuple[Cart | int, Chain])",
        "assert_type(await run(Budget(Guardrail(Reflect(ReAct(output=Cart)))), 'Hi'), Cart)",
        "assert_type(await run(Guardrail(Shop('a')), 'Hi', full=True), Outcome[float])",
        "assert_type(run_sync(Notify(Budget(agent), print), 'Hi'), str)",
        "await runtime.spawn(Budget(Conversation(Guardrail(agent))))",
        "diagram(Guardrail(agent).flow)",
        "flows: list[Budget] = [Budget(agent), Budget(Shop('a'))]",
        "assert_type(await load_model().ask('Hi'), tuple[str, Chain])",
        "await run(Guardrail(Router({'a': Shop('a'), 'b': agent}, len, fallback='a')), 'Hi')",
    ),
    "data_in_goto": in_a_state("return goto(self.open, data=3)"),
    "data_in_keep": in_a_state("return keep(data='three')"),
    "data_in_stop": in_a_state("return self.stop(1.0, data=3)"),
    "misspelt_state": in_a_state("return goto(self.opne)"),
    "reply": in_a_state("return keep(reply(Count(), 'three'))"),
    "result": in_a_state("return self.stop('three')"),
    "task_argument": in_a_state("return keep(task(self.fetch, 'one'))"),
    "delegates_input": in_a_state("return keep(delegate(self.agent, 1))"),
    "bare_action": in_a_state("return postpone()"),
    "state_with_other_data": """
class Wrong(Shop):
    @state
    def more(self, event: Event, data: int) -> Next[int]:
        return None

    def go(self) -> Next[Cart]:
        return goto(self.more)  # wrong
""",
    "use_of_reply": in_a_caller("(await ref.call(Count())).upper()  # wrong"),
    "use_of_result": in_a_caller("(await ref.result()).upper()  # wrong"),
    "use_of_output": in_a_caller("(await run(agent, 'Hi')).chain  # wrong"),
    "output_through_a_wrapper": in_a_caller("(await run(Budget(agent), 'Hi')).chain  # wrong"),
    "input": in_a_caller("await run(Shop('a'), 1)  # wrong"),
    "missing_input": in_a_caller("await runtime.spawn(Shop('a'))  # wrong"),
    "configuration": in_a_caller("Shop(1)  # wrong", "Shop('a').name = 'b'  # wrong"),
    "tool": """
@tool(idempotent=True)
def count(cart: Context[Cart]) -> int:
    return cart.items

count(3)  # wrong
""",
}
TABLE = """
from enum import Enum
from typing import assert_type
from clickpen import Runtime, Table, delegate
S = Enum("S", "A B")
E = Enum("E", "X Y")
table = Table({(S.A, E.X): S.B, (S.B, E.Y): S.A}, initial=S.A)
assert_type(table, Table[S, E])
assert_type(table.initial, S)
assert_type(table.dead_ends, tuple[S, ...])
assert_type(table.start().transition(E.X), S)
assert_type(table.start(S.B).allowed, tuple[E, ...])
table.start().transition(S.A)  # wrong
table.start(E.X)  # wrong
table.start().state = S.A  # wrong
Table({("a", "x"): "b"}, initial="a")  # wrong
delegate(table, None)
async def main(runtime: Runtime) -> None:
    await runtime.spawn(table)
    await runtime.spawn(table, S.B)
    await runtime.spawn(table, "b")  # wrong
"""

STATELESS = """
from typing import assert_type
from pydantic import BaseModel
from clickpen import Runtime
from clickpen.stateless import *

class Order(BaseModel):
    cents: int = 0

@action(idempotent=True)
def add(price: int, order: State[Order]) -> dict[str, int]:
    return {"cents": order.cents + price}

def close() -> Stop:
    return Stop()

class Clerk(Agent[Order], actions=[add, close], runner=one): ...
class Odd(Agent[int]): ...  # wrong
class Odder(Agent[Order], runner=add): ...  # wrong

async def use(runtime: Runtime) -> None:
    clerk = Clerk().register(add, [close]).set({"cents": 1}).plan([(add, {"price": 1}), close])
    assert_type(await clerk.run(timeout=1), tuple[Clerk, tuple[Directive, ...]])
    assert_type((await clerk.cmd("add", {"price": 1}, retry=True))[0].validate(), Order)
    assert_type(await (await runtime.spawn(Server(clerk))).result(), Clerk)
    ref = await runtime.spawn(Server(clerk), Clerk())
    assert_type((await ref.call(Command(close))).dirty, bool)
    add("one", Order())  # wrong
    clerk.state["cents"] = 1  # wrong
    clerk.dirty = False  # wrong
    await clerk.run(retries=1)  # wrong
    Command(close, timeout="long")  # wrong
    Server(Clerk)  # wrong
"""

FILES = {name: MACHINE + case for name, case in CASES.items()}
FILES |= {"table": TABLE, "stateless": STATELESS}
FILES |= {f"page_{page.stem.lower()}": code_of(page) for page in PAGES if code_of(page)}

# No file uses a type of these libraries, and reading them would take most of the time.
CONFIG = """
[mypy]
num_workers = 0
[mypy-pydantic_ai.*]
follow_imports = skip
[mypy-IPython.*,anthropic.*,huggingface_hub.*,numpy.*,prompt_toolkit.*,rich.*,temporalio.*,typer.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Run outside the project, so that the types come from the installed package."""
    folder = tmp_path_factory.mktemp("typing")
    for name, text in FILES.items():
        (folder / f"user_{name}.py").write_text(text, "utf-8")
    (folder / "mypy.ini").write_text(CONFIG, "utf-8")
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", os.devnull, "."]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", FILES)
def test_mypy_flags_exactly_the_wrong_lines(name, report):
    errors = re.findall(rf"^user_{name}\.py:(\d+): error: (.*)", report, re.M)
    wrong = {n for n, line in enumerate(FILES[name].split("\n"), 1) if line.endswith("# wrong")}
    assert {int(number) for number, _ in errors} == wrong, errors
