"""Find, and act on all that match, in Chromium with a real server and a real worker."""

import pytest
from playwright.sync_api import expect

from flowfn import entrypoint, task

pytestmark = pytest.mark.slow


def test_failed_runs_are_found_and_retried_on_a_phone(db, serve, work, page):
    is_down = True

    @task
    def charge():
        if is_down:
            raise ValueError("The bank is down. " * 20)

    @entrypoint(checkpointer=db)
    def order():
        charge().result()

    threads = [order.thread(f"{team}-" + "x" * 80, labels={"team": team}) for team in "ab"]
    for thread in threads:
        with pytest.raises(ValueError):
            thread.run()
    is_down = False
    work(order)
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(f"{serve(db)}/runs")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375

    page.keyboard.press("/")
    page.keyboard.type("no such\n")
    page.get_by_role("link", name="Show all runs").click()
    page.get_by_role("link", name="Failed 2").click()
    page.get_by_text("Labels and dates").click()
    page.get_by_label("Label", exact=True).fill("team=a")
    page.get_by_role("button", name="Apply").click()
    expect(page.get_by_role("link", name="Failed 1")).to_be_visible()
    page.get_by_role("link", name="Retry all failed").click()
    page.get_by_role("button", name="Retry 1 run").click()
    expect(page.get_by_role("status")).to_contain_text("Queued 1 run again.")
    assert [thread.wait(30).status for thread in threads] == ["done", "failed"]

    page.get_by_role("link", name="Workers").click()
    expect(page.get_by_text("0 of 10 runs")).to_be_visible()
