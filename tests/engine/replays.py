"""A flow that passes values to a task and pauses, and what flowfn says when it is resumed."""

import warnings

from flowfn import FlowWarning, InMemorySaver, ReplayMismatch, entrypoint, interrupt, task


def replay(before, after, use=lambda value: None, *, asks=False):
    """The mismatch or the doubt, or "" for neither. The first attempt must raise no doubt.

    `before` and `after` make the values of the two attempts, each of which is passed twice.
    """
    makers, ran = [after, before], []

    @task
    def work(item):
        ran.append(item)
        use(item)

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        for value in makers.pop()():
            if asks:
                return interrupt(value)
            work(value).result()
            work(value).result()
        return interrupt("Go on?")

    with warnings.catch_warnings():
        warnings.simplefilter("error", FlowWarning)
        assert flow.thread("t").run().status == "paused"
    ran.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FlowWarning)
        try:
            assert flow.thread("t").resume(True).value is True
        except ReplayMismatch as error:
            return f"mismatch: {error}"
        finally:
            assert not ran
    return "".join(f"doubt: {each.message}" for each in caught if each.category is FlowWarning)
