"""What only a browser does to a form."""

import pytest

from tests.ui.test_inbox import PAGE, asking

pytestmark = pytest.mark.slow


def test_enter_on_the_checkbox_does_not_say_yes(db, serve, page):
    schema = {"type": "boolean", "default": True}
    thread = asking(db, {"question": "Pay?", "to": object}, response_schema=schema)
    page.goto(serve(db) + PAGE)
    page.get_by_role("checkbox").focus()
    page.keyboard.press("Space")
    page.keyboard.press("Enter")
    page.get_by_text("Choose one.").wait_for()
    page.get_by_role("button", name="No", exact=True).press("Enter")
    page.get_by_text("ada answered this").wait_for()
    assert thread.resume().value is False


def test_a_thread_with_a_line_end_in_its_id_can_be_cancelled(db, serve, page):
    thread = asking(db, thread="order-17\n")
    page.goto(serve(db) + "/run/cancel?thread=order-17%0A")
    page.get_by_role("button", name="Cancel the run").click()
    page.wait_for_load_state()
    assert thread.outcome().status == "cancelled"


def test_on_a_phone_nested_details_are_indented(db, serve, page):
    asking(db, {"call": {"args": {"city": "Oslo"}}})
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(serve(db) + PAGE)
    names = ("Call", "Args", "City")
    outer, middle, inner = (page.get_by_text(x, exact=True).bounding_box()["x"] for x in names)
    assert outer < middle < inner
