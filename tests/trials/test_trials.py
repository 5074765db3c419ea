"""Each large trial at a small size. `python -m tests.trials.<name>` runs one at its full size."""

import sys

import pytest

from tests.trials.copied_files import copied_files
from tests.trials.kills import kills
from tests.trials.resume_race import resume_race
from tests.trials.shared_file import shared_file
from tests.trials.stopped_executors import cancelled, deleted, frozen, stopped_executors
from tests.trials.write_faults import FAULTS, write_faults


@pytest.fixture
def place(tmp_path):
    return f"sqlite:///{tmp_path}/runs.db", tmp_path


def test_a_killed_run_repeats_nothing_that_it_had_seen(place):
    kills(*place, moments=13).check()  # Of each of four kinds of flow.


def test_one_of_eight_processes_resumes_a_thread(place):
    resume_race(*place, rounds=4).check()


@pytest.mark.parametrize("stop", [frozen, cancelled, deleted])
def test_an_executor_that_lost_its_thread_does_nothing_more(place, stop):
    stopped_executors(*place, rounds=1, stops=[stop]).check()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_write_loses_nothing(place, fault):
    write_faults(*place, stride=3, faults=[fault]).check()


def test_eight_processes_share_a_new_file(place):
    shared_file(*place, runs=5).check()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the locks for it.")
def test_tasks_that_copy_the_files_lose_nothing(place):
    copied_files(*place, rounds=4).check()
