"""The workers' trials at a small size."""

from tests.trials.killed_workers import killed_workers
from tests.trials.parked_runs import parked_runs


def test_parked_runs_hold_nothing(tmp_path):
    # The bound grows with the runs. It must stand clear of the up to 400 references to closed
    # cursors that sqlite3 keeps for two connections.
    parked_runs(tmp_path / "runs.db", tmp_path, runs=2000, idle_seconds=0).check()


def test_workers_that_are_killed_finish_every_run(tmp_path):
    killed_workers(f"sqlite:///{tmp_path}/runs.db", tmp_path, runs=120, kill_every_ms=300).check()
