"""In a real IPython kernel, whose event loop is running already."""

import pytest
from jupyter_client.manager import start_new_kernel

from clickpen import ReAct, diagram
from clickpen.testing import ScriptedModel

IMPORTS = "from clickpen import *\nfrom clickpen.testing import ScriptedModel, calls"
COUNTER = """
from dataclasses import dataclass

@dataclass(frozen=True)
class Add(Request[int]):
    amount: int

class Counter(Machine[None, int, None]):
    accepts = Add

    def init(self, input):
        return goto(self.counting, data=0)

    @state
    def counting(self, event, total):
        total += event.message.amount
        return keep(reply(event.message, total), data=total)
"""


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs a cell, and gives what it shows, by media type."""
    folder = tmp_path_factory.mktemp("notebook")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        patch.setenv("JUPYTER_DATA_DIR", str(folder))  # so the kernel is this Python's
        manager, client = start_new_kernel(cwd=folder)

    def execute(code):
        seen = []
        client.execute_interactive(code, timeout=60, output_hook=seen.append)
        assert [m["content"] for m in seen if m["msg_type"] in ("error", "stream")] == []
        return next((m["content"]["data"] for m in seen if m["msg_type"] == "execute_result"), {})

    try:
        execute(IMPORTS)
        yield execute
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_run_is_awaited_and_a_machine_shows_its_diagram(cell):
    cell("def double(n: int) -> int:\n    return 2 * n")
    cell("model = ScriptedModel(calls(('double', {'n': 21})), lambda chain: chain[-1].text)")
    shown = cell("agent = ReAct(model, tools=[double])\nagent")
    assert shown["text/vnd.mermaid"] == diagram(ReAct(ScriptedModel()))
    assert shown["text/markdown"] == f"```mermaid\n{shown['text/vnd.mermaid']}```"
    assert cell("await run(agent, 'Go', store='runs.db')") == {"text/plain": "'42'"}


def test_run_lives_across_cells_and_goes_on_when_its_class_is_defined_again(cell):
    cell("runtime = await Runtime(store='runs.db').__aenter__()")
    cell(COUNTER + "ref = await runtime.spawn(Counter(), id='c')")
    assert cell("await ref.call(Add(2))")["text/plain"] == "2"
    cell("await runtime.__aexit__()")
    assert "Counter" in cell(COUNTER + "Counter")["text/plain"]
    cell(
        "async with Runtime(store='runs.db') as runtime:\n"
        "    total = await (await runtime.get('c', Counter())).call(Add(3))"
    )
    assert cell("total")["text/plain"] == "5"
