import asyncio
from functools import partial

import pytest
import trio

from flowfn import InMemorySaver, entrypoint


@pytest.fixture
def flow():
    """`@entrypoint` with one saver and one name, so that a second flow is an edit of the first."""
    with InMemorySaver() as saver:
        yield partial(entrypoint, checkpointer=saver, name="flow")


@pytest.fixture
def ran():
    """Where task bodies note that they ran."""
    return []


@pytest.fixture(params=["asyncio", "trio"])
def on_loop(request):
    """Call an async function on a new event loop of each kind."""

    def call(function, *args, **kwargs):
        bound = partial(function, *args, **kwargs)
        return trio.run(bound) if request.param == "trio" else asyncio.run(bound())

    return call
