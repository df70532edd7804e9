"""Acting on a run in Chromium: approvals, questions, messages and the dialogs."""

import asyncio
import json
import threading
from typing import Annotated, Literal

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel, Field

from clickpen import Conversation, Guardrail, ReAct, tool
from clickpen.flows import question_tool
from clickpen.llm import Assistant, Price, Reply, Usage
from clickpen.rules import Ask, rule
from clickpen.testing import ScriptedModel, calls
from tests.inspector.browsing import button, say, start
from tests.serve.served import PAINT, REFUND, Till, chat, echo, ok


@tool
def pay(order: int, amount: float) -> str:
    """Pay money back."""
    return f"paid {amount:g}"


@rule(pay)
def within_limit(amount: float) -> Ask | None:
    return Ask("it is above $100") if amount > 100 else None


def payer(orders=1):
    reply = calls(*[("pay", {"order": order, "amount": 249}) for order in range(orders)])
    return Conversation(
        Guardrail(ReAct(ScriptedModel(reply, echo), tools=[pay]), rules=[within_limit])
    )


def slow_chat(go_on, **options):
    class Slow(ScriptedModel):
        async def request(self, chain, tools, schema, on_text):
            while not go_on.is_set():
                await asyncio.sleep(0.01)
            return Reply(Assistant(f"Re: {chain[-1].text}"), Usage(1, 1200, 34))

    return Conversation(ReAct(Slow(**options)))


def field(page, label):
    return page.get_by_label(label, exact=True)


def open_run(page, client, id):
    page.goto(f"{client.base_url}#run={id}")
    expect(page.locator("#title")).to_have_text(id)
    expect(page.locator("#run")).not_to_have_attribute("inert", "")


def waiting(client, id="a"):
    run = ok(client.get(f"runs/{id}", params={"wait": 30}))
    return run["approvals"] or run["questions"]


def test_invalid_edit_is_not_sent_and_nothing_is_lost(page, serve):
    client = serve(payer())
    (approval,) = start(client, "a", "Refund it")["approvals"]
    open_run(page, client, "a")
    card, approve = page.get_by_label("Approval of pay"), button(page, "Approve as edited")
    expect(card.locator(".why")).to_have_text(["The rule within_limit asks: it is above $100"])
    field(page, "Reason").fill("half is fair")
    button(page, "Edit").click()
    for edit, problem in [
        ('{"order": 0, "amount": "$150"}', "amount: Input should be a valid number"),
        ("null", "must be a JSON object"),
        ('{"order": ', "That is not JSON"),
    ]:
        field(page, "Arguments").fill(edit)
        expect(card).to_contain_text(problem)
        expect(approve).to_be_disabled()
        expect(field(page, "Arguments")).to_have_value(edit)
    button(page, "Undo").click()
    expect(card.locator("pre")).to_contain_text('"amount": 249')
    button(page, "Edit").click()
    # A click that comes before the check of what was typed must not get past it.
    approve.evaluate(
        "(button) => { button.closest('section').querySelector('textarea').value = 'null';"
        "button.click(); }"
    )
    expect(card).to_contain_text("must be a JSON object")
    assert waiting(client) == [approval]

    field(page, "Arguments").fill('{"order": 0, "amount": 150}')
    approve.click()
    expect(page.locator("#chain .assistant").last).to_contain_text("half is fair]\npaid 150")


def test_edit_that_only_the_agent_can_check_comes_back_open_with_its_original(page, serve):
    client = serve(payer())
    (approval,) = start(client, "a", "Refund it")["approvals"]
    edit = {"approval": approval["id"], "why": "fair", "arguments": {"order": 0, "amount": "$1"}}
    ok(client.post("runs/a/approve", json=edit))
    assert waiting(client) != [approval]
    open_run(page, client, "a")
    card = page.get_by_label("Approval of pay")
    expect(card.locator(".problem").first).to_contain_text("amount: Input should be a valid number")
    expect(field(page, "Reason")).to_have_value("fair")
    expect(button(page, "Approve as edited")).to_be_disabled()
    assert json.loads(field(page, "Arguments").input_value()) == edit["arguments"]
    button(page, "Undo").click()
    expect(card.locator("pre")).to_contain_text('"amount": 249')
    button(page, "Approve").click()
    expect(page.locator("#chain .assistant").last).to_contain_text("paid 249")


def test_drafts_survive_another_run_another_type_and_a_reload(page, serve):
    reply = calls(("pay", {"order": 1, "amount": 5}), ("count", {"question": "How many?"}))
    tools = [tool(pay, approval=True), question_tool("count", answer=int)]
    client = serve(Conversation(ReAct(ScriptedModel(reply), tools=tools)))
    start(client, "a", "Go")
    start(client, "b")
    open_run(page, client, "a")
    typed = {"Arguments": '{"order": 1', "Reason": "why", "Answer": "12", "Message": "Dear Ada"}
    button(page, "Edit").click()
    for label, text in typed.items():
        field(page, label).fill(text)
    field(page, "Type of message").select_option(label="User")
    field(page, "Message").fill('{"text": "unfinished')
    open_run(page, client, "b")
    expect(field(page, "Message")).to_have_value("")
    open_run(page, client, "a")
    expect(field(page, "Reason")).to_have_value("why")
    page.reload()
    expect(field(page, "Message")).to_have_value('{"text": "unfinished')
    field(page, "Type of message").select_option(label="text")
    for label, text in typed.items():
        expect(field(page, label)).to_have_value(text)
    expect(button(page, "Approve as edited")).to_be_disabled()


def test_messages_are_sent_in_order_while_a_call_waits_and_once_across_a_reload(page, serve):
    client = serve(slow_chat(go_on := threading.Event()))
    start(client, "a")
    open_run(page, client, "a")
    field(page, "How to send").select_option("call")
    say(page, "one")
    say(page, "two")
    expect(page.locator("#reply .waiting q")).to_have_text(["one", "two"])
    page.reload()
    go_on.set()
    expect(page.locator("#reply p")).to_have_text(['Reply: "Re: one"', 'Reply: "Re: two"'])
    chain = ok(client.post("runs/a/call", json={"type": "GetChain"}))["reply"]
    assert [message["text"] for message in chain] == ["one", "Re: one", "two", "Re: two"]


def test_message_whose_response_is_lost_is_kept_and_sent_once(page, serve):
    client = serve(chat(echo, echo))
    start(client, "a")
    open_run(page, client, "a")
    page.route("**/cast", lambda route: (route.fetch(), route.abort()), times=1)
    say(page, "Hello")
    expect(page.locator("#reply")).to_contain_text("HelloThe run may not have this message")
    button(page, "Send again").click()
    expect(page.locator("#reply")).to_be_hidden()
    waiting(client)
    assert len(ok(client.post("runs/a/call", json={"type": "GetChain"}))["reply"]) == 2

    def stop_first(route):
        ok(client.post("runs/a/cancel"))
        route.continue_()

    page.route("**/cast", stop_first)
    say(page, "Too late")
    expect(page.locator("#reply")).to_contain_text("is over")
    expect(button(page, "The run has ended")).to_be_disabled()
    expect(field(page, "Message")).to_have_value("Too late")


@pytest.mark.parametrize(
    ("click", "verb", "other", "told"),
    [
        ("Deny", "deny", "approve", "Your denial came too lateIt was approved: by the book"),
        ("Approve", "approve", "deny", "Your approval came too lateIt was denied: by the book"),
        ("Deny", "deny", "cancel", "Your denial came too lateThe run ended first"),
    ],
)
def test_decision_that_loses_a_race_says_what_happened(page, serve, click, verb, other, told):
    client = serve(chat(REFUND, echo))
    (approval,) = start(client, "a", "Refund it")["approvals"]

    def other_tab_first(route):
        ok(client.post(f"runs/a/{other}", json={"approval": approval["id"], "why": "by the book"}))
        route.continue_()

    page.route(f"**/{verb}", other_tab_first)
    open_run(page, client, "a")
    field(page, "Reason").fill("my words")
    button(page, click).click()
    expect(page.locator("#badge")).not_to_have_text("waiting")
    expect(page.locator(".late")).to_contain_text(told)
    expect(page.locator(".late pre")).to_have_text("my words")
    button(page, "Dismiss").click()
    expect(page.locator("#approvals")).to_be_empty()


def test_question_that_another_answers_while_one_types_leaves_a_note(page, serve):
    model = ScriptedModel(calls(("ask", {"question": "Who?"})), echo)
    client = serve(ReAct(model, tools=[question_tool("ask")]))
    (question,) = start(client, "a", input="Go")["questions"]
    open_run(page, client, "a")
    field(page, "Answer").fill("Ada")
    ok(client.post("runs/a/answer", json={"question": question["id"], "answer": "Bo"}))
    expect(page.locator(".late")).to_contain_text("This no longer waitsIt was answered: Bo")
    expect(page.locator(".late pre")).to_have_text("Ada")


def test_new_run_refuses_a_used_id_in_words_and_keeps_the_input(page, serve):
    client = serve(Till())
    start(client, "a", input={"total": 5})
    start(client, "b")
    open_run(page, client, "b")
    button(page, "New run").click()
    field(page, "Id").fill("a/b")
    page.locator("#starter textarea").fill('{"total": 5}')
    button(page, "Start").click()
    expect(page.locator("#starter .problem")).to_contain_text('begin with ".", or contain "/"')
    button(page, "Cancel").click()
    button(page, "New run").click()
    expect(page.locator("#starter textarea")).to_have_value('{"total": 5}')
    field(page, "Id").fill("a")
    button(page, "Start").click()
    expect(page.locator("#starter .problem")).to_contain_text("already a run with the id a")
    button(page, "Open that run").click()
    expect(page.locator("#title")).to_have_text("a")


def test_cancel_a_turn_see_the_cost_and_stop_the_run(page, serve):
    client = serve(slow_chat(go_on := threading.Event(), price=Price(1, 0)))
    start(client, "a")
    page.set_viewport_size({"width": 1280, "height": 720})
    open_run(page, client, "a")
    expect(button(page, "Cancel turn")).to_be_hidden()
    say(page, "one")
    button(page, "Cancel turn").click()
    expect(page.locator("#badge")).to_have_text("idle")
    expect(button(page, "Cancel turn")).to_be_hidden()
    go_on.set()
    say(page, "two")
    expect(page.locator("#facts").get_by_text("$0.0012")).to_be_in_viewport(ratio=1)
    button(page, "Stop run").click()
    expect(page.locator("#consequence")).to_contain_text("Queued messages are never answered")
    button(page, "Stop").click()
    expect(page.locator("#badge")).to_have_text("stopped")
    expect(page.locator("#failure")).to_be_hidden()
    assert ok(client.get("runs/a"))["status"] == "failed"


class Booking(BaseModel):
    name: str = Field(description="As in the passport.")
    seats: Annotated[int, Field(ge=1)] = 2
    window: bool
    meal: Literal["fish", "beans"] | None = None
    extras: list[Literal["bag", "wifi"]] = []
    code: Annotated[str, Field(pattern=r"^[A-Z]{3}$")] = "AMS"


def test_each_kind_of_question_has_its_controls(page, serve):
    kinds = {"sure": bool, "count": Annotated[int, Field(le=2**60)], "book": Booking}
    model = ScriptedModel(*[calls((name, {"question": "Well?"})) for name in kinds], "Done.")
    client = serve(
        ReAct(model, tools=[question_tool(name, answer=kind) for name, kind in kinds.items()])
    )
    start(client, "a", input="Go")
    open_run(page, client, "a")
    button(page, "no").click()
    field(page, "Answer").fill("null")
    field(page, "Answer").press("Enter")
    expect(page.locator("#approvals")).to_contain_text("it must be a whole number")
    field(page, "Answer").fill(str(2**53 + 1))
    button(page, "Answer").click()

    card = page.get_by_label("Question of book")
    field(card, "name").fill("007")
    expect(field(card, "seats")).to_have_value("2")
    button(page, "Answer").click()
    expect(card).to_contain_text("window is required")
    field(card, "window").select_option("yes")
    field(card, "wifi").check()
    field(card, "code").fill("x")
    page.reload()
    button(page, "Answer").click()
    expect(card).to_contain_text("code: it does not have the required format")
    field(card, "code").fill("OSL")
    button(page, "Answer").click()
    expect(page.locator("#badge")).to_have_text("done")
    updates = [update for step in ok(client.get("runs/a/history")) for update in step["updates"]]
    booking = {"name": "007", "seats": 2, "window": True, "extras": ["wifi"], "code": "OSL"}
    assert [u["value"] for u in updates if u["kind"] == "answer"] == [False, 2**53 + 1, booking]


def test_call_of_a_front_ends_tool_takes_a_result(page, serve):
    client = serve(chat(calls(("paint", {"colour": "red"})), echo))
    messages = [{"id": "1", "role": "user", "content": "Paint it"}]
    body = {"threadId": "a", "runId": "1", "messages": messages, "tools": [PAINT]}
    assert client.post("ag-ui", json=body | {"context": [], "state": {}}).status_code == 200
    open_run(page, client, "a")
    card = page.get_by_label("Question of paint")
    expect(card.locator("h2")).to_have_text("paint waits for the front end")
    expect(card.locator("pre")).to_contain_text('"colour": "red"')
    field(page, "Result").fill("It is red.")
    button(page, "Send result").click()
    expect(page.locator("#chain .assistant").last).to_contain_text("It is red.")


def test_in_a_small_window_the_page_counts_the_cards_and_leads_to_each(page, serve):
    client = serve(payer(orders=3))
    start(client, "a", "Refund all")
    page.set_viewport_size({"width": 1280, "height": 720})
    open_run(page, client, "a")
    expect(page.locator("#waiting")).to_contain_text("3 waiting")
    expect(button(page, "Deny").first).to_be_in_viewport(ratio=1)
    for index, label in [(1, "↓ 2 below"), (2, "↓ 1 below")]:
        button(page, label).click()
        expect(button(page, "Deny").nth(index)).to_be_in_viewport(ratio=1)
    expect(page.locator("#cards-below")).to_be_hidden()
    expect(page.locator("#cards-above")).to_be_visible()
