import pytest

from flowfn import Limit, Worker, entrypoint, interrupt
from tests.cli.support import NASTY, Terminal, copy, is_harmless, write


def flows(db):
    @entrypoint(checkpointer=db, name="child")
    def child(n):
        return n if n else interrupt(NASTY)

    @entrypoint(checkpointer=db, name="parent")
    def parent(count):
        return sum(future.result() for future in [child.spawn(n) for n in range(count)])

    return parent, child


@pytest.fixture
def asking(folder):
    """The thread of the one among twelve children that waits for an answer."""
    return flows(folder / "default.db")[0].thread("p").run(12).children[0].thread_id


def test_ls_names_parents_and_filters_by_them(cli, asking):
    header, *rows = cli("ls").out.splitlines()
    assert header.split()[:2] == ["THREAD", "PARENT"]
    assert [row.split()[1] for row in rows] == [*["p"] * 12, "parent"]
    assert "--no-children" in cli("ls", "-n", 3).err
    [_, row] = cli("ls", "--no-children").out.splitlines()
    assert "the child child(n=0)" in row
    [found] = cli("ls", "--parent", "p", "--status", "paused", "--json").json
    assert (found["thread_id"], found["parent"]) == (asking, "p")
    assert cli("ls", "--parent", "p", "--no-children").code == 2


def test_show_counts_children_and_lists_first_those_that_need_someone(cli, asking):
    shown = cli("show", "p").out
    assert is_harmless(shown)
    assert f"Children: 1 paused, 11 done\n  {asking}  child  paused: " in shown
    assert "and 2 more: flowfn ls --parent=p\n" in shown
    assert shown.endswith(f"Waits for the child child(n=0) on thread {asking}\n")
    assert "more:" not in cli("show", "p", "--all").out
    assert len(cli("show", "p", "--json").json["children"]) == 12
    assert "Parent: p\n" in cli("show", asking).out


def test_a_copied_family_goes_on_in_its_new_database(folder, asking):
    parent, child = flows(folder / "new.db")
    parent.thread("other").run(0)  # So that the copied runs get other ids.
    copy(folder / "default.db", folder / "new.db")
    child.thread(asking).resume(100)
    assert parent.thread("p").outcome().status == "queued"
    assert parent.thread("p").resume().value == 166


def test_run_asks_the_questions_of_children_at_any_depth(cli):
    source = """
        @entrypoint
        def tree(depth: int):
            below = tree.spawn(depth - 1).result() if depth else []
            return [*below, interrupt(f"At {depth}?", response_schema=int)]
    """
    write("app.py", source)
    terminal = Terminal("run", "app.py", "2", "-t", "t", NO_COLOR="1")
    for keys in ("many\n", "7\n", "8\n", "9\n"):
        terminal.type(keys)
    code, screen = terminal.finish()
    assert (code, screen.count("asks:")) == (0, 2)
    assert "The child tree(depth=0) asks:\r\nAt 0?" in screen
    assert "[7, 8, 9]" in screen


def test_ls_and_show_name_the_limit_that_a_run_waits_for(cli, folder):
    @entrypoint(checkpointer=folder / "default.db", limit=Limit("vendor", rate=1, per=3600))
    def call():
        pass

    call.thread("first").run()
    call.thread("second").enqueue()
    Worker(call).run(until_idle=True)
    assert "waiting for the limit 'vendor'" in cli("ls", "--status", "queued").out
    assert cli("show", "second").out.endswith("Waits for the limit 'vendor'\n")
