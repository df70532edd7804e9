import asyncio
import json

from clickpen import Runtime
from tests.cli.command import clickpen
from tests.stores import everything

APP = """
from dataclasses import dataclass
from clickpen import Machine, goto, keep, state

@dataclass(frozen=True)
class Cart:
    {field}: int = 0

class Shop(Machine[None, Cart, None]):
    accepts = str

    def init(self, input):
        return goto(self.open, data=Cart(1))

    @state
    def open(self, event, data):
        return keep()

class Other(Shop): ...
"""


def test_preflight_names_the_runs_that_new_code_cannot_open_and_writes_nothing(tmp_path):
    def preflight(*arguments):
        done = clickpen("preflight", *arguments, "--json", cwd=tmp_path)
        return done.returncode, json.loads(done.stdout)["output"]

    for name, field in ("old", "items"), ("new", "things"):
        (tmp_path / f"{name}.py").write_text(APP.format(field=field))
    old = {}
    exec(APP.format(field="items"), old)
    asyncio.run(start(store := str(tmp_path / "runs.db"), old["Shop"](), old["Other"]()))
    before = everything(store)
    assert preflight("old.py:Shop", "--ignore", "Other") == (0, [])
    code, (other, shop) = preflight("new.py:Shop")
    reason = "Cart.items is stored, but is no longer a field"
    assert (code, shop) == (1, {"id": "r0", "machine": "Shop", "reason": reason})
    assert "no machine here is called Other" in other["reason"]
    assert everything(store) == before


async def start(store, *machines):
    async with Runtime(store=store) as runtime:
        for number, machine in enumerate(machines):
            await runtime.spawn(machine, id=f"r{number}")
