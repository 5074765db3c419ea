"""Following a run, and acting on it, in Chromium against a real server and a real worker."""

import threading

import pytest
from playwright.sync_api import expect

from flowfn import entrypoint, receive, task

pytestmark = pytest.mark.slow

COUNT_LOOKS = """
    window.looks = 0;
    const plain = window.fetch;
    window.fetch = (...given) => (window.looks++, plain(...given));
"""
SET_HIDDEN = """value => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def test_a_running_run_updates_in_place_while_it_is_seen(db, serve, work, page):
    gate = threading.Event()

    @task
    def step(n):
        return n < 30 or gate.wait(60)

    flow = entrypoint(lambda: all(step(n).result() for n in range(33)), checkpointer=db)
    flow.thread("t").enqueue()
    work(flow)
    page.clock.install()
    page.add_init_script(COUNT_LOOKS)
    try:
        page.goto(f"{serve(db)}/run?thread=t")
        rows = page.locator(".steps > li")
        expect(rows).to_have_count(31, timeout=30_000)
        summary = rows.nth(20).locator("summary")
        summary.press("Enter")
        top = summary.bounding_box()["y"]
        page.evaluate(SET_HIDDEN, True)
        looks = page.evaluate("looks")
        page.clock.run_for(60_000)
        assert page.evaluate("looks") == looks
    finally:
        gate.set()
    page.evaluate(SET_HIDDEN, False)
    expect(page.locator("#status")).to_have_text("Done", timeout=30_000)
    expect(rows).to_have_count(33)
    expect(summary).to_be_focused()
    expect(rows.nth(20).get_by_text("Step id")).to_be_visible()
    assert summary.bounding_box()["y"] == pytest.approx(top, abs=2)
    looks = page.evaluate("looks")
    page.clock.run_for(60_000)
    assert page.evaluate("looks") == looks


def test_an_operator_retries_a_run_and_sends_it_a_message(db, serve, work, page):
    errors = [ValueError("the bank is closed")]

    @task
    def charge():
        if errors:
            raise errors.pop()

    flow = entrypoint(lambda: charge().result() or receive("paid")["sum"], checkpointer=db)
    flow.thread("t").enqueue()
    work(flow)
    assert flow.thread("t").wait(30).status == "failed"
    page.goto(f"{serve(db)}/run?thread=t")
    expect(page.locator("#traceback")).to_contain_text("raise errors.pop()")
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_text("A worker is there")).to_be_visible()
    page.get_by_role("link", name="Send it").click()
    page.get_by_label("Message", exact=True).fill('{"sum": 42}')
    page.get_by_label("JSON").check()
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#standing pre")).to_have_text("42", timeout=30_000)
