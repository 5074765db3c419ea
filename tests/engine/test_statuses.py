import threading

from flowfn import SqliteSaver, entrypoint
from flowfn._runs import runs


def test_a_run_that_ends_in_the_middle_of_a_read_is_not_taken_for_crashed(tmp_path, monkeypatch):
    inside, go, snapshot = threading.Event(), threading.Event(), runs.snapshot

    async def late_snapshot(tables, run):
        go.set()
        executor.join()
        return await snapshot(tables, run)

    with SqliteSaver(tmp_path / "runs.db") as saver:
        thread = entrypoint(lambda: (inside.set(), go.wait()), checkpointer=saver).thread("t")
        executor = threading.Thread(target=thread.run)
        executor.start()
        inside.wait()
        monkeypatch.setattr(runs, "snapshot", late_snapshot)
        assert thread.outcome().status == "done"
