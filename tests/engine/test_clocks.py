"""A system clock that is set, and machines that share a name."""

import ctypes
import os
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from flowfn import InMemorySaver, entrypoint, task
from flowfn._api.mapping import _RateLimiter
from flowfn._savers import lease
from flowfn._savers.lease import Lease, is_executing
from tests.savers.test_contract import Database, new_run

YEAR = 365 * 86400.0


@pytest.fixture
def shift(monkeypatch):
    def shift(clock, seconds):
        real = getattr(time, clock)
        monkeypatch.setattr(time, clock, lambda: real() + seconds)

    return shift


@pytest.mark.parametrize(
    ("wall", "monotonic", "is_renewed"),
    [(0, 0, False), (0, 29, True), (-YEAR, 0, True), (29, 0, True)],
    ids=["fresh", "set back by the time that passed", "set far back", "the machine slept"],
)
def test_a_lease_is_renewed_by_either_clock(postgres_url, shift, wall, monotonic, is_renewed):
    saver = entrypoint(checkpointer=postgres_url)(lambda: None).checkpointer._saver
    db, held, run = Database(saver), Lease(saver, 30), new_run("t")
    db.write(lambda tables: held.take(tables, run))
    db.add_run(run)
    shift("time", wall)
    shift("monotonic", monotonic)
    assert held.is_stale() == is_renewed
    holds, since = db.write(held.tend)
    held.note_renewal(since)
    assert (holds, db.run(run.id).due > run.due, held.is_stale()) == (True, is_renewed, False)


def test_a_lease_from_a_clock_that_was_far_ahead_is_not_waited_out():
    def is_held(seconds, left):
        run = new_run("t", token=Lease(None, seconds).token, holder="elsewhere 1 1", due=left)
        return is_executing(run, 0)

    assert [is_held(30, 30), is_held(30, 600), is_held(YEAR, YEAR)] == [True] * 3
    assert not is_held(30, YEAR)


@pytest.mark.parametrize("seconds", [YEAR, -YEAR])
def test_a_steps_duration_and_a_maps_rate_ignore_the_setting(shift, seconds):
    pace = _RateLimiter(rate=1 / 1000)
    pace()
    step = task(lambda: shift("time", seconds))
    thread = entrypoint(checkpointer=InMemorySaver())(lambda: step().result()).thread("t")
    thread.run()
    assert 0 <= thread.steps()[0].duration < 100
    assert 900 < pace() <= 1000


@pytest.fixture
def boot_without_proc(monkeypatch):
    """Returns the host that a new process would store."""

    def no_file(path):
        raise FileNotFoundError(path)

    def boot(platform, uuid):
        def sysctlbyname(name, buffer, *_):
            buffer.value = uuid or b""
            return 0 if uuid and name == b"kern.bootsessionuuid" else -1

        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", platform)
            patch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
            lease._host.cache_clear()
            return lease._host()

    monkeypatch.setattr(lease, "_read", no_file)
    yield boot
    lease._host.cache_clear()
    lease._this_process.cache_clear()


@pytest.mark.parametrize(
    ("platform", "theirs", "ours", "is_seen_dead"),
    [
        ("darwin", b"A", b"A", True),
        ("darwin", b"A", b"B", False),
        ("darwin", None, None, False),
        ("freebsd14", None, None, False),
    ],
)
def test_a_name_alone_proves_no_death(boot_without_proc, platform, theirs, ours, is_seen_dead):
    with subprocess.Popen(["true"]) as gone:
        host = boot_without_proc(platform, theirs)
    boot_without_proc(platform, ours)
    run = new_run("t", holder=f"{host} {gone.pid} born", due=30)
    assert is_executing(run, 0) != is_seen_dead
    assert is_executing(replace(run, holder=f"{host} {os.getppid()} born"), 0)
