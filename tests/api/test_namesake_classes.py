"""A user's class is never taken for a library's class of the same name."""

import dataclasses
from typing import Generic, TypeVar

import pytest

from flowfn import InMemorySaver, JsonSerializer, UsageError, entrypoint, interrupt, task

T = TypeVar("T")


class BaseExceptionGroup(Exception):
    pass


@dataclasses.dataclass
class Required(Generic[T]):
    item: T


@pytest.mark.parametrize("serializer", [None, JsonSerializer()])
def test_an_error_named_like_a_group_is_raised_and_replayed(serializer):
    @task
    def fail():
        raise BaseExceptionGroup("mine")

    @entrypoint(checkpointer=InMemorySaver(serializer=serializer))
    def flow():
        try:
            fail().result()
        except BaseExceptionGroup as error:
            return error.args, interrupt("go?")

    flow.thread("t").run()
    assert flow.thread("t").resume(1).value == (("mine",), 1)


@pytest.mark.parametrize("name", ["Cancelled", "CancelledError"])
def test_an_exit_named_like_a_cancellation_is_not_swallowed_by_a_pause(name):
    stop = type(name, (BaseException,), {})

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        try:
            interrupt("go?")
        finally:
            raise stop

    with pytest.raises(stop):
        flow.thread("t").run()


def test_a_schema_named_like_a_qualifier():
    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        return interrupt("which?", response_schema=Required[int]).item

    flow.thread("t").run()
    assert flow.thread("t").resume({"item": 1}).value == 1


def test_a_thread_id_named_like_a_uuid():
    with pytest.raises(UsageError, match="A thread id is"):
        entrypoint(checkpointer=InMemorySaver())(lambda: 1).thread(type("UUID", (), {})())
