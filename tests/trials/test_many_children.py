"""Families in processes that are killed."""

import os
import signal

from flowfn import entrypoint, task
from tests.trials.many_children import many_children
from tests.trials.processes import Child, Log, call_in_child, wait_until


def test_a_parent_gets_every_result_while_workers_are_killed(tmp_path):
    many_children(tmp_path / "runs.db", tmp_path, children=100, kill_every_ms=400).check()


@task
def leaf(log, path):
    if path == "11" and not log.after("killed"):
        log.add("killed")
        os.kill(os.getpid(), signal.SIGKILL)
    return path


def script(link, db, log):
    @entrypoint(checkpointer=db)
    def tree(path):
        if len(path) == 2:
            return leaf(log, path).result()
        return [future.result() for future in [tree.spawn(path + digit) for digit in "01"]]

    return tree.thread("root").run("").value, len(tree.threads())


def test_a_lone_script_that_is_killed_in_a_grandchild_finishes_when_run_again(tmp_path):
    db, log = tmp_path / "runs.db", Log(tmp_path)
    with Child(script, db, log):
        wait_until(lambda: log.after("killed"), "it has killed itself")
    assert call_in_child(script, db, log) == ([["00", "01"], ["10", "11"]], 7)
