from concurrent.futures import ThreadPoolExecutor

import pytest

from flowfn._lowlevel import admission
from flowfn._savers.tables import Tables
from tests.limits.support import Door


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def door(pool):
    yield (door := Door())
    door.open()


@pytest.fixture
def parks_at_once(monkeypatch):
    monkeypatch.setattr(admission, "_IN_PLACE", 0)


@pytest.fixture
def skip(monkeypatch):
    """Moves the database's clock on."""
    ahead, now = [], Tables.now

    async def later(tables):
        return await now(tables) + sum(ahead)

    monkeypatch.setattr(Tables, "now", later)
    return ahead.append
