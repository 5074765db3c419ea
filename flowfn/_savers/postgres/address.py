"""Where a server is and how to log in. The password goes to libpq, and nowhere else."""

from __future__ import annotations

import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from flowfn._model.errors import UsageError

# Without these, a server that vanishes would be waited for for hours.
_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
    "fallback_application_name": "flowfn",
}
_TARGET, _STANDBY_TARGETS = "target_session_attrs", ("read-only", "standby", "prefer-standby")
_URL = re.compile(
    r"(?P<base>\w+://(?P<user>[^@/]*@)?(?P<place>[^?]*))(?:\?(?P<query>.*))?", re.DOTALL
)


class ConnectFailed(psycopg.OperationalError):
    """A failure to connect. psycopg's error holds the password, so this has only its text."""


def _read(text: str) -> dict[str, Any] | None:
    with suppress(psycopg.Error, ValueError):  # These quote the text.
        options = conninfo_to_dict(text)
        has_url = any("://" in str(options.get(key)) for key in ("host", "dbname"))
        if not has_url and re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
            return options
    return None


def is_read_only(raw: psycopg.Connection[Any]) -> bool:
    """Whether the server is read-only, at no round trip. One before version 14 does not tell."""
    told = raw.pgconn.parameter_status
    return b"on" in (told(b"in_hot_standby"), told(b"default_transaction_read_only"))


def _resolves_to(host: str, address: str) -> bool:
    try:
        return any(found[4][0] == address for found in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False


class Address:
    def __init__(self, options: Mapping[str, Any], schema: str | None = None) -> None:
        known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
        self._options = {name: value for name, value in options.items() if name in known}
        self.schema = schema

    @classmethod
    def parse(cls, text: str, more: Mapping[str, Any] | None = None) -> Address:
        """A URL, which may have `?schema=`, or libpq's `key=value` form."""
        schema, is_ambiguous, base = None, False, text
        if url := _URL.fullmatch(text):
            pairs = [pair for pair in (url["query"] or "").split("&") if pair]
            for pair in [pair for pair in pairs if pair.startswith("schema=")]:
                schema = unquote(pair.partition("=")[2])
                pairs.remove(pair)
            base = url["base"]
            text = f"{base}?{'&'.join(pairs)}" if pairs else base
            # Part of the password would pass for a host or a name.
            is_ambiguous = "@" in url["place"] or bool(
                re.search(r"[?&]password=", url["user"] or "")
            )
        if not is_ambiguous and (options := _read(text)) is not None:
            return cls({**options, **(more or {})}, schema)
        if not is_ambiguous and _read(base) is not None:
            raise UsageError(
                "This PostgreSQL URL has an option after its ? that cannot be read. It takes "
                "schema= and libpq's own, such as sslmode=, with any of & = % and the space in a "
                "value written as %26 %3D %25 %20."
            )
        raise UsageError(
            "This PostgreSQL URL cannot be read, and is not shown as it may hold a password. Write "
            "postgresql://user:password@host:5432/database, with any of @ / ? % in the password "
            "as %40 %2F %3F %25."
        )

    @classmethod
    def of(cls, connection: psycopg.BaseConnection[Any]) -> Address:
        options = connection.info.get_parameters()
        # psycopg adds the address that it looked up, and a failover may move the name. An address
        # that the name does not lead to is the user's own choice.
        if "hostaddr" in options and _resolves_to(options.get("host", ""), options["hostaddr"]):
            del options["hostaddr"]
        return cls({**options, "password": connection.info.password or None})

    def is_unwanted_standby(self, raw: psycopg.Connection[Any]) -> bool:
        """Whether it has landed on a standby that the user did not ask for."""
        return is_read_only(raw) and self._options.get(_TARGET) not in _STANDBY_TARGETS

    def connect(self) -> psycopg.Connection[Any]:
        """Connect to the primary, if any of the hosts or of their addresses is that."""
        raw = self._connect()
        if self.is_unwanted_standby(raw):
            with suppress(ConnectFailed):
                standby, raw = raw, self._connect(target_session_attrs="read-write")
                standby.close()
        return raw

    def _connect(self, **more: str) -> psycopg.Connection[Any]:
        try:
            return psycopg.connect(
                autocommit=True, **{**_DEFAULTS, **self._options, **more, "client_encoding": "UTF8"}
            )
        except psycopg.OperationalError as error:
            reason = " ".join(str(error).split())
        raise ConnectFailed(reason)

    def __repr__(self) -> str:
        user, host, port, name = (
            self._options.get(key) or "" for key in ("user", "host", "port", "dbname")
        )
        return f"postgresql://{user and f'{user}@'}{host}{port and f':{port}'}/{name}"
