from tests.trials.shared_limit import shared_limit

# A long window holds calls back even on a busy machine, whose speed proves nothing.
SMALL = {"runs": 22, "workers": 2, "per": 3, "kill_every_ms": 300, "checks_speed": 0}


def test_a_shared_limit_on_sqlite(tmp_path):
    shared_limit(tmp_path / "runs.db", tmp_path, **SMALL).check()


def test_a_shared_limit_on_postgres(postgres_url, tmp_path):
    shared_limit(postgres_url, tmp_path, **SMALL).check()
