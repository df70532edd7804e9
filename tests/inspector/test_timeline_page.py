"""The timeline and a step's details, in Chromium."""

import re

from playwright.sync_api import expect

from clickpen import Conversation
from clickpen.llm import ModelError
from tests.inspector.browsing import at_step, button, start
from tests.inspector.troubles import RUNS, agent, line_of, looks_up


def show(page, serve, machine, *messages):
    client = serve(machine)
    start(client, "a", *messages)
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(f"{client.base_url}#run=a")
    return client


def colour(locator):
    return locator.evaluate("node => getComputedStyle(node).color")


def test_failures_in_a_long_run_are_red_counted_and_a_click_apart(page, serve):
    script = [looks_up(2), "Sorry.", *["Hi"] * 15, ModelError("bad key"), "Hi"]
    show(page, serve, Conversation(agent(*script)), *["Go"] * 18)
    expect(page.locator("#failure-count")).to_have_text("2 failures")
    expect(page.locator("#facts")).to_contain_text("18 answered, 1 failed")
    button(page, "Previous failure").click()
    chosen = page.locator("#timeline [aria-selected=true]")
    expect(chosen).to_contain_text("turn failed bad key")
    expect(page.locator("#failure-count")).to_have_text("failure 2 of 2")
    expect(button(page, "Next failure")).to_be_disabled()
    assert colour(chosen.locator("b")) == colour(page.locator("#failure-count"))
    page.keyboard.press("p")
    expect(page.get_by_label("What happened")).to_contain_text("look_up_order failed: KeyError: 2")
    page.keyboard.press("n")
    expect(chosen).to_contain_text("turn failed")


def test_a_childs_crash_has_its_name_file_and_line(page, serve):
    show(page, serve, RUNS["child"][0](), 0)
    expect(page.locator("#timeline .row:has(.error) .child")).to_have_text("halver")
    expect(page.get_by_label("What happened")).to_contain_text("Divider crashed on init")
    expect(page.get_by_label("What happened")).to_contain_text(line_of("6 // input"))


def test_a_small_screen_has_room_for_a_tools_name_and_its_cost(page, serve):
    show(page, serve, Conversation(agent(looks_up(1), "A kettle.")), "Go")
    row = page.get_by_role("option", name="calls look_up_order")
    expect(row.locator(".cost")).to_contain_text("$0.0012")
    assert row.locator(".what").evaluate("node => node.scrollWidth <= node.clientWidth")
    row.click()
    expect(page.get_by_label("Cost")).to_contain_text("$0.0012 · 1,200 tokens in, 34 out · thinker")
    expect(page.locator("#failures")).to_be_hidden()


def test_an_ignored_message_and_a_stop_look_neither_handled_nor_failed(page, serve):
    client = show(page, serve, RUNS["unhandled"][0](), "sing", "walk")
    client.post("runs/a/cancel")
    at_step(page, 4)
    expect(page.locator("#timeline b")).to_have_text(
        ["started", "ignored", "postponed", "asked to stop"]
    )
    expect(page.locator("#diagram")).to_have_class(re.compile("stopped"))
    expect(page.locator("#timeline .error")).to_have_count(0)
