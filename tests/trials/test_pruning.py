from tests.trials.pruning import pruning


def test_another_process_writes_while_runs_are_pruned(tmp_path):
    pruning(str(tmp_path / "runs.db"), tmp_path, threads=300, steps=3).check()
