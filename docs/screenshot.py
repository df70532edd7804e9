"""Makes docs/inspector.png: `python docs/screenshot.py`, with Chromium on the PATH.

The runs are real ones of examples/support_desk.py. The model is scripted, and its token counts are
estimates. The fonts are Inter and JetBrains Mono, if they are installed.
"""

import asyncio
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from clickpen import Runtime
from clickpen.llm import Assistant, Reply, Usage
from clickpen.testing import ScriptedModel, calls

DOCS = Path(__file__).resolve().parent
DESK = DOCS.parent / "examples/support_desk.py"


def status(order):
    return calls(("order_status", {"order": order}))


def refund(order, amount):
    return calls(("refund", {"order": order, "amount": amount}))


TALKS = {
    "ticket-4811": {"Hello": ["Hello! How can I help?"]},
    "ticket-4812": {"Refund my milk jug, order 1043": [refund(1043, 18.5), "That is refunded."]},
    "ticket-4813": {"When does 1044 come?": [status(1044), "It is on its way."]},
    "ticket-4814": {"I want my money back for 1042": [refund(1042, 120)]},
    "ticket-4815": {"Status of 1043?": [status(1043), "It was delivered."]},
    "ticket-4816": {"Thanks": ["You are welcome."]},
    "ticket-4817": {
        "Where is order 1042?": [status(1042), "Your espresso machine was delivered."],
        "It leaks. Can I get a refund?": [refund(1042, 249)],
    },
}


def line(said):
    async def reply(chain):
        await asyncio.sleep(0.6)
        message = Assistant(said) if isinstance(said, str) else said
        return Reply(message, Usage(1, 200 + len(str(chain)) // 3, len(str(message)) // 4))

    return reply


async def fill() -> None:
    model = ScriptedModel()
    with model.standing_in():
        names = runpy.run_path(str(DESK))
        async with Runtime(store="runs.db", provide=names["provide"]) as runtime:
            for id, talk in TALKS.items():
                ref = await runtime.spawn(names["desk"], id=id)
                for message, lines in talk.items():
                    model.say(*map(line, lines))
                    await ref.cast(message)
                    while (run := await runtime.store.run(id)).unread or run.status == "running":
                        await asyncio.sleep(0.05)


def shoot(url: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1600, "height": 920})
        page.goto(url)
        expect(page.get_by_role("group", name="approving")).to_have_attribute(
            "aria-current", "true"
        )
        expect(page.locator("#timeline [aria-selected=true]")).to_be_visible()
        page.screenshot(path=DOCS / "inspector.png")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        asyncio.run(fill())
        command = [sys.executable, "-m", "clickpen", "serve", f"{DESK}:desk", "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                shoot(re.search(r"http://\S+", server.stderr.readline())[0])
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
