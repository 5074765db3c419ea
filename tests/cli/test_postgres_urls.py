"""The commands on PostgreSQL."""

import pytest

from flowfn._cli.showing import command
from tests.cli.support import flowfn, write


def test_a_run_pauses_and_is_answered_and_no_password_shows(postgres_url, cli):
    write("shop.py", "@entrypoint\ndef order():\n    return interrupt('Go on?')\n")
    paused = flowfn("run", "shop.py", "--thread", "t", "--db", postgres_url)
    assert (paused.code, "--db 'postgresql://tester@" in paused.err) == (3, True)
    answered = cli("answer", "t", "yes", "--db", postgres_url)
    listed = cli("ls", "--db", postgres_url)
    assert "queued" in listed.out
    assert "hunter2" not in str([paused, answered, listed])


@pytest.mark.parametrize("url", ["postgres://u:hunter2@h/d", "postgresql://h?password=hunter2&a=b"])
def test_a_command_to_paste_has_no_password(url):
    assert "hunter2" not in command("resume", db=url)
