"""The trial on PostgreSQL at a small size."""

import pytest

from tests.savers.servers import why_missing
from tests.trials.postgres_restarts import postgres_restarts


@pytest.mark.postgres
def test_workers_finish_every_run_through_kills_and_restarts(tmp_path):
    if reason := why_missing():
        pytest.skip(reason)
    postgres_restarts(
        None, tmp_path, runs=60, workers=2, kill_every_ms=200, kills_per_restart=10
    ).check()
