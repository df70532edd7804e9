"""How long the inspector takes in Chromium, from an action until the page shows its result.

For a streamed answer, the figure is how long the page is busy for each thousand characters.
"""

import asyncio
import contextlib
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from playwright.sync_api import Page, sync_playwright

from benchmarks.timing import Figures
from clickpen import Chain, Conversation, ReAct, Runtime
from clickpen.llm import Assistant, Reply
from clickpen.llm.model import Model, OnText
from clickpen.llm.output import Schema
from clickpen.llm.tools import Tool
from clickpen.testing import ScriptedModel, calls

SIZE = 10_000  # runs in the store, and steps of the longest
PEERS = DEFAULT_PEERS = ("small",)  # a store with a hundredth of the runs and steps
REPEATS = 5
# The tokens of the streamed answers. An answer has ten characters for each run in the store.
TOKENS = {"words": "word ", "lines": "line\n", "emoji": "ab\N{GRINNING FACE}\N{ROCKET}\N{SNOWMAN}"}

# This uses an observer, because Playwright's own waiting polls too seldom to time anything.
_SHOWN = """(selector) => new Promise((resolve) => {
  const look = () => document.querySelector(selector) && requestAnimationFrame(resolve);
  new MutationObserver(look).observe(document, {subtree: true, childList: true, attributes: true});
  look();
})"""


def look_up(page: int) -> str:
    """Read a page of the manual."""
    return f"Page {page}: " + "words " * 30


agent = ReAct(ScriptedModel(), tools=[look_up])  # for the diagram


class Streamer(Model):
    """Answers a message such as "emoji 2000" with that many characters, five each millisecond."""

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: Schema | None, on_text: OnText
    ) -> Reply:
        kind, length = chain.question.split()
        tokens = [TOKENS[kind]] * (int(length) // len(TOKENS[kind]))
        for token in tokens:
            assert on_text
            on_text(token)
            await asyncio.sleep(0.001)
        return Reply(Assistant("".join(tokens)))


streamer = Conversation(ReAct(Streamer()), summarize_at=None)


def run(size: int, peers: Sequence[str]) -> Iterator[Figures]:
    for name, count in {"clickpen": size, **dict.fromkeys(peers, size // 100)}.items():
        with tempfile.TemporaryDirectory() as folder:
            store, runs = f"{folder}/runs.db", max(count, 20)
            steps = asyncio.run(_fill(store, runs))
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                visits = []
                for _ in range(REPEATS):  # Each repeat has a new server, with nothing cached.
                    with _server(store) as url, browser.new_page() as page:
                        visits.append(_visit(page, url, runs, steps))
                streams = {}
                with _server(f"{folder}/streams.db", "serve", "streamer") as url:
                    for kind in TOKENS:
                        with browser.new_page() as page:
                            streams[f"stream_{kind}_ms"] = _stream(page, url, kind, runs * 10)
        medians = {key: round(statistics.median(each[key] for each in visits)) for key in visits[0]}
        sizes = {"runs": runs, "steps": steps, "streamed": runs * 10}
        yield {"workload": "inspector", "peer": name} | sizes | medians | streams


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    large, small = figures["clickpen"], figures["small"]
    for key in [key for key in large if key.endswith("_ms")]:
        peer = "a short answer, per character" if key.startswith("stream") else "the small store"
        yield f"{key[:-3]} takes {large[key] / small[key]:.1f} times as long as in {peer}"


async def _fill(store: str, count: int) -> int:
    """Store one run whose chain grows by a message at each step, and many short runs."""
    lines = [calls(("look_up", {"page": page})) for page in range(count // 2 - 1)]
    long = ReAct(ScriptedModel(*lines, "Done."), tools=[look_up], max_turns=count)
    short, numbers = ReAct(ScriptedModel(*["Hello."] * count)), iter(range(count - 1))

    async def client() -> None:
        for number in numbers:
            await (await runtime.spawn(short, "Hi", id=f"run-{number}")).result()

    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(long, "Read the manual", id="long")).result()
        await asyncio.gather(*(client() for _ in range(50)))
        return (await runtime.store.run("long")).step


@contextlib.contextmanager
def _server(store: str, verb: str = "inspect", machine: str = "agent") -> Iterator[str]:
    arguments = [verb, f"{__file__}:{machine}", "--store", store, "--port", "0"]
    command = [sys.executable, "-m", "clickpen", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            yield re.findall(r"http://\S+", server.stderr.readline())[0]
        finally:
            server.terminate()


def _stream(page: Page, url: str, kind: str, length: int) -> float:
    """Return the page's busy milliseconds for each 1,000 characters, up to the finished answer."""
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy() -> float:
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return float(next(each["value"] for each in metrics if each["name"] == "TaskDuration"))

    runs = f"{url.rstrip('/')}/runs"
    page.request.post(runs, data={"id": kind})
    page.goto(f"{url}#run={kind}")
    page.evaluate(_SHOWN, ".state.here")
    began = busy()
    page.request.post(f"{runs}/{kind}/cast", data={"message": f"{kind} {length}"})
    page.evaluate(_SHOWN, "#chain .assistant")
    page.evaluate(_SHOWN, "#progress:empty")
    page.evaluate("new Promise(requestAnimationFrame)")
    return round((busy() - began) * 1e6 / length, 1)


def _visit(page: Page, url: str, runs: int, steps: int) -> Figures:
    def timed(action: Callable[[], object], *selectors: str) -> float:
        began = time.perf_counter()
        action()
        for selector in selectors:
            page.evaluate(_SHOWN, selector)
        return (time.perf_counter() - began) * 1000

    def at(step: int) -> tuple[str, str]:
        return f"#step[data-number='{step}']", f"#timeline [aria-posinset='{step}']"

    def scroll() -> None:
        page.evaluate("runs.scrollTop = runs.scrollHeight")

    def jump() -> None:
        page.fill("#number", str(steps // 2))
        page.keyboard.press("Escape")

    figures = {
        "load_ms": timed(lambda: page.goto(url, wait_until="commit"), "#runs .row", ".state.here"),
        "last_run_ms": timed(scroll, f"#runs [aria-posinset='{runs}']"),
        "search_ms": timed(lambda: page.fill("#search", "long"), "#runs [aria-setsize='1']"),
        "open_ms": timed(lambda: page.keyboard.press("Enter"), *at(steps)),
    }
    back = (timed(lambda: page.keyboard.press("k"), *at(steps - n)) for n in range(1, 6))
    return figures | {"step_ms": statistics.median(back), "jump_ms": timed(jump, *at(steps // 2))}
