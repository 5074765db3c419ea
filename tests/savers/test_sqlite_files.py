"""What other code does to a database's files while they are in use."""

import asyncio
import os
import shutil
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from flowfn import SqliteSaver, StorageError, entrypoint, interrupt, task
from tests.hosts.support import call, output_of
from tests.savers.neighbours import absolute, keep_open, sql, stored, try_to_run
from tests.trials.copied_files import touch_files
from tests.trials.processes import Child, call_in_child
from tests.trials.test_fork import fork

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has these locks.")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "runs.db"


@pytest.fixture
def saver(path):
    with SqliteSaver(path) as saver:
        absolute(saver).thread("before").run(-1)
        yield saver


def descriptors(folder):
    links = (os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))
    return [link for link in links if link.startswith(str(folder))]


class TestReadingThem:
    def test_another_program_that_closes_the_database_leaves_the_log(self, saver, path):
        with SqliteSaver(path) as second:
            absolute(second).thread("second").run(-1)
        touch_files(path, "zip")
        assert call_in_child(sql, path, "SELECT count(*) FROM flowfn_runs") == [(2,)]
        absolute(saver).thread("after").run(-1)
        assert call_in_child(stored, path) == {"before", "second", "after"}

    def test_amid_a_commit_other_writers_stay_out(self, saver, path):
        async def commit(tables):
            touch_files(path, "read")
            return call_in_child(try_to_run, path)

        assert "locked" in saver._saver.write(commit, may_block=True).result()
        assert call_in_child(try_to_run, path) == "done"

    @pytest.mark.parametrize("on_asyncio", [False, True])
    def test_amid_a_read_no_checkpoint_changes_what_is_read(self, saver, path, on_asyncio):
        async def read(tables):
            await tables.rows("SELECT * FROM flowfn_meta")
            touch_files(path, "read")
            call_in_child(sql, path, "DELETE FROM flowfn_journal")
            call_in_child(sql, path, "PRAGMA wal_checkpoint(TRUNCATE)")
            return await tables.rows("SELECT count(*) FROM flowfn_journal")

        if on_asyncio:
            assert asyncio.run(saver._saver.read_on_asyncio(read)) == [(1,)]
        else:
            assert saver._saver.read(read, may_block=True).result() == [(1,)]
        assert call_in_child(sql, path, "PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)]

    def test_closing_a_saver_leaves_the_applications_own_locks(self, saver, path):
        with closing(sqlite3.connect(path, isolation_level=None)) as own:
            own.execute("BEGIN IMMEDIATE")
            counts = []
            for _ in range(3):
                absolute(saver).threads()
                saver.close()
                counts.append(len(descriptors(path.parent)))
            assert "locked" in call_in_child(sql, path, "BEGIN IMMEDIATE")
            assert counts[0] == counts[2]
        absolute(saver).threads()
        saver.close()
        assert (descriptors(path.parent), os.listdir(path.parent)) == ([], ["runs.db"])

    def test_a_forked_child_keeps_none_of_its_parents_descriptors(self, saver, path):
        with Child(keep_open, path) as other:
            other.receive()
            with fork(lambda parent: descriptors(path.parent)) as child:
                assert child.receive() == []


class TestTheKeptReader:
    @staticmethod
    async def reader(saver):
        async def find(tables):
            await tables.rows("SELECT * FROM flowfn_meta")
            return tables.rows.__self__

        return await saver._saver.read_on_asyncio(find)

    async def test_it_serves_each_read_and_sees_what_others_write(self, saver, path):
        first = await self.reader(saver)
        with pytest.raises(StorageError, match="no such table"):
            await saver._saver.read_on_asyncio(lambda tables: tables.rows("SELECT * FROM absent"))
        touch_files(path, "read")
        assert call_in_child(try_to_run, path) == "done"
        assert call_in_child(sql, path, "PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)]
        assert len(await absolute(saver).athreads()) == 2
        assert await self.reader(saver) is first

    @pytest.mark.parametrize("amid_a_read", [False, True])
    async def test_it_closes_with_the_saver(self, saver, path, amid_a_read):
        async def close(tables):
            await tables.rows("SELECT * FROM flowfn_meta")
            saver.close()
            assert await tables.rows("SELECT count(*) FROM flowfn_runs") == [(1,)]

        threads = set(threading.enumerate())
        await self.reader(saver)
        if amid_a_read:
            await saver._saver.read_on_asyncio(close)
        else:
            saver.close()
            assert (descriptors(path.parent), os.listdir(path.parent)) == ([], ["runs.db"])
        assert set(threading.enumerate()) <= threads

    async def test_it_does_not_cross_a_fork(self, saver, path):
        await self.reader(saver)
        with fork(lambda parent: descriptors(path.parent)) as child:
            assert child.receive() == []
        assert len(await absolute(saver).athreads()) == 1

    async def test_it_does_not_go_on_reading_a_replaced_file(self, saver, path):
        old = back_up(path)
        await absolute(saver).thread("since").arun(-1)
        assert len(await absolute(saver).athreads()) == 2
        old.replace(path)
        assert [len(await absolute(saver).athreads()) for _ in range(3)] == [1, 1, 1]

    def test_loops_on_several_threads_read_at_once(self, saver):
        async def read_often():
            thread = absolute(saver).thread("before")
            return {(await thread.aoutcome()).value for _ in range(20)}

        threads = set(threading.enumerate())
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda _: asyncio.run(read_often()), range(8))) == [{1}] * 8
        assert set(threading.enumerate()) <= threads

    def test_a_script_whose_loop_never_shuts_down_exits_cleanly(self, tmp_path):
        source = """
            import asyncio, sys
            from flowfn import entrypoint

            thread = entrypoint(abs, checkpointer="data/runs.db").thread("t")
            asyncio.set_event_loop(loop := asyncio.new_event_loop())
            loop.run_until_complete(thread.arun(-1))
            print(loop.run_until_complete(thread.aoutcome()).value, "aiosqlite" in sys.modules)
            loop.close()
        """
        assert output_of(tmp_path, source) == "1 True\n"
        assert os.listdir(tmp_path / "data") == ["runs.db"]


def back_up(path):
    copy = path.with_name("backup")
    with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(copy)) as target:
        source.backup(target)
    return copy


def delete_and_fork(path):
    path.unlink()
    with fork(lambda parent: None) as child:
        child.receive()


def overwrite(path):
    shutil.copy2(back_up(path), path)
    os.utime(path, (0, 0))  # As an old backup has it. A new time could equal the last one.


MISHAPS = {
    "folder deleted": lambda path: shutil.rmtree(path.parent),
    "folder moved": lambda path: path.parent.rename(path.parent.with_name("moved")),
    "deleted": lambda path: path.unlink(),
    "deleted before a fork": delete_and_fork,
    "log deleted": lambda path: os.unlink(f"{path}-wal"),
    "index deleted": lambda path: os.unlink(f"{path}-shm"),
    "replaced by a copy that has the run's lease": lambda path: back_up(path).replace(path),
    "overwritten": overwrite,
}


class TestLosingThem:
    @pytest.mark.parametrize("caller", ["sync", "asyncio"])
    @pytest.mark.parametrize("mishap", MISHAPS)
    def test_the_run_stops_and_the_saver_goes_on(self, saver, path, mishap, caller):
        reached = []

        @entrypoint(checkpointer=saver)
        def job():
            task(lambda: MISHAPS[mishap](path) and None, name="mishap")().result()
            reached.append("the next step")
            return interrupt("Go on?")

        with pytest.raises(StorageError, match=r"runs\.db.*deleted, moved or replaced"):
            call(caller, job.thread("t"), "run")
        assert not reached
        absolute(saver).thread("after").run(-1)
        assert "after" in call_in_child(stored, path)
        assert call_in_child(sql, path, "PRAGMA integrity_check") == [("ok",)]

    @pytest.mark.parametrize("caller", ["sync", "asyncio"])
    def test_between_runs_the_saver_turns_to_the_new_file(self, saver, path, caller):
        old = back_up(path)
        absolute(saver).thread("since").run(-1)
        path.rename(aside := path.with_name("aside.db"))
        old.rename(path)
        assert [each.thread_id for each in call(caller, absolute(saver), "threads")] == ["before"]
        assert call_in_child(stored, aside) == {"before", "since"}

    def test_checkpoints_by_anyone_are_no_loss(self, saver, path):
        @task
        def checkpoint(mode):
            assert call_in_child(sql, path, f"PRAGMA wal_checkpoint({mode})")[0][0] == 0
            return bytes(600_000)

        @entrypoint(checkpointer=saver)
        def job():
            return [len(checkpoint(mode).result()) for mode in ["PASSIVE", "RESTART", "TRUNCATE"]]

        assert job.thread("t").run().value == [600_000] * 3

    def test_losing_a_link_leaves_the_log_to_those_who_use_its_target(self, saver, path):
        (link := path.with_name("link.db")).symlink_to(path)
        with SqliteSaver(link) as linked:
            absolute(linked).thread("linked").run(-1)
            link.unlink()
        assert os.path.exists(f"{path}-wal")
        assert call_in_child(stored, path) == {"before", "linked"}

    def test_a_kernel_without_these_locks_still_notices(self, path, monkeypatch):
        monkeypatch.setattr("flowfn._savers.sqlite_locks._GET", 9999)
        monkeypatch.setattr("flowfn._savers.sqlite_locks._SET", 9999)
        monkeypatch.setattr("flowfn._savers.sqlite_locks._idle", {})
        with SqliteSaver(path) as saver:
            assert call("asyncio", absolute(saver).thread("t"), "run", -1).value == 1
            assert call("asyncio", absolute(saver).thread("t"), "outcome").value == 1
            with pytest.raises(StorageError, match="deleted, moved or replaced"):
                entrypoint(os.unlink, checkpointer=saver).thread("u").run(f"{path}-wal")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has these locks.")
def test_a_descriptor_whose_number_was_reused_is_not_taken_for_its_old_file(tmp_path, monkeypatch):
    from flowfn._savers import sqlite_locks

    ours, other = tmp_path / "ours", tmp_path / "other"
    ours.touch()
    other.touch()
    sqlite_locks._close_unused()
    sqlite_locks.is_in_use(str(ours))

    def let_another_thread_come_between(first, second):
        if first.st_ino != second.st_ino:
            return False
        monkeypatch.undo()
        sqlite_locks._close_unused()
        sqlite_locks.is_in_use(str(other))
        return True

    monkeypatch.setattr(os.path, "samestat", let_another_thread_come_between)
    locks = sqlite_locks.Locks(str(ours), 0)
    found = os.fstat(locks._database)
    locks.close(lambda: None)
    assert os.path.samestat(found, ours.stat())
