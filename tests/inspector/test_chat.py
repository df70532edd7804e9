"""The chain's pane in Chromium. No test here is async."""

import asyncio
import threading

from playwright.sync_api import expect

from clickpen import Conversation, ReAct
from clickpen.llm import Assistant, Reply
from clickpen.testing import ScriptedModel
from tests.inspector.browsing import say, start

FAMILY = "\N{MAN}\u200d\N{WOMAN}\u200d\N{GIRL}"

# Records the length of each text that is replaced, which a browser must then lay out.
COUNT_DRAWN = """() => {
  window.drawn = [];
  const count = ({addedNodes}) => addedNodes.forEach((node) => {
    if (node.nodeType === Node.TEXT_NODE) drawn.push(node.length);
  });
  const observer = new MutationObserver((changes) => changes.forEach(count));
  observer.observe(progress, {subtree: true, childList: true});
}"""


async def until(event):
    while not event.is_set():
        await asyncio.sleep(0.01)


def test_a_long_streamed_answer_is_whole_and_only_its_end_is_drawn_again(page, serve):
    tokens = [*["word " * 20] * 100, *["a line\n" * 5] * 100, *[FAMILY * 20] * 100]
    answer, go_on, finish = "".join(tokens), threading.Event(), threading.Event()

    class Long(ScriptedModel):
        async def request(self, chain, tools, schema, on_text):
            await until(go_on)
            for token in tokens:
                on_text(token)
                await asyncio.sleep(0.001)
            await until(finish)
            return Reply(Assistant(answer))

    client = serve(Conversation(ReAct(Long())))
    start(client, "a")
    page.goto(str(client.base_url))
    say(page, "Go")
    expect(page.locator("#chain .user")).to_contain_text("Go")
    page.evaluate(COUNT_DRAWN)
    go_on.set()
    expect(page.locator("#progress p")).to_have_js_property("textContent", answer)
    drawn = page.evaluate("drawn")
    assert 0 < max(drawn) <= 1000 and len(drawn) < len(tokens)
    assert page.evaluate("talk.scrollHeight - talk.scrollTop - talk.clientHeight") < 40
    finish.set()
    expect(page.locator("#chain .assistant p")).to_have_js_property("textContent", answer)
    blocks = page.locator("#chain .assistant .block").all_text_contents()
    assert all(block.endswith((" ", "\n", FAMILY)) and len(block) <= 1000 for block in blocks)
