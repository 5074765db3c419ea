import pytest

from tests.trials.backlogs import backlogs
from tests.trials.large_results import large_results


@pytest.fixture
def location(kind, request, tmp_path):
    return request.getfixturevalue("postgres_url") if kind == "postgres" else tmp_path / "runs.db"


@pytest.mark.parametrize(
    ("kind", "options"), [("sqlite", {}), ("postgres", {"on_loop": 1, "encrypt": 1, "batch": 3})]
)
def test_large_results_are_not_all_held_at_once(location, tmp_path, options):
    large_results(location, tmp_path, results=40, traced_mb=30, **options).check()


@pytest.mark.parametrize(("kind", "on_loop"), [("sqlite", 1), ("postgres", 0)])
def test_messages_and_steps_cost_the_same_beside_a_backlog(location, tmp_path, on_loop):
    backlogs(location, tmp_path, small=20, large=300, count=10, on_loop=on_loop).check()
