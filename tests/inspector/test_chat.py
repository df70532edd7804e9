"""The chain's pane in Chromium. No test here is async."""

import asyncio
import re
import threading

from playwright.sync_api import expect

from clickpen import Answer, Conversation, Memory, Orchestrate, ReAct, ToolReturn
from clickpen.llm import Assistant, Image, Reply
from clickpen.testing import ScriptedModel, calls
from tests.inspector.browsing import button, say, start
from tests.inspector.troubles import Cart, ruled, using
from tests.serve.served import ok

FAMILY = "\N{MAN}\u200d\N{WOMAN}\u200d\N{GIRL}"
SQUARE = b'<svg xmlns="http://www.w3.org/2000/svg" width="12" height="12" onload="top.hit=1"/>'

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


def test_a_queued_message_is_in_view_beside_the_button_that_approves(page, serve):
    client = serve(ruled(7))
    start(client, "a", "Look up order 7")
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(str(client.base_url))
    say(page, "No, leave it")
    queued = page.locator("#outside .user")
    expect(queued).to_contain_text("queued: the model has not seen this")
    expect(queued).to_be_in_viewport(ratio=1)
    expect(button(page, "Approve")).to_be_in_viewport(ratio=1)


def test_each_childs_tokens_are_under_its_own_chain(page, serve):
    finish = threading.Event()

    class Worker(ScriptedModel):
        async def request(self, chain, tools, schema, on_text):
            while not finish.is_set():
                on_text(f"{chain[-1].text} ")
                await asyncio.sleep(0.05)
            return Reply(Assistant("Done."))

    planner = ScriptedModel('{"value": ["cats", "dogs"]}', "Both.")
    client = serve(Orchestrate(planner, Answer(Worker())))
    ok(client.post("runs", json={"id": "a", "input": "Pets"}), 201)
    page.goto(str(client.base_url))
    received = page.locator("#chains option", has_text=": as the model received it")
    expect(received).to_have_count(2)
    for topic, title in zip(("cats", "dogs"), received.all_text_contents(), strict=True):
        page.get_by_label("Which chain").select_option(label=title)
        expect(page.locator("#chain .user p")).to_have_text(topic)
        expect(page.locator("#progress p")).to_have_text([re.compile(f"^({topic} )+$")])
    finish.set()
    expect(page.locator("#chain .assistant p")).to_have_text("Both.")


def test_an_image_and_the_memory_are_drawn(page, serve):
    def screenshot(cart: Memory[Cart]) -> ToolReturn:
        """Take a picture."""
        return ToolReturn("taken", (Image(SQUARE, "image/svg+xml", "square.svg"),), Cart(3))

    client = serve(using(screenshot, calls(("screenshot", {})), "A square."))
    start(client, "a", "Look")
    page.goto(str(client.base_url))
    expect(page.get_by_role("img", name="square.svg")).to_have_js_property("naturalWidth", 12)
    page.get_by_text("Memory: Cart").click()
    expect(page.locator("#chain-about")).to_contain_text("items: 3")
    assert page.evaluate("window.hit") is None
