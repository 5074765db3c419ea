from flowfn import entrypoint, interrupt, task
from flowfn._encryption.keys import new_key

OLD, NEW, WRONG = new_key(), new_key(), new_key()
MARKER = "Tr0ub4dor"
ran = []


@task
def quote(item):
    ran.append(item)
    return f"price of {item}"


def order_on(saver):
    @entrypoint(checkpointer=saver)
    def order(item):
        price = quote(item).result()
        return price, interrupt(f"Pay {price}?")

    return order
