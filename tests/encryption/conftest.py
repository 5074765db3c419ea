import sqlite3
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from flowfn import PostgresSaver, SqliteSaver
from flowfn._cli import _run
from tests.cli.support import Ran
from tests.savers import servers


class Database:
    """One database, which each saver opens as another process would."""

    def __init__(self, location, postgres, schema, stack):
        self.location, self._postgres, self._schema, self._stack = location, postgres, schema, stack

    def open(self, keys=None, **options):
        if self._postgres:
            return self._stack.enter_context(PostgresSaver(self.location, encrypt=keys, **options))
        saver = SqliteSaver(self.location, encrypt=keys, fsync=False, **options)
        return self._stack.enter_context(saver)

    def connect(self):
        """As an application does, which commits for itself."""
        if not self._postgres:
            return sqlite3.connect(self.location)
        connection = self._postgres.connect()
        connection.autocommit = False
        return connection

    def sql(self, query):
        if self._postgres:
            query = query.replace("flowfn_", f"{servers.quoted(self._schema)}.flowfn_")
            return self._postgres.sql(query)
        with closing(sqlite3.connect(self.location, isolation_level=None)) as connection:
            return connection.execute(query).fetchall()

    def shows(self, text):
        """Whether the text is in the files, the log among them, or in a dump."""
        if self._postgres:
            dump = [servers.find_program("pg_dump"), "-n", servers.quoted(self._schema)]
            stored = subprocess.check_output([*dump, self._postgres.url()])
        else:
            path = Path(self.location)
            stored = b"".join(each.read_bytes() for each in path.parent.glob(f"{path.name}*"))
        return text.encode() in stored or text.encode().hex().encode() in stored


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    location, postgres, schema = str(tmp_path / "runs.db"), None, None
    if request.param == "postgres":
        location, postgres, schema = map(
            request.getfixturevalue, ["postgres_url", "postgres", "schema"]
        )
    with ExitStack() as stack:
        yield Database(location, postgres, schema, stack)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a command in this process, with these keys in its environment."""

    def run(keys, *arguments):
        with monkeypatch.context() as patch:
            patch.setenv("FLOWFN_KEY", ",".join(keys))
            return Ran(_run(list(map(str, arguments))), *capsys.readouterr())

    return run
