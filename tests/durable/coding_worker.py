"""A worker for examples/coding_agent.py: `python -m tests.durable.coding_worker STORE FOLDER ID`.

Its model keeps nothing between requests. It learns its turn from the todo list in the system
prompt, so a run gets to its end only if that memory outlives each summary and each kill.
"""

import asyncio
import json
import re
import sys

from clickpen import Model, Runtime
from clickpen.llm import Assistant, Price, Reply, ToolCall, ToolResult, Usage
from clickpen.runtime.runtime import result_with_approver
from examples.coding_agent import Workspace, coding_agent

TASK, TURNS = "Write two hundred files, one in each turn.", 200
PNG = b"\x89PNG\r\n\x1a\n"


class Programmer(Model):
    async def request(self, chain, tools, schema, on_text):
        return Reply(self.reply(chain, [each.name for each in tools]), Usage(1, 1_000, 100))

    def reply(self, chain, tools):
        if not tools:
            return Assistant("Some files are written.")
        if "research" not in tools:
            if isinstance(chain[-1], ToolResult):
                return Assistant(f"It says: {chain[-1].text[:20]}")
            return Assistant(calls=(ToolCall("r", "read_file", '{"path": "0.txt"}'),))
        assert chain[0].text == TASK
        turn = int(found[1]) if (found := re.search(r"file (\d+)", chain.system)) else 0
        if turn % 25 == 1:
            assert any(file.data == PNG for result in chain[-4:] for file in files_of(result))
        if turn % 50 == 21:
            assert chain[-2].text.startswith("It says: line 0") or chain[-2].error
        if turn == TURNS:
            return Assistant("All are written.")
        wanted = [("write_file", {"path": f"{turn}.txt", "text": f"line {turn}\n" * 30})]
        if turn % 25 == 0:
            wanted.append(("screenshot", {"path": "index.html"}))
        if turn % 50 == 20:
            wanted.append(("research", {"input": "What is in 0.txt?"}))
        if turn % 50 == 30:
            script = f"echo {turn} >> commands; sleep 0.5"
            wanted.append(("run_command", {"command": ["sh", "-c", script]}))
        wanted.append(("set_todo", {"items": [f"write file {turn + 1}"]}))
        made = (ToolCall(f"c{turn}_{name}", name, json.dumps(args)) for name, args in wanted)
        return Assistant(calls=tuple(made))


def files_of(message):
    return getattr(message, "attachments", ())


class WithoutBrowser(Workspace):
    def render(self, path):
        return PNG


agent = coding_agent(Programmer(price=Price(input=10, output=50)), summarize_at=4_000)


def open_runtime(store, **options):
    if not store.startswith("temporal://"):
        return Runtime(store=store, machines=[agent], lease=1, **options)
    from clickpen.temporal import TemporalRuntime

    address, queue = store.removeprefix("temporal://").split("/")
    return TemporalRuntime(address, machines=[agent], task_queue=queue, lease=2, **options)


async def main(store, folder, id):
    async with open_runtime(store, provide={Workspace: WithoutBrowser(folder)}) as runtime:
        ref = await runtime.spawn(agent, TASK, id=id)
        return await result_with_approver(ref, lambda approval: True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
