"""A support agent whose refunds wait for approval, and which remembers each customer.

    python examples/refund_agent.py say ticket-1 "Please refund order A-17" --user u1
    python examples/refund_agent.py approve ticket-1 --user u1      # or: reject
    python examples/refund_agent.py say ticket-2 "Hello again" --user u1

Each command is a process of its own. With no key it runs on a scripted model. For a real one, add
`--model openai:gpt-5`.
"""

import argparse
import re
from dataclasses import dataclass

from flowfn import FlowError, SqliteStore, current_step
from flowfn.agents import ScriptedModel, ToolRuntime, create_agent
from flowfn.agents.middleware import HumanInTheLoopMiddleware, dynamic_prompt

PRICES = {"A-17": 40, "B-2": 15}


@dataclass
class Customer:
    id: str


def price_of(order: str) -> str:
    """Look up what was paid for an order."""
    return str(PRICES.get(order, "There is no such order."))


def refund(order: str, amount: int, runtime: ToolRuntime[Customer]) -> str:
    """Pay back an amount for an order."""
    # A payment service would take this id as its idempotency key.
    note = {"amount": amount, "payment": current_step().id}
    runtime.store.put(("refunds", runtime.context.id), order, note)
    return f"Refunded {amount} for {order}."


@dynamic_prompt
def with_history(request):
    refunds = request.runtime.store.search(("refunds", request.runtime.context.id))
    known = ", ".join(sorted(item.key for item in refunds)) or "none"
    return f"You handle refunds. Look up the price first. Refunds so far: {known}."


def script(messages):
    """What a model might say."""
    last, asked = messages[-1], [each.text for each in messages if each.type == "human"][-1]
    order = re.search(r"[A-Z]-\d+", asked)
    if order is None:
        return f"Hello. {messages[0].text.rpartition('. ')[2]}"
    if last.type == "human":
        return "price_of", {"order": order[0]}
    if last.text.isdigit():
        return "refund", {"order": order[0], "amount": int(last.text)}
    return "Sorry, that refund was not approved." if last.status == "error" else last.text


def build(model, database, rules=()):
    return create_agent(
        model or ScriptedModel(script),
        [price_of, refund],
        middleware=[with_history, HumanInTheLoopMiddleware({"refund": True}), *rules],
        context_schema=Customer,
        checkpointer=database,
        store=SqliteStore(database),
        name="support",
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["say", "approve", "reject"])
    parser.add_argument("ticket")
    parser.add_argument("text", nargs="?", default="Hello")
    parser.add_argument("--user", required=True)
    parser.add_argument("--model", help="such as openai:gpt-5")
    parser.add_argument("--db", default="refunds.db")
    options = parser.parse_args(arguments)
    agent = build(options.model, options.db)
    thread = agent.thread(options.ticket, context=Customer(options.user), if_unfinished="cancel")
    try:
        if options.action == "say":
            outcome = thread.start({"messages": options.text})
        else:
            outcome = thread.resume(
                {"decisions": [{"type": options.action} for _ in waiting(thread.outcome())]}
            )
    except FlowError as error:
        parser.exit(1, f"{error}\n")
    for action in waiting(outcome):
        print(f"Waiting for approval: {action['name']} {action['args']}")
    if outcome.status == "done":
        print(outcome.value["messages"][-1].text)


def waiting(outcome):
    return [
        action for each in outcome.interrupts for action in each.value.get("action_requests", ())
    ]


if __name__ == "__main__":
    main()
