"""The workers' reports, and the page of workers, schedules, queues and limits."""

import json
import subprocess
import sys
import threading

import pytest
from bs4 import BeautifulSoup

from flowfn import Limit, Schedule, Worker, entrypoint, task
from flowfn._hosts.calling import blocking
from flowfn._savers import workers
from flowfn._worker import presence
from flowfn.ui import User


@pytest.fixture(autouse=True)
def a_worker_waits_for_its_reports(monkeypatch):
    monkeypatch.setattr(presence, "_LONGEST_WAIT", 30)


def rows(client):
    page = BeautifulSoup(client.get("/workers").text, "html.parser")
    return {
        section.h2.text: [" ".join(row.text.split()) for row in section.select("tbody tr")]
        for section in page.select("section")
    }


def read(saver, transaction):
    return blocking(lambda host: host.read(saver._saver, transaction))


def change(saver, sql, *parameters):
    written = saver._saver.write(lambda tables: tables.change(sql, parameters), may_block=True)
    written.block()
    written.result()


def test_a_worker_is_shown_with_its_work_until_it_stops(connect, saver):
    client, seen = connect(saver, lambda *_: User("ada", sees_all=True)), []

    @task(limit=Limit("vendor", concurrency=2, rate=30, per=60))
    def look():
        seen.append(rows(client))

    @entrypoint(checkpointer=saver, name="served")
    def served():
        look().result()

    @entrypoint(checkpointer=saver, name="other")
    def other():
        pass

    served.thread("now").enqueue()
    served.thread("later", delay=3600).enqueue()
    other.thread("waits").enqueue()
    nightly = Schedule(served, "0 2 29 2 *", thread_id="leap")
    Worker(schedules=[nightly], concurrency=3).run(until_idle=True)
    [worker], [schedule] = seen[0]["At work"], seen[0]["Schedules"]
    assert "served" in worker and "1 of 3 runs" in worker
    assert schedule.startswith("served 0 2 29 2 * UTC leap in ")
    assert seen[0]["Queues"] == ["other 1 0 0 0 None", "served 0 1 1 0 1"]
    assert seen[0]["Limits"] == ["vendor 1 of 2 1 of 30 in 60 s 0"]
    assert not rows(client)["At work"] and not read(saver, workers.served_flows)
    assert not read(saver, lambda tables: tables.rows("SELECT 1 FROM flowfn_workers"))
    assert "No worker is there for other." in client.get("/workers").text


def test_the_page_has_only_what_the_user_may_see(connect, db):
    @entrypoint(checkpointer=db, name="job", limit=Limit("one", rate=1, per=3600))
    def job():
        seen.append(rows(client))

    client, seen = connect(db, lambda _, __, thread: None if thread == "theirs" else "bob"), []
    for threads in (["first"], ["theirs", "mine"]):
        for thread in threads:
            job.thread(thread).enqueue()
        Worker(schedules=[Schedule(job, "0 2 29 2 *", thread_id="theirs")]).run(until_idle=True)
    assert seen[0]["At work"] and not seen[0]["Schedules"]
    assert rows(client)["Queues"] == ["job 0 1 0 0 None"]
    assert rows(client)["Limits"] == ["one Any 1 of 1 in 3,600 s 1 · next is mine"]
    no_fleet = connect(db, lambda _, action, thread: "bob" if action == "view" else None)
    assert no_fleet.get("/workers").status_code == 403


def test_a_worker_elsewhere_counts_until_its_report_runs_out(saver):
    about = workers.LiveWorker("t/30", "far/away 1 2", 0, 1, [("job", None)], [])
    sql = "INSERT INTO flowfn_workers VALUES ('t/30', ?, ?)"
    change(saver, sql, read(saver, lambda tables: tables.now()) + 30, json.dumps(about._asdict()))
    assert read(saver, lambda tables: workers.has_worker(tables, "job"))
    change(saver, "UPDATE flowfn_workers SET until = until - 31")
    assert not read(saver, workers.live)
    Worker(entrypoint(checkpointer=saver, name="job")(lambda: None)).run(until_idle=True)
    assert not read(saver, lambda tables: tables.rows("SELECT 1 FROM flowfn_workers"))


def test_an_idle_worker_goes_on_reporting(db, work, monkeypatch):
    reports, report = threading.Semaphore(0), workers.report

    async def counted(*arguments, **options):
        await report(*arguments, **options)
        reports.release()

    monkeypatch.setattr(workers, "report", counted)
    monkeypatch.setattr(presence, "_INTERVAL", 0.01)
    work(entrypoint(checkpointer=db, name="job")(lambda: None))
    assert all(reports.acquire(timeout=30) for _ in range(3))


def test_a_worker_that_cannot_report_works_all_the_same(db):
    job = entrypoint(checkpointer=db, name="job")(lambda: 1)
    job.thread("t").enqueue()
    change(db, "DROP TABLE flowfn_workers")
    Worker(job).run(until_idle=True)
    assert job.thread("t").outcome().value == 1


@pytest.mark.slow
def test_a_worker_that_is_killed_on_this_machine_is_gone_at_once(db):
    script = """if True:
        import sys, flowfn
        @flowfn.entrypoint(checkpointer=sys.argv[1])
        def job():
            print(flush=True)
        job.thread("t").enqueue()
        flowfn.Worker(job).run()"""
    with subprocess.Popen([sys.executable, "-c", script, db.path], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            assert read(db, workers.served_flows) == {"job"}
        finally:
            child.kill()
    assert not read(db, workers.served_flows)
