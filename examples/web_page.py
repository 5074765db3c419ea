"""A small shop's runs on the web page, with a worker behind it, for you to click through.

    python examples/web_page.py

It needs the extra `ui`. With the extra `agents`, an agent waits for approval too. The database is
a temporary file, which goes when you press Ctrl-C. Options such as --port go to `flowfn ui`.
"""

import datetime as dt
import importlib.util
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

from flowfn import (
    FlowWarning,
    Limit,
    RetryPolicy,
    Schedule,
    Worker,
    entrypoint,
    interrupt,
    receive,
    sleep,
    task,
)
from flowfn.evals import Case, evaluate

PRICES = {"desk": 420, "lamp": 35, "piano": 2900, "rug": 180}
OUTAGE = threading.Event()


@task
def price(item: str) -> int:
    return PRICES[item]


@task(retry_policy=RetryPolicy(max_attempts=3, initial_interval=0.05))
def charge(customer: str, amount: int) -> str:
    if OUTAGE.is_set():
        raise ConnectionError("The bank did not answer")
    return f"{customer} paid {amount}"


@entrypoint
def ship(item: str) -> str:
    if item != "piano":
        return f"{item} by post"
    carriers = Literal["Our own van", "Freight", "Customer collects"]
    return f"piano: {interrupt('Who should carry the piano?', response_schema=carriers)}"


@entrypoint
def order(customer: str, items: list[str]) -> list[str]:
    receipt = charge(customer, sum(price.map(items))).result()
    parcels = [ship.spawn(item) for item in items]
    return [receipt, *(parcel.result() for parcel in parcels)]


@entrypoint
def refund(customer: str, item: str, reason: str) -> str:
    amount = price(item).result()
    question = {"question": f"Refund €{amount} to {customer}?", "item": item, "reason": reason}
    is_approved = interrupt(question, response_schema=bool, timeout=4 * 3600, default=False)
    return charge(customer, -amount).result() if is_approved else "declined"


@dataclass
class Address:
    street: str
    city: str


@dataclass
class Terms:
    credit_limit: Decimal
    starts_on: dt.date
    payment: Literal["30 days", "60 days", "in advance"] = "30 days"
    send_welcome: bool = True
    contacts: list[str] = field(default_factory=list)
    billing_address: Address | None = None

    def __post_init__(self):
        if self.credit_limit > 50_000:  # Only the flow knows this, so it will ask again.
            raise ValueError("a limit over 50,000 needs the board's approval")


@entrypoint
def onboard(company: str) -> str:
    facts = {"employees": 48, "country": "Norway", "references": ["Fjord Bank", "Lund & Co"]}
    question = {"question": f"Which terms does {company} get?", **facts}
    terms = interrupt(question, response_schema=Terms, timeout=3 * 86400)
    return f"{company} may owe {terms.credit_limit}, from {terms.starts_on}"


@entrypoint
def newsletter(subject: str) -> str:
    remark = interrupt(f"Is “{subject}” ready to go out? Say yes, or what to change.")
    sleep(3600)
    return f"sent, with the remark {remark!r}"


@entrypoint
def delivery(parcel: str) -> str:
    return f"{parcel} was signed for by {receive('signature')}"


@task(limit=Limit("supplier", concurrency=2))
def fetch_page(page: int) -> str:
    time.sleep(1)
    return f"page {page}"


@entrypoint
def catalogue(pages: int) -> int:
    return len(list(fetch_page.map(range(pages))))


@task
def count_shelf(shelf: str, counted: list[str]) -> None:
    counted.append(shelf)  # A replay would not repeat this, so the run has a doubt.


@entrypoint
def stocktake(shelves: list[str]) -> int:
    counted = []
    for shelf in shelves:
        count_shelf(shelf, counted).result()
    return len(counted)


@entrypoint
def sales_report() -> int:
    return sum(price.map(list(PRICES)))


KEYWORDS = {"refund": "billing", "invoice": "billing", "parcel": "shipping"}
TICKETS = [
    ("I would like a refund for the lamp.", "billing"),
    ("The invoice has my old address.", "billing"),
    ("You charged me twice.", "billing"),
    ("Why was I charged a late fee?", "billing"),
    ("Where is my parcel?", "shipping"),
    ("The desk is a week late.", "shipping"),
    ("My rug is late again.", "shipping"),
    ("Does the lamp come in green?", "sales"),
    ("Do you have the latest catalogue?", "sales"),
    ("Can you tune a piano?", "sales"),
]


@task
def choose_team(text: str) -> str:
    return next((team for word, team in KEYWORDS.items() if word in text), "sales")


@entrypoint
def triage(text: str) -> str:
    return choose_team(text).result()


def right_team(output: str, expected: str) -> bool:
    return output == expected


def evaluate_triage():
    """Two evaluations to compare: more keywords mend four tickets, and break one."""
    cases = [Case(text, team, f"ticket-{n}") for n, (text, team) in enumerate(TICKETS, 1)]
    evaluate(triage, cases, [right_team], name="three keywords")
    KEYWORDS.update(charged="billing", late="shipping")
    evaluate(triage, cases, [right_team], name="five keywords")


def pay_back(order: str, amount: float) -> str:
    """Pay back an amount for an order."""
    return f"Paid back {amount} for {order}."


def send_email(to: str, text: str) -> str:
    """Write to a customer."""
    return f"Sent to {to}."


def support_agent():
    from flowfn.agents import ScriptedModel, create_agent
    from flowfn.agents.middleware import HumanInTheLoopMiddleware

    letter = {"to": "mei@example.com", "text": "Dear Mei,\nWe are sorry about the lamp."}
    calls = [("pay_back", {"order": "order-1003", "amount": 35}), ("send_email", letter)]
    review = {"pay_back": True, "send_email": {"allowed_decisions": ["approve", "reject"]}}
    return create_agent(
        ScriptedModel([calls, "I have done what was approved."]),
        [pay_back, send_email],
        middleware=[HumanInTheLoopMiddleware(review)],
        name="support",
    )


def fill():
    """Make the runs, and return the flows that a worker needs for them."""
    flows = [order, ship, refund, onboard, newsletter, delivery, catalogue, stocktake]
    evaluate_triage()
    eu, us = {"region": "eu"}, {"region": "us"}
    order.thread("order-1001", labels=eu).run("Ines Duarte", ["desk", "lamp"])
    order.thread("order-1002", labels=us).run("Tom Okafor", ["piano", "rug"])
    order.thread("order-1003", labels=us).run("Mei Lin", ["lamp"])
    OUTAGE.set()  # It is over by the time that you press Retry.
    for number, customer in enumerate(["Jonas Berg", "Sara Haddad"], 1004):
        with suppress(ConnectionError):
            order.thread(f"order-{number}", labels=eu).run(customer, ["rug"])
    OUTAGE.clear()
    refund.thread("refund-1001", labels=eu).run("Ines Duarte", "desk", "One leg arrived broken.")
    onboard.thread("nordlys", labels=eu).run("Nordlys AS")
    newsletter.thread("spring-letter").run("Spring sale")
    delivery.thread("parcel-77").run("Parcel 77")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FlowWarning)
        stocktake.thread("stocktake-march").run(["A", "B"])
    catalogue.thread("catalogue").enqueue(2000)
    if importlib.util.find_spec("langchain_core"):
        flows.append(agent := support_agent())
        agent.thread("ticket-58", labels=us).start({"messages": "My lamp does not work."})
    return flows


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.getLogger("flowfn").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FLOWFN_CHECKPOINTER"] = os.path.join(folder, "shop.db")
        worker = Worker(*fill(), schedules=[Schedule(sales_report, "* * * * *")])
        working = threading.Thread(target=worker.run)
        working.start()
        page = subprocess.Popen([sys.executable, "-m", "flowfn", "ui", *sys.argv[1:]])
        try:
            with suppress(KeyboardInterrupt):
                sys.exit(page.wait())
        finally:
            page.terminate()
            page.wait()
            catalogue.thread("catalogue").cancel()
            worker.stop()
            working.join()


if __name__ == "__main__":
    main()
