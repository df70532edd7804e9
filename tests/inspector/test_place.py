"""The list of runs, the address and the layout, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from clickpen.llm import ModelError
from clickpen.testing import calls
from tests.inspector.browsing import at_step, button, lit, start
from tests.serve.served import Till, add, chat, ok


def answer(chain):
    if chain[-1].text == "Fail":
        raise ModelError("the model is gone")
    return calls(("refund", {"order": 1})) if chain[-1].text == "Refund it" else "Hello."


def row(page, id):
    return page.locator("#runs .row", has=page.get_by_text(id, exact=True))


def ids(page):
    return page.locator("#runs .id")


def poll(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def rect(page, selector):
    """Return the left, top, right and bottom of an element, measured in one step of the page."""
    script = "(s) => document.querySelector(s).getBoundingClientRect().toJSON()"
    found = page.evaluate(script, selector)
    return [found[side] for side in ("left", "top", "right", "bottom")]


def test_a_failed_turn_and_a_stopped_run_are_told_apart_and_a_reload_keeps_the_filters(page, serve):
    client = serve(chat(*[answer] * 9))
    for id, message in {"fine": "Hi", "broken": "Fail", "other": "Fail", "ended": "Hi"}.items():
        start(client, id, message)
    ok(client.post("runs/ended/cancel"))
    page.goto(f"{client.base_url}#run=ended")
    expect(page.locator("#badge")).to_have_text("stopped")
    expect(page.locator("#failure")).to_be_hidden()
    expect(row(page, "broken")).to_contain_text("Turn failed: ModelError: the model is gone")
    page.get_by_label("Status").select_option(label="stopped (1)")
    expect(ids(page)).to_have_text(["ended"])
    expect(page.locator("#runs .dot.failed")).to_have_count(0)
    page.get_by_label("Status").select_option(label="turn failed (2)")
    expect(ids(page)).to_have_text(["other", "broken"])
    page.get_by_label("State", exact=True).select_option("idle")
    page.get_by_label("Find by id or name").fill("bro")
    expect(page).to_have_url(re.compile("search=bro"))
    page.reload()
    expect(ids(page)).to_have_text(["broken"])
    expect(page.locator("#count")).to_have_text("1 run")
    for id, value in {"#search": "bro", "#status": "turn failed", "#state": "idle"}.items():
        expect(page.locator(id)).to_have_value(value)
    statuses = [ok(client.get(f"runs/{id}"))["status"] for id in ("broken", "ended")]
    assert statuses == ["idle", "failed"]


def test_rows_keep_their_places_under_the_pointer_and_the_focus(page, serve):
    client = serve(chat(*[answer] * 9))
    start(client, "ann", "Refund it")
    start(client, "bob", "Refund it")
    page.goto(f"{client.base_url}#run=bob&status=waiting")
    row(page, "ann").hover()
    start(client, "cy", "Refund it")
    ok(client.post("runs/bob/cancel"))
    poll(page)
    expect(row(page, "bob")).to_contain_text("stopped")
    expect(page.locator("#reorder")).to_have_text("Show 1 new")
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#title")).to_have_text("ann")

    page.mouse.move(700, 10)  # The list still has the focus.
    start(client, "dee", "Refund it")
    poll(page)
    expect(page.locator("#reorder")).to_have_text("Show 2 new")
    page.keyboard.press("ArrowUp")
    expect(page.locator("#title")).to_have_text("bob")
    button(page, "Show 2 new").click()
    expect(ids(page)).to_have_text(["dee", "cy", "ann"])

    page.locator("#title").click()
    start(client, "eve", "Refund it")
    poll(page)
    expect(ids(page)).to_have_text(["eve", "dee", "cy", "ann"])


def test_a_list_that_is_held_scrolls_on_without_repeating_a_run(page, serve):
    client = serve(Till())
    for number in range(103):
        ok(client.post("runs", json={"id": f"r{number}"}), 201)
    page.goto(str(client.base_url))
    row(page, "r102").hover()
    start(client, "new")
    page.locator("#runs").press("End")
    expect(page.locator("#title")).to_have_text("r0")
    assert ids(page).all_inner_texts()[-5:] == ["r4", "r3", "r2", "r1", "r0"]


def test_a_link_opens_its_step_and_a_reload_goes_on_following(page, serve):
    client = serve(Till())
    start(client, "a")
    ok(client.post("runs/a/cast", json=add(1)), 202)
    page.goto(str(client.base_url))
    expect(page).to_have_url(re.compile("#run=a&step=2$"))
    link = page.url
    page.reload()
    ok(client.post("runs/a/cast", json=add(1)), 202)
    at_step(page, 3)
    page.locator("#timeline .row").last.click()
    ok(client.post("runs/a/cast", json=add(1)), 202)
    expect(page.locator("#last")).to_have_text("of 4")
    at_step(page, 3)
    page.goto("about:blank")
    page.goto(link)
    at_step(page, 2)
    page.goto(link + "0")
    expect(page.locator("#missing")).to_have_text("Step 20 does not exist. This is step 4.")


def serve_desk(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_DB", str(tmp_path / "shop.db"))
    from tests.inspector.desk import desk, provide

    client = serve(desk, provide=provide)
    start(client, "bob")
    start(client, "ada", "Please refund order 1042")
    return client


def test_on_a_laptop_the_diagram_is_whole_and_keeps_its_zoom(page, serve, tmp_path, monkeypatch):
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(str(serve_desk(serve, tmp_path, monkeypatch).base_url))

    def scale():
        return page.evaluate("diagram.firstChild.getCTM().a")

    def is_whole():
        outer, inner = rect(page, "#diagram"), rect(page, "#diagram .view")
        return all(outer[i] <= inner[i] and inner[i + 2] <= outer[i + 2] for i in (0, 1))

    expect(lit(page).last).to_have_text("approving")
    expect(button(page, "Approve")).to_be_in_viewport(ratio=1)
    assert is_whole() and scale() >= 0.6
    button(page, "All states").click()
    expect(page.get_by_role("group", name="checking_input")).to_be_visible()
    assert is_whole()

    button(page, "Zoom in").click()
    page.locator("#diagram").press("ArrowLeft")
    title = "[aria-label='orders: ReAct']"
    page.locator(title).focus()
    before = scale(), rect(page, title)[:2]
    for expanded in ("true", "false"):
        page.keyboard.press("Enter")
        expect(page.locator(title)).to_have_attribute("aria-expanded", expanded)
        assert (scale(), rect(page, title)[:2]) == (before[0], pytest.approx(before[1], abs=1))


def test_on_a_phone_the_controls_and_the_card_come_first(page, serve, tmp_path, monkeypatch):
    page.set_viewport_size({"width": 390, "height": 844})
    page.goto(str(serve_desk(serve, tmp_path, monkeypatch).base_url))
    expect(lit(page).last).to_have_text("approving")
    expect(button(page, "Approve")).to_be_in_viewport(ratio=1)
    assert rect(page, "#transport")[3] < 220
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    button(page, "Runs, 1 waiting").click()
    row(page, "bob").click()
    expect(page.locator("#title")).to_have_text("bob")
    expect(page.locator("#runs")).to_be_hidden()
