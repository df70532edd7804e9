"""What the tests in Chromium do to the page and its server."""

import re

from playwright.sync_api import expect

from tests.serve.served import ok

HOSTILE = '</text></textarea><img src=x onerror="window.hit=1"><script>window.hit=1</script>'


def address(process):
    line = process.stderr.readline()
    found = re.search(r"http://\S+", line)
    assert found, line
    return found[0]


def start(client, id, *messages, **body):
    ok(client.post("runs", json={"id": id, **body}), 201)
    for message in messages:
        ok(client.post(f"runs/{id}/cast", json={"message": message}), 202)
    return ok(client.get(f"runs/{id}", params={"wait": 30}))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def loaded(page):
    """A run's part of the page takes no input until its step has come."""
    page.locator("#run:not([inert])[aria-busy=false]").wait_for()


def say(page, text):
    loaded(page)
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def lit(page):
    return page.locator(".state[aria-current] > text")


def at_step(page, number):
    expect(page.locator("#step")).to_have_attribute("data-number", str(number))
    expect(page.locator("#timeline [aria-selected=true] .number")).to_have_text(str(number))
