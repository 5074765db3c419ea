import pytest

from tests.trials.long_queue import long_queue


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_long_queue_is_polled_debounced_and_cancelled(kind, request, tmp_path):
    location = request.getfixturevalue("postgres_url") if kind == "postgres" else tmp_path / "q.db"
    long_queue(location, tmp_path, queued=200, debounces=15).check()
