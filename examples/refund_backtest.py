"""Which past refunds would have gone differently under a new rule? It needs no key.

    python examples/refund_backtest.py

It records some tickets of the agent in refund_agent.py, and then backtests the agent with a limit
on refunds. Nobody is asked or paid again, as approvals and tools' results come from the records.
"""

import tempfile
from pathlib import Path

from refund_agent import Customer, build

from flowfn.agents.middleware import after_model
from flowfn.evals import backtest

LIMIT = 30
TICKETS = [
    ("Please refund order A-17", "approve"),
    ("Please refund order B-2", "approve"),
    ("B-2 came broken", "reject"),
    ("Refund order Z-9", None),
    ("Hello", None),
    ("I want my money for A-17", "approve"),
]


@after_model
def refund_limit(state, runtime):
    """The new rule: a refund above the limit is refused before anyone is asked."""
    refusals = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Too much.", "status": "error"}
        for call in state["messages"][-1].tool_calls
        if call["name"] == "refund" and call["args"]["amount"] > LIMIT
    ]
    return {"messages": refusals} if refusals else None


def record_tickets(database):
    agent = build(None, database)
    for number, (text, decision) in enumerate(TICKETS, 1):
        thread = agent.thread(f"ticket-{number}", context=Customer(f"u{number}"))
        thread.start({"messages": text})
        if decision:
            thread.resume({"decisions": [{"type": decision}]})


def main():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        database = str(Path(folder, "refunds.db"))
        record_tickets(database)
        agent = build(None, database, rules=[refund_limit])
        # The model must run too, to say something about a refusal. No run stores its context.
        report = backtest(agent, rerun=[refund_limit, "model"], context=Customer("anyone"))
    print(report, end="\n\n")
    for result in reversed(report.results):
        if result.status == "changed":
            old, new = (each["messages"][-1].text for each in (result.expected, result.output))
            print(f"{result.thread_id}: {old} -> {new}")


if __name__ == "__main__":
    main()
