"""Route a support message to billing or to the technical team, as a graph and as a flow.

python examples/graph_support.py
"""

from typing import Literal, TypedDict

from flowfn import entrypoint, task
from flowfn.graph import START, StateGraph


class Ticket(TypedDict, total=False):
    message: str
    reply: str


def route(ticket: Ticket) -> Literal["billing", "technical"]:
    about_money = any(word in ticket["message"].lower() for word in ("charge", "invoice", "refund"))
    return "billing" if about_money else "technical"


def billing(ticket: Ticket) -> Ticket:
    return {"reply": f"Billing will look into: {ticket['message']}"}


def technical(ticket: Ticket) -> Ticket:
    return {"reply": f"An engineer will look into: {ticket['message']}"}


builder = StateGraph(Ticket).add_node(billing).add_node(technical)
graph = builder.add_conditional_edges(START, route).compile()


@entrypoint
def flow(ticket: Ticket) -> Ticket:
    team = billing if route(ticket) == "billing" else technical
    return task(team)(ticket).result()


if __name__ == "__main__":
    for message in ("I was charged twice", "The app crashes"):
        print("graph:", graph.invoke({"message": message})["reply"])
        print("flow:", flow({"message": message})["reply"])
