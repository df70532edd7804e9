"""The page in Chromium. No test here is async: Playwright's own loop runs in this thread."""

import asyncio
import enum
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks import inspector as benchmark
from clickpen import Conversation, ReAct, Table, Team, tool
from clickpen.flows import question_tool
from clickpen.llm import Assistant, Price, Reply, ToolResult, Usage, stream_reasoning
from clickpen.testing import ScriptedModel, calls
from tests.cli.command import posix, started
from tests.inspector.browsing import HOSTILE, address, at_step, button, lit, loaded, say, start
from tests.serve.served import TOKEN, Till, add, chat, echo, ok
from tests.stores import sql

HERE = Path(__file__).parent


@posix
def test_chat_then_kill_the_server_start_it_again_and_approve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SHOP_DB", raising=False)
    chain, waits = page.locator("#chain"), page.get_by_label("Approval of refund")
    with started("serve", f"{HERE / 'desk.py'}:desk", "--port", 0) as server:
        page.goto(url := address(server))
        expect(page.locator("#empty")).to_contain_text("There are no runs yet")
        button(page, "New run").click()
        page.get_by_label("Id", exact=True).fill("ada")
        button(page, "Start").click()
        expect(lit(page)).to_have_text(["idle"])
        say(page, "Hello")
        expect(chain).to_contain_text("How can I help?")
        say(page, "Please refund order 1042")
        expect(waits).to_contain_text("it is above $100")
        nested = ["working", "answering", "working", "spending", "working", "approving"]
        expect(lit(page)).to_have_text(nested)
        expect(page.locator("#runs")).to_contain_text("refund waits for approval")
        server.kill()
        server.wait()
    button(page, "Approve").click()
    expect(waits).to_contain_text("The server could not be reached")
    with started("serve", f"{HERE / 'desk.py'}:desk", "--port", url.rpartition(":")[2]) as server:
        address(server)
        button(page, "Approve").click()
        expect(chain).to_contain_text("All set. Refunded $249.00 on order 1042.")
        expect(lit(page)).to_have_text(["idle"])
        expect(waits).to_have_count(0)
    assert sql("shop.db", "SELECT order_id, cents FROM refunds") == [(1042, 24900)]


def test_hostile_text_stays_text_and_nothing_comes_from_elsewhere(page, serve):
    @tool(approval=lambda text: HOSTILE)
    def post(text: str) -> str:
        """Post a text."""
        raise ValueError(text)

    model = ScriptedModel(calls(("post", {"text": HOSTILE + "\u202e"})), HOSTILE)
    odd, cause = enum.Enum("Odd", [HOSTILE[-30:], "other"]), enum.Enum("Cause", [HOSTILE[:30]])
    table = Table({(odd(1), cause(1)): odd(2)}, initial=odd(1))
    talk = Conversation(ReAct(model, tools=[post], system=HOSTILE))
    client, requested, id = serve({HOSTILE: talk, "table": table}), [], "<b id=hit>&amp;"
    start(client, "table", machine="table")
    start(client, id, HOSTILE, machine=HOSTILE)
    page.on("request", lambda request: requested.append(request.url))
    page.goto(str(client.base_url).rstrip("/"))

    expect(page.locator("#title")).to_have_text(id)
    expect(page.locator(".approval .why")).to_have_text(HOSTILE)
    expect(page.locator(".approval pre")).to_contain_text(r'</script>\u202e"')
    button(page, "Approve").click()
    expect(page.locator("#chain :is(.system, .user, .assistant) p")).to_have_text([HOSTILE] * 3)
    for part in ("#chain .error", "#timeline", "#step", "#data", "#facts", "#runs"):
        expect(page.locator(part)).to_contain_text(HOSTILE)
    elements = page.locator("body :is(img, script, #hit)")
    expect(elements).to_have_count(1)  # the logo

    page.locator("#runs").get_by_text("table", exact=True).click()
    expect(lit(page)).to_have_text([HOSTILE[-30:]])
    expect(page.locator(".edge text")).to_have_text([HOSTILE[:30]])
    button(page, "Send").click()
    expect(lit(page)).to_have_text(["other"])
    expect(elements).to_have_count(1)
    assert page.evaluate("window.hit") is None
    assert [url for url in requested[1:] if not url.startswith(str(client.base_url))] == []


def test_edit_deny_and_fork(page, serve):
    def decide(chain):
        return echo(chain) if isinstance(chain[-1], ToolResult) else calls(("refund", {"order": 1}))

    client = serve(chat(*[decide] * 9))
    asked = start(client, "a", "Refund it")["step"]
    page.goto(str(client.base_url))
    button(page, "Edit").click()
    page.get_by_label("Arguments").fill('{"order": ')
    button(page, "Approve as edited").click()
    expect(page.locator("#approvals")).to_contain_text("That is not JSON")
    page.get_by_label("Arguments").fill(f'{{"order": {2**53 + 1}}}')
    button(page, "Approve as edited").click()
    expect(page.locator("#chain .assistant").last).to_contain_text(f"paid {2**53 + 1}")

    page.get_by_label("Step", exact=True).fill(str(asked))
    page.keyboard.press("Enter")
    at_step(page, asked)
    button(page, "Fork from this step").click()
    button(page, "Fork").click()
    expect(page.locator("#timeline")).to_contain_text(f"Forked from a at step {asked}")
    page.get_by_label("Reason", exact=True).fill("it works")
    button(page, "Deny").click()
    expect(page.locator("#chain .assistant").last).to_contain_text("it works")

    button(page, "Stop run").click()
    button(page, "Stop").click()
    expect(page.locator("#badge")).to_have_text("stopped")
    assert ok(client.get("runs/a"))["status"] == "idle"


def test_double_click_decides_on_one_approval_only(page, serve):
    client = serve(chat(calls(("refund", {"order": 1}), ("refund", {"order": 2}))))
    start(client, "a", "Refund both")
    page.goto(str(client.base_url))
    loaded(page)
    place = button(page, "Approve").last.bounding_box()
    page.mouse.click(place["x"] + 5, place["y"] + 5)
    expect(button(page, "Approve")).to_have_count(1)
    assert button(page, "Approve").bounding_box() == place  # the other has moved under the pointer
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(button(page, "Approve")).to_be_enabled()
    assert len(ok(client.get("runs/a"))["approvals"]) == 1


def test_keys_alone_move_through_long_lists_and_send_an_event(page, serve):
    client = serve(Till())
    start(client, "other")
    start(client, "long")
    for _ in range(104):
        ok(client.post("runs/long/cast", json=add(1)), 202)
    page.goto(str(client.base_url))
    at_step(page, 105)
    assert page.locator("#timeline .row").count() < 30
    page.get_by_label("Step", exact=True).fill("4")  # a new step must not replace what is typed
    ok(client.post("runs/long/cast", json=add(1)), 202)
    at_step(page, 106)
    page.keyboard.type("2")
    page.keyboard.press("Enter")
    at_step(page, 42)
    for key in ("Escape", "l", "k"):
        page.keyboard.press(key)
    page.keyboard.press("k")
    at_step(page, 104)
    expect(page.locator("#step del, #step ins")).to_have_text(["102", "103"])
    expect(page).to_have_url(re.compile("#run=long&step=104$"))
    page.reload()
    at_step(page, 104)
    page.locator("#timeline").press("Home")
    page.keyboard.press("ArrowDown")
    at_step(page, 2)

    for key in ("/", "o", "t", "h", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#title")).to_have_text("other")
    expect(page.locator("#runs .row")).to_have_count(1)
    expect(page.locator("#run")).not_to_have_attribute("inert", "")
    for key in ("m", "Tab", "Home", "Shift+Tab", "Control+a"):  # the first type, which is Add
        page.keyboard.press(key)
    page.keyboard.type('{"amount": "x"}')
    page.keyboard.press("Control+Enter")
    expect(page.locator("#reply")).to_contain_text("the message is not a valid Add: amount")
    page.keyboard.press("Control+a")
    page.keyboard.type('{"amount": 7}')
    page.keyboard.press("Control+Enter")
    expect(page.locator("#reply")).to_contain_text('"total": 7')
    at_step(page, 2)

    page.keyboard.press("Escape")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.keyboard.press("t")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 21, 26)")


def test_with_a_token_it_shows_a_reply_as_it_is_written_and_opens_flows(page, serve):
    go_on = threading.Event()

    class Slow(ScriptedModel):
        async def request(self, chain, tools, schema, on_text):
            while not go_on.is_set():
                on_text("la ")
                await asyncio.sleep(0.02)
            return Reply(Assistant("Finished."), Usage(1, 1200, 34))

    client = serve(Conversation(ReAct(Slow())), token=TOKEN)
    client.headers["Authorization"] = f"Bearer {TOKEN}"
    start(client, "a")
    page.goto(str(client.base_url).replace("//", f"//mo:{TOKEN}@"))
    flow = button(page, "flow: ReAct")
    flow.press("Enter")
    expect(page.get_by_role("group", name="reasoning")).to_be_visible()
    expect(flow).to_be_focused()
    say(page, "Sing")
    expect(page.locator("#progress")).to_contain_text("la la la")
    expect(lit(page)).to_have_text(["working", "reasoning"])
    expect(page.locator("#chains option:checked")).to_have_text("As the model received it")
    say(page, "And again")
    expect(page.get_by_label("Under way")).to_contain_text(re.compile("postponed.*And again"))
    go_on.set()
    expect(page.locator("#facts")).to_contain_text("2,400 in, 68 out")
    expect(page.locator("#progress")).to_be_empty()
    flow.click()
    expect(page.get_by_role("group", name="reasoning")).to_have_count(0)


@posix
def test_finding_of_the_explorer_opens_as_a_run(page):
    target = f"{HERE.parents[1] / 'examples/find_a_race.py'}:buggy"
    with started("check", target, "--inspect", "--port", 0) as process:
        page.goto(address(process))
        expect(page.locator("#failure")).to_contain_text("cancelled_orders_cost_nothing is broken")
        expect(page.locator("#timeline b")).to_have_text(
            ["the run starts", "someone sends 'cancel'", "the task restock succeeds"]
        )
        page.get_by_role("option", name="someone sends").click()
        expect(page.get_by_label("Under way").locator("b")).to_have_text(["charge", "restock"])
        expect(lit(page)).to_have_text(["cancelling"])
        expect(page.locator("#fork:visible, #composer:visible, #new:visible")).to_have_count(0)
        process.send_signal(signal.SIGINT)
        report, _ = process.communicate()
    assert (process.returncode, "As a test:" in report) == (1, True)


@pytest.mark.benchmark
def test_benchmark_reaches_the_last_run_and_the_middle_step_through_inspect(page, tmp_path):
    with ThreadPoolExecutor() as pool:
        steps = pool.submit(asyncio.run, benchmark._fill(str(tmp_path / "runs.db"), 20)).result()
    with benchmark._server(str(tmp_path / "runs.db")) as url:
        benchmark._visit(page, url, 20, steps)
        at_step(page, 10)
        expect(page.locator("#facts")).to_contain_text("requests5")


def test_reasoning_shows_apart_from_the_reply_and_the_cost_follows(page, serve):
    go_on = threading.Event()

    class Slow(ScriptedModel):
        async def request(self, chain, tools, schema, on_text):
            while not go_on.is_set():
                stream_reasoning("hm ")
                on_text("la ")
                await asyncio.sleep(0.02)
            return Reply(Assistant("Finished."), Usage(1, 1200, 34))

    client = serve(Conversation(ReAct(Slow(price=Price(1, 0)))))
    start(client, "a")
    page.goto(str(client.base_url))
    say(page, "Sing")
    expect(page.locator("#progress .note")).to_contain_text("hm hm hm")
    expect(page.locator("#progress .assistant")).to_contain_text("la la la")
    go_on.set()
    expect(page.locator("#facts")).to_contain_text("$0.0012")
    expect(page.locator("#timeline")).to_contain_text("1,234 tokens, $0.0012")
    expect(page.locator("#progress")).to_be_empty()


def test_answer_a_teams_questions_and_see_its_handoffs(page, serve):
    choose = calls(("choose", {"question": HOSTILE, "choices": ["staging", "production"]}))
    tools = [question_tool("choose", choices=True), question_tool("count", answer=int)]
    model = ScriptedModel(choose, *[calls(("count", {"question": "How many?"}))] * 2, echo)
    triage = ReAct(ScriptedModel(calls(("transfer_to_ops", {}))))
    agents = {"triage": triage, "ops": ReAct(model, tools=tools)}
    client = serve(Team(agents, {"triage": ["ops"], "ops": ["triage"]}))
    start(client, "a", input="Go")
    page.goto(str(client.base_url))
    expect(page.locator("#runs")).to_contain_text("Asks: ")
    expect(page.get_by_label("Question of choose")).to_contain_text(HOSTILE)
    handoffs = page.locator(".box", has=page.locator("> .title[aria-label=handoffs]"))
    expect(handoffs.locator("> .edge")).to_have_count(2)
    button(page, "staging").click()
    card, box = page.get_by_label("Question of count"), page.get_by_label("Answer", exact=True)
    box.fill("many")
    box.press("Enter")
    expect(card).to_contain_text("not a valid answer")
    box.fill("3")
    button(page, "Answer").click()
    expect(page.locator("#timeline")).to_contain_text("count: 3")
    expect(box).to_have_value("")
    button(page, "Decline").click()
    expect(page.locator("#badge")).to_have_text("done")
    expect(page.locator("#timeline b", has_text="declined")).to_have_count(1)
    assert page.evaluate("window.hit") is None
