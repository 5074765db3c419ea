"""From the list of evaluations to the run of a case that got worse, in Chromium."""

import pytest
from playwright.sync_api import expect

from flowfn import entrypoint
from flowfn.evals import Case, evaluate

pytestmark = pytest.mark.slow


def test_two_evaluations_are_compared_on_a_phone(db, serve, page):
    @entrypoint(checkpointer=db)
    def shout(text):
        return text.upper()[:longest]

    def click(role, name):
        page.get_by_role(role, name=name).first.click()
        page.wait_for_load_state()
        assert page.evaluate("document.documentElement.scrollWidth") <= 375

    cases = [Case("hi", "HI", "short"), Case("a" * 300, "A" * 300, "long" * 30)]
    for longest in (300, 5):
        scorers = {"exact" * 20: lambda output, expected: output == expected}
        evaluate(shout, cases, scorers, name=f"up-to-{longest}-" + "x" * 80)
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(serve(db))
    click("link", "Evaluations")
    click("link", "up-to-5")
    page.get_by_role("searchbox").fill("sho")
    page.keyboard.press("Enter")
    expect(page.get_by_role("listitem")).to_have_count(1)
    click("link", "Evaluations")
    for box in page.get_by_role("checkbox").all():
        box.check()
    click("button", "Compare")
    click("link", "Worse 1")
    expect(page.get_by_role("listitem")).to_contain_text(['"AAAAA"'])
    page.get_by_role("link", name="Open its run").last.click()
    expect(page.get_by_text("'AAAAA'").first).to_be_visible()
