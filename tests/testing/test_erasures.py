"""A body that erases what its tasks write is reported, and one that is safe to resume is not."""

import csv
import inspect
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from flowfn import ReplayMismatch, entrypoint, task
from flowfn.testing import check_replay
from tests.cli.support import flowfn, write

OUT = Path("out/rows.txt")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    OUT.parent.mkdir()


@task(inline=True)
def append(n):
    OUT.parent.mkdir(exist_ok=True)
    with open(OUT, "a") as file:
        file.write(f"{n}\n")


@pytest.mark.parametrize(
    "erase",
    [
        lambda: open(OUT, "w").close(),
        lambda: OUT.write_text("header\n"),
        lambda: OUT.exists() and os.truncate(OUT, 0),
        lambda: OUT.unlink(missing_ok=True),
        lambda: OUT.exists() and os.remove(os.fsencode(OUT.absolute())),
        lambda: shutil.rmtree("out"),
        lambda: shutil.copyfile(__file__, OUT),
    ],
)
def test_erasing_before_the_tasks_is_reported_at_its_line(erase):
    @entrypoint
    def export():
        erase()
        append(1)

    line = erase.__code__.co_firstlineno
    with pytest.raises(ReplayMismatch, match=rf"erasures.py:{line} \w+ .*out.*append\(\) then"):
        check_replay(export)


@pytest.mark.parametrize(
    ("options", "writer"),
    [
        ({"mode": "w"}, lambda file: lambda n: print(n, file=file)),
        ({"mode": "w", "newline": ""}, lambda file: csv.writer(file).writerow),
        ({"mode": "w+b"}, lambda file: lambda n: file.write(n.encode())),
        ({"mode": "wb", "buffering": 0}, lambda file: lambda n: file.write(n.encode())),
    ],
)
def test_writing_through_the_bodys_file_is_reported(options, writer):
    @entrypoint
    def export():
        with open(OUT, **options) as file:
            put = writer(file)
            task(lambda n: put(n) and None, name="save")("1").result()

    with pytest.raises(ReplayMismatch, match=r"empties .*rows.txt, and save\(\) then"):
        check_replay(export)


def test_a_task_that_erases_what_its_inner_tasks_write_is_reported():
    @task
    def export():
        OUT.write_text("")
        append(1)
        append(2)

    with pytest.raises(ReplayMismatch, match="empties"):
        check_replay(entrypoint(lambda: export().result()))


def test_a_body_may_write_results_while_other_tasks_run():
    began, written = threading.Event(), threading.Event()

    @task
    def slow():
        began.set()
        assert written.wait(30)
        return "row"

    @entrypoint
    def export():
        with open(OUT, "w") as file:
            row = slow()
            assert began.wait(30)
            file.write("header ")
            written.set()
            file.write(row.result())

    check_replay(export)
    assert OUT.read_text() == "header row"


def test_what_is_safe_to_resume_is_not_reported():
    @task(inline=True)
    def begin():
        OUT.write_text("")

    @task(inline=True)
    def read():
        return Path("input.txt").read_text()

    @entrypoint
    def export():
        Path("input.txt").write_text("7")
        begin()
        append(read())
        append(8)
        Path("report.txt").write_text(OUT.read_text())

    check_replay(export)
    assert Path("report.txt").read_text() == "7\n8\n"


APP = """
    import os

    @task(inline=True)
    def append(n):
        with open("rows.txt", "a") as file:
            print(n, file=file)

    @entrypoint(checkpointer="runs.db")
    def export():
        if {}:
            open("rows.txt", "w").close()
        append(1)
        append(2)
"""


def test_the_command_raises_one_doubt_before_any_crash():
    write("app.py", APP.format("True"))
    ran = flowfn("run", "app.py")
    assert (ran.code, ran.err.count("erases their work")) == (0, 1)
    assert "app.py:14 empties" in ran.err


def test_the_command_accepts_a_file_that_is_begun_only_if_it_is_missing():
    write("app.py", APP.format("not os.path.exists('rows.txt')"))
    ran = flowfn("run", "app.py")
    assert (ran.code, "erases" in ran.err) == (0, False)


def test_other_programs_get_no_hook():
    program = """
        import sys
        sys.addaudithook(lambda event, _: event == "sys.addaudithook" and print("hooked"))
        import flowfn, flowfn.testing
        print(flowfn.testing.run_flow(flowfn.entrypoint(lambda: 1)).value)
    """
    assert subprocess.check_output([sys.executable, "-c", inspect.cleandoc(program)]) == b"1\n"
