from tests.trials.evaluation import evaluation


def test_evaluation_on_sqlite(tmp_path):
    evaluation(tmp_path / "runs.db", tmp_path, cases=100, concurrency=3).check()


def test_evaluation_on_postgres(postgres_url, tmp_path):
    evaluation(postgres_url, tmp_path, cases=100, concurrency=3).check()
