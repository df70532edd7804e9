"""mypy --strict passes a user's correct code, and flags each line marked `# wrong`."""

import re
import subprocess
import sys

CODE = """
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


def test_mypy_flags_exactly_the_wrong_lines(tmp_path):
    (tmp_path / "user.py").write_text(CODE, "utf-8")
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    wrong = {n for n, line in enumerate(CODE.split("\n"), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"^user\.py:(\d+): error", report, re.M))) == wrong, report
