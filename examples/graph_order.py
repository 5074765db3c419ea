"""Price an order in three steps, as a graph and as a flow.

python examples/graph_order.py
"""

from typing import TypedDict

from flowfn import entrypoint, task
from flowfn.graph import START, StateGraph


@task(inline=True)
def subtotal_of(price: int, qty: int) -> int:
    return price * qty


@task(inline=True)
def discount_on(subtotal: int) -> int:
    return subtotal // 10 if subtotal >= 200 else 0


@task(inline=True)
def total_of(subtotal: int, discount: int) -> int:
    return subtotal - discount


class Order(TypedDict, total=False):
    price: int
    qty: int
    subtotal: int
    discount: int
    total: int


# A node is a step already, so it calls the plain function.
def add_up(order: Order) -> Order:
    return {"subtotal": subtotal_of.fn(order["price"], order["qty"])}


def apply_discount(order: Order) -> Order:
    return {"discount": discount_on.fn(order["subtotal"])}


def settle(order: Order) -> Order:
    return {"total": total_of.fn(order["subtotal"], order["discount"])}


builder = StateGraph(Order).add_sequence([add_up, apply_discount, settle])
graph = builder.add_edge(START, "add_up").compile()


@entrypoint
def flow(price: int, qty: int) -> Order:
    subtotal = subtotal_of(price, qty)
    discount = discount_on(subtotal)
    total = total_of(subtotal, discount)
    return {"price": price, "qty": qty, "subtotal": subtotal, "discount": discount, "total": total}


if __name__ == "__main__":
    print("graph:", graph.invoke({"price": 100, "qty": 3}))
    print("flow:", flow(100, 3))
