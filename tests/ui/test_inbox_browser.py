from dataclasses import dataclass

import pytest

from flowfn import entrypoint, interrupt

pytestmark = pytest.mark.slow


@dataclass
class Payment:
    amount: float
    copies: list[str]

    def __post_init__(self):
        if self.amount > 100:
            raise ValueError("over the budget")


def test_a_person_answers_is_refused_by_the_flow_and_answers_again(db, serve, work, page):
    @entrypoint(checkpointer=db)
    def pay():
        payment = interrupt("How much?", response_schema=Payment)
        return payment, interrupt("Tell the customer?", response_schema=bool)

    pay.thread("a/b").run()
    page.goto(serve(db) + "/")
    page.get_by_role("link", name="How much?").click()
    page.get_by_label("Amount").fill("1,200")
    page.get_by_label("Item 1", exact=True).fill("ada")
    page.get_by_role("button", name="Add an item").click()
    page.locator("[name='a.1.1']:focus").fill("bo")
    page.get_by_label("Amount").press("Enter")
    page.get_by_text("can mean 1200 or 1.2").wait_for()
    page.get_by_label("Amount").fill("1200")
    page.get_by_role("button", name="Send answer").click()
    page.get_by_text("No worker is running for").wait_for()

    work(pay)
    page.get_by_text("The flow refused the last answer, by ada").wait_for()
    page.get_by_label("Amount").fill("12,50")
    page.get_by_role("button", name="Send answer").click()
    page.get_by_role("link", name="Next question").click()
    page.get_by_role("button", name="No", exact=True).click()
    page.get_by_text("The run has finished").wait_for()
    assert pay.thread("a/b").outcome().value == (Payment(12.5, ["ada", "bo"]), False)
