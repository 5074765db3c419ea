from tests.trials.transfers import transfers


def test_transfers_on_sqlite(tmp_path):
    transfers(tmp_path / "runs.db", tmp_path, runs=60, kill_every_ms=300).check()


def test_transfers_on_postgres(postgres_url, tmp_path):
    transfers(postgres_url, tmp_path, runs=60, kill_every_ms=300).check()
