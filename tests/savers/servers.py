"""A real PostgreSQL and a real PgBouncer, each in a temporary folder and on a socket in it."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

PATIENCE = 60
PASSWORD = "s3cret-hunter2"


def find_program(name):
    """Debian keeps the servers off the PATH."""
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [os.environ.get("PATH", ""), *map(str, versions), "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders))


def why_missing(program="initdb", package="postgresql"):
    if not find_spec("psycopg"):
        return 'psycopg is not installed: pip install -e ".[test]"'
    return None if find_program(program) else f"{package} is not installed: apt install {package}"


class Server:
    def __init__(self):
        # A socket's path must be short, and root may run neither server.
        self.folder = Path(tempfile.mkdtemp(prefix="flowfn-pg-"))
        self._as_user, self._process = {}, None
        if os.getuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        self.socket = self.folder / ".s.PGSQL.5432"

    def url(self, schema=None, user="tester", password=PASSWORD, database="postgres"):
        host = quote(str(self.folder), safe="")
        query = "" if schema is None else f"?schema={quote(schema, safe='')}"
        return f"postgresql://{user}:{password}@{host}:5432/{database}{query}"

    def connect(self):
        import psycopg

        return psycopg.connect(self.url(), autocommit=True)

    def sql(self, query, parameters=None):
        with self.connect() as connection:
            cursor = connection.execute(query, parameters)
            return cursor.fetchall() if cursor.description else None

    def _spawn(self, program, *arguments):
        with open(self.folder / "log", "ab") as log:
            command = [find_program(program), *map(str, arguments)]
            return subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log, **self._as_user
            )

    def _serve(self, *command):
        import psycopg

        self._process, give_up = self._spawn(*command), time.monotonic() + PATIENCE
        while True:
            try:
                return self.sql("SELECT 1")
            except psycopg.OperationalError:
                is_coming = self._process.poll() is None and time.monotonic() < give_up
                assert is_coming, (self.folder / "log").read_text()
                time.sleep(0.02)

    def stop(self):
        if self._process is not None:
            self._process.send_signal(self.stop_signal)
            self._process.wait(PATIENCE)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # Immediate mode: the next start recovers as from a crash.

    def __init__(self, *, fsync=False):
        super().__init__()
        self._fsync = fsync

    def start(self):
        if not (self.folder / "data").exists():
            (self.folder / "password").write_text(PASSWORD)
            (self.folder / "password").chmod(0o644)
            options = "-D data -U tester -A md5 --pwfile password -E UTF8 --locale C --no-sync"
            failed = self._spawn("initdb", *options.split()).wait()
            assert not failed, (self.folder / "log").read_text()
        place = ["-D", "data", "-k", self.folder, "-p", 5432, "-h", ""]
        self._serve("postgres", *place, "-c", f"fsync={self._fsync}")

    def standby(self):
        """A streaming replica, which is yet to be started."""
        standby = Postgres()
        options = "-D data --write-recovery-conf --checkpoint fast --no-sync"
        failed = standby._spawn("pg_basebackup", "-d", self.url(), *options.split()).wait()
        assert not failed, (standby.folder / "log").read_text()
        return standby

    def crash_and_recover(self):
        self.stop()
        self.start()

    @contextmanager
    def new_schema(self):
        """Its name needs quoting, wherever it goes."""
        name = f"Test {uuid4().hex[:12]} \"'?%s\\"
        yield name
        self.sql(f"DROP SCHEMA IF EXISTS {quoted(name)} CASCADE")


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


class PgBouncer(Server):
    """In transaction mode, and a client's next transaction goes to another server connection."""

    stop_signal = signal.SIGKILL

    def __init__(self, postgres):
        super().__init__()
        self._postgres = postgres

    def start(self):
        files = {
            "users": f'"tester" "{PASSWORD}"',
            "pgbouncer.ini": f"[databases]\n* = host={self._postgres.folder} port=5432\n"
            f"[pgbouncer]\nunix_socket_dir = {self.folder}\nlisten_port = 5432\n"
            "auth_type = md5\nauth_file = users\npool_mode = transaction\n"
            "default_pool_size = 3\nmin_pool_size = 3\nserver_round_robin = 1",
        }
        for name, text in files.items():
            (self.folder / name).write_text(text + "\n")
            (self.folder / name).chmod(0o644)
        self._serve("pgbouncer", "pgbouncer.ini")
