"""A refund that waits for approval, as a graph and as a flow.

    python examples/graph_refund.py

Each is approved, and then forked from before its routing to see what a refusal would have done.
"""

from typing import Literal, TypedDict

from flowfn import Command, InMemorySaver, entrypoint, interrupt, task
from flowfn.graph import START, StateGraph


class Refund(TypedDict, total=False):
    amount: int
    approved: bool
    result: str


def review(refund: Refund) -> Refund:
    return {"approved": interrupt(f"Refund {refund['amount']}?", response_schema=bool)}


def route(refund: Refund) -> Literal["pay", "decline"]:
    return "pay" if refund["approved"] else "decline"


def pay(refund: Refund) -> Refund:
    return {"result": f"paid {refund['amount']}"}


def decline(refund: Refund) -> Refund:
    return {"result": f"declined {refund['amount']}"}


builder = StateGraph(Refund).add_node(review).add_node(pay).add_node(decline)
builder.add_edge(START, "review").add_conditional_edges("review", route)
graph = builder.compile(checkpointer=InMemorySaver())


def with_the_graph() -> list[str]:
    config = {"configurable": {"thread_id": "refund-1"}}
    question = graph.invoke({"amount": 80}, config)["__interrupt__"][0].value
    approved = graph.invoke(Command(resume=True), config)

    asking = next(state for state in graph.get_state_history(config) if state.next == ("review",))
    fork = graph.update_state(asking.config, {"approved": False}, as_node="review")
    return [question, approved["result"], graph.invoke(None, fork)["result"]]


@entrypoint(checkpointer=InMemorySaver())
def flow(refund: Refund) -> Refund:
    act = pay if review(refund)["approved"] else decline
    return task(act)(refund).result()


def with_the_flow() -> list[str]:
    thread = flow.thread("refund-1")
    question = thread.run({"amount": 80}).interrupts[0].value
    approved = thread.resume(True).value

    fork = thread.fork("refund-1-refused", before=thread.steps()[0])
    fork.resume()  # It asks again.
    return [question, approved["result"], fork.resume(False).value["result"]]


if __name__ == "__main__":
    print("graph:", with_the_graph())
    print("flow:", with_the_flow())
