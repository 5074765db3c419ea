"""A PostgreSQL that has pgvector: the one in $PGVECTOR_BIN, or else Debian's."""

import os
from pathlib import Path

from tests.savers import servers


def find_programs():
    """The folder of such a server's programs, or None."""
    if given := os.environ.get("PGVECTOR_BIN"):
        return Path(given)
    for control in Path("/usr/share/postgresql").glob("*/extension/vector.control"):
        return Path("/usr/lib/postgresql", control.parents[1].name, "bin")
    return None


class WithPgvector(servers.Postgres):
    def _spawn(self, program, *arguments):
        return super()._spawn(str(find_programs() / program), *arguments)
