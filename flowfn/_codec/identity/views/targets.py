"""What handles lead to, without credentials and without what differs by chance."""

from __future__ import annotations

import inspect
import os
import re
import sys
from typing import Any
from urllib.parse import urlsplit

from flowfn._codec.classes import attributes_of
from flowfn._codec.identity.entries import Handle, View

_TEMPORARY_NAME = re.compile(r"tmp[a-z0-9_]{8}(?![a-z0-9_])")
_SECRET = re.compile(r"passw|pwd|secret|token|credential|auth(?!or)|(\b|_|api)key\b", re.I)
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_FIRST_RANDOM_PORT = 32768
_MODEL_SETTINGS = (
    *("temperature", "top_p", "top_k", "seed", "n", "stop", "stop_sequences", "logit_bias"),
    *("max_tokens", "max_output_tokens", "num_predict", "frequency_penalty", "presence_penalty"),
    *("reasoning", "thinking", "model_kwargs", "extra_body", "dimensions", "size"),
)


def at(value: object, *paths: str) -> Any:
    """What the first of these dotted paths holds. Versions of a library differ in which exist."""
    for path in paths:
        found = value
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is not None:
            return found
    return None


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name))


def path(given: object) -> dict[str, object] | None:
    """A file's name. Its folder is private, since a program may be moved with its files."""
    if not isinstance(given, str | bytes | os.PathLike) or os.fsdecode(given) in ("", ":memory:"):
        return None
    folder, name = os.path.split(_TEMPORARY_NAME.sub("tmp", os.path.abspath(os.fsdecode(given))))
    return {"name": name, "_folder": folder}


def host(name: object, port: object = None) -> str:
    """A host and its port, unless that is one that this machine hands out at random."""
    is_random = str(port).isdigit() and int(str(port)) >= _FIRST_RANDOM_PORT
    if not port or (is_random and name in _THIS_MACHINE):
        return _TEMPORARY_NAME.sub("tmp", str(name or ""))
    return f"{name or ''}:{port}"


def url(given: object) -> str | None:
    """A URL without its user, password and query."""
    if not given:
        return None
    try:
        parts = urlsplit(str(given))
        return f"{parts.scheme}://{host(parts.hostname, parts.port)}{parts.path}"
    except ValueError:
        return None


def by_url(*paths: str) -> Handle:
    return Handle(lambda value: {"url": url(at(value, *paths))})


def by_path(*paths: str) -> Handle:
    return Handle(lambda value: path(at(value, *paths)))


def by_attributes(*paths: str) -> Handle:
    return Handle(lambda value: {name.rpartition(".")[2]: at(value, name) for name in paths})


def server(value: Any) -> object:
    return {"host": host(value.host, value.port)}


def _database(machine: object, port: object, name: object) -> dict[str, object]:
    return {"host": host(machine, port), "database": name}


def sqlite(connection: Any) -> object:
    """A connection's file, which only SQLite knows. Asking begins no transaction."""
    sqlite3 = sys.modules["sqlite3"]
    try:
        return path(sqlite3.Cursor(connection).execute("PRAGMA database_list").fetchall()[0][2])
    except sqlite3.Error:  # It is closed, or belongs to another thread.
        return None


def aiosqlite(connection: Any) -> object:
    opener = at(connection, "_connector")
    return opener and path(inspect.getclosurevars(opener).nonlocals.get("database"))


def postgres(address: object, options: object = None) -> object:
    """The database that a URL or a list of `name=value` settings names."""
    text = address if isinstance(address, str) else ""
    if text.startswith(("postgres://", "postgresql://")):
        where, _, query = text.partition("://")[2].rpartition("@")[2].partition("?")
        machine, _, name = where.partition("/")
        machine, port = (*re.split(r":(?=\d+$)", machine), "")[:2]
        given = {"host": machine, "port": port, "dbname": name}
        given.update(re.findall(r"(\w+)=([^&]*)", query))
    else:
        pairs = re.findall(r"(\w+)\s*=\s*('(?:\\.|[^'])*'|\S*)", text)
        given = {name: value.strip("'") for name, value in pairs}
    given.update(options if isinstance(options, dict) else {})
    return _database(
        given.get("host"), given.get("port"), given.get("dbname") or given.get("database")
    )


def psycopg(connection: Any) -> object:
    if connection.closed:  # libpq has freed its settings.
        return None
    return _database(connection.info.host, connection.info.port, connection.info.dbname)


def asyncpg(connection: Any) -> object:
    address = at(connection, "_addr")
    machine, port = address if isinstance(address, tuple) else (address, None)
    return _database(machine, port, at(connection, "_params.database"))


def postgres_pool(pool: Any) -> object:
    """The database of a pool of asyncpg or psycopg2, by the arguments that it connects with."""
    options = at(pool, "_connect_kwargs", "_kwargs") or {}
    arguments = at(pool, "_connect_args", "_args") or [options.get("dsn")]
    return postgres(arguments[0], options)


def sqlalchemy(value: Any) -> object:
    """The database of an engine, or of whatever is bound to one."""
    maker = at(value, "session_factory") or value
    bound = maker.kw.get("bind") if hasattr(maker, "kw") else at(value, "bind") or value
    address = at(bound, "url", "engine.url", "sync_engine.url")
    if address is None:
        return None
    if address.drivername.startswith("sqlite"):
        return path(address.database)
    return _database(address.host or address.query.get("host"), address.port, address.database)


def django(connection: Any) -> object:
    settings = connection.settings_dict
    if connection.vendor == "sqlite":
        return {"alias": connection.alias, **(path(settings["NAME"]) or {})}
    where = _database(settings["HOST"], settings["PORT"], settings["NAME"])
    return {"alias": connection.alias, **where}


def redis(value: Any) -> object:
    given = at(value, "connection_pool.connection_kwargs", "connection_kwargs") or {}
    return _database(given.get("host") or given.get("path"), given.get("port"), given.get("db", 0))


def mongo(client: Any) -> object:
    # Not `at`: a client answers any public name with a database.
    held = vars(client)
    seeds = held.get("_seeds") or at(held.get("_topology_settings"), "seeds") or ()
    return {"hosts": sorted(host(*seed) for seed in seeds)}


def boto_resource(resource: Any) -> object:
    names = {name: getattr(resource, name) for name in resource.meta.identifiers}
    return {"url": url(at(resource, "meta.client.meta.endpoint_url")), **names}


def model(value: Any) -> object:
    """A LangChain model by its texts and its usual settings. Any other number may be a counter."""
    return {
        name: _without_credentials(held)
        for name, held in sorted(attributes_of(value).items())
        if (name in _MODEL_SETTINGS and held not in (None, {}))
        or (isinstance(held, str) and not (name[0] == "_" or is_secret(name) or "proxy" in name))
    }


def _without_credentials(held: object) -> object:
    return url(held) if isinstance(held, str) and re.match(r"[\w+]+://", held) else held


def with_settings(handle: Handle, subclasses: list[type]) -> Handle:
    """Add what a program's own subclass keeps of its constructor's arguments, such as a URL."""
    codes = [code for cls in subclasses if (code := at(vars(cls).get("__init__"), "__code__"))]
    assigned = {name for code in codes for name in code.co_names if not is_secret(name)}
    parameters = {name for code in codes for name in code.co_varnames}
    if not assigned:
        return handle
    inherited: View = handle.target or (lambda value: None)

    def target(value: object) -> object:
        own = {
            name: _without_credentials(held)
            for name, held in sorted(attributes_of(value).items())
            if name in assigned and (name.lstrip("_") in parameters or isinstance(held, str))
        }
        return {"target": inherited(value), **own}

    return Handle(target, handle.is_cacheable)


def command_line(context: Any) -> dict[str, object]:
    """A command's name, and its options with those of its groups, which may choose its database."""
    found = {"command.name": at(context, "command.name")}
    while context is not None:
        for name, value in context.params.items():
            if isinstance(value, str | int | float | tuple | os.PathLike) and not is_secret(name):
                found.setdefault(f"params.{name}", value)
        context = context.parent
    return found
