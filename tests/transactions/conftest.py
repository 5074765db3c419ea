import pytest

from tests.transactions.shops import open_shop


@pytest.fixture
async def shop(kind, request, tmp_path):
    """An application's database, reached as the test's parameter `kind` says."""
    postgres = request.getfixturevalue("postgres") if "postgres" in kind else None
    async with open_shop(kind, tmp_path, postgres) as shop:
        yield shop
