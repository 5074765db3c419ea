"""The table that says what the objects of each library are.

A class is named by its top-level package and its own name. So nothing has to be imported, and an
entry still holds when a library moves a class between its modules. Subclasses count alike.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from flowfn._codec.classes import lineage
from flowfn._codec.identity.entries import Data, Entry, Handle, Ignoring
from flowfn._codec.identity.views import data, files, frames, images, orm, targets, tensors
from flowfn._codec.identity.views.targets import at, by_attributes, by_path, by_url

_Listed = Entry | Callable[[Any], Entry | None]

_HANDLE = Handle()
_TEXT = Data(str.__str__)
_DISPLAY = Handle(is_cacheable=True)
_RESPONSE = data.response(status="status_code", body="_content")
# An address in memory, the machine's number of cores, and an index that counts its uses.
_ESTIMATOR = Ignoring(frozenset({"_stop_words_id", "_n_threads", "n_threads", "_tree"}))
_API = by_url("base_url", "_client.base_url")

_PACKAGES: dict[str, dict[str, _Listed]] = {
    # Databases
    "sqlite3": {
        "Connection": Handle(targets.sqlite),
        "Cursor": Handle(lambda cursor: targets.sqlite(cursor.connection)),
    },
    "aiosqlite": {
        "Connection": Handle(targets.aiosqlite),
        "Cursor": Handle(lambda cursor: targets.aiosqlite(at(cursor, "_conn"))),
    },
    "psycopg": {
        "BaseConnection": Handle(targets.psycopg),
        "BaseCursor": Handle(lambda cursor: targets.psycopg(cursor.connection)),
    },
    "psycopg_pool": {"BasePool": Handle(lambda pool: targets.postgres(pool.conninfo, pool.kwargs))},
    "psycopg2": {
        "connection": Handle(lambda connection: targets.postgres(connection.dsn)),
        "cursor": Handle(lambda cursor: targets.postgres(cursor.connection.dsn)),
        "AbstractConnectionPool": Handle(targets.postgres_pool),
    },
    "asyncpg": {
        "Connection PoolConnectionProxy": Handle(targets.asyncpg),
        "Pool": Handle(targets.postgres_pool),
    },
    "sqlalchemy": {
        "Engine Connection Session sessionmaker scoped_session": Handle(targets.sqlalchemy),
        "AsyncEngine AsyncConnection AsyncSession async_sessionmaker": Handle(targets.sqlalchemy),
        "Pool Transaction SessionTransaction async_scoped_session": _HANDLE,
        "Executable ColumnElement Subquery": Data(orm.statement, is_cacheable=False),
        "Query": Data(lambda query: orm.statement(query.statement), is_cacheable=False),
        "Table": Data(lambda table: {"name": table.fullname}, is_cacheable=False),
        "QueryableAttribute": Data(str, is_cacheable=False),
    },
    "django": {
        "Model": orm.DJANGO_ROW,
        "QuerySet": Data(orm.query_set, is_cacheable=False),
        "RawQuerySet": Data(orm.raw_query_set, is_cacheable=False),
        "BaseManager": Data(lambda it: orm.query_set(it.get_queryset()), is_cacheable=False),
        "File": files.upload("file", "name"),
        "FieldFile": Data(lambda file: {"name": file.name}, is_cacheable=False),
        "BaseDatabaseWrapper": Handle(targets.django),
        "CursorWrapper": Handle(lambda cursor: targets.django(cursor.db)),
        "ConnectionProxy": by_attributes("_alias"),
        "OutputWrapper": _DISPLAY,
    },
    "redis": {"Redis ConnectionPool": Handle(targets.redis), "RedisCluster PubSub": _HANDLE},
    "pymongo": {
        "MongoClient AsyncMongoClient": Handle(targets.mongo),
        "Database AsyncDatabase": by_attributes("client", "name"),
        "Collection AsyncCollection": by_attributes("database", "name"),
    },
    # Clients
    "requests": {"Session BaseAdapter": _HANDLE, "Response": _RESPONSE},
    "httpx httpx2": {"BaseClient": by_url("base_url"), "Response": _RESPONSE},
    "aiohttp": {
        "ClientSession": by_url("_base_url"),
        "BaseConnector": _HANDLE,
        "ClientResponse": data.response(status="status", body="_body"),
    },
    "urllib": {"OpenerDirector": _HANDLE, "addinfourl": data.response(status="status")},
    "urllib3": {
        "PoolManager": _HANDLE,
        "ConnectionPool": Handle(targets.server),
        "BaseHTTPResponse": data.response(status="status", body="_body"),
    },
    "http": {
        "HTTPConnection": Handle(targets.server),
        "HTTPResponse": data.response(status="status"),
    },
    "botocore": {"BaseClient": by_url("meta.endpoint_url"), "Session": _HANDLE},
    "boto3": {"ServiceResource": Handle(targets.boto_resource), "Session": _HANDLE},
    "openai anthropic": {"BaseClient SyncAPIResource AsyncAPIResource": _API},
    "langchain_core": {
        "BaseLanguageModel Embeddings": Handle(targets.model),
        "BaseCallbackManager": _DISPLAY,
    },
    "_socket": {"socket": _HANDLE},
    "ssl": {"SSLContext": _HANDLE},
    "smtplib": {"SMTP": by_attributes("_host")},
    "ftplib imaplib": {"FTP IMAP4": by_attributes("host")},
    "selenium": {"WebDriver": _HANDLE},
    "playwright": {"Playwright Browser BrowserContext Page APIRequestContext": _HANDLE},
    # Threads and processes
    "_thread": {"lock RLock _local": _HANDLE},
    "threading": {"Thread Event Condition Semaphore Barrier _RLock": _HANDLE},
    "queue _queue": {"Queue SimpleQueue": _HANDLE},
    "concurrent _asyncio": {"Executor Future": _HANDLE},
    "subprocess": {"Popen": _HANDLE},
    "asyncio": {
        "Lock Event Condition Semaphore Barrier Queue TaskGroup": _HANDLE,
        "AbstractEventLoop Process StreamReader StreamWriter": _HANDLE,
    },
    "multiprocessing": {
        "SemLock Event Condition Queue SimpleQueue Pool": _HANDLE,
        "BaseProcess BaseManager _ConnectionBase": _HANDLE,
    },
    "anyio trio": {"Lock Event Condition Semaphore CapacityLimiter TaskGroup Nursery": _HANDLE},
    # Files
    "_io": {
        "FileIO BytesIO StringIO TextIOWrapper": files.entry,
        "BufferedReader BufferedWriter BufferedRandom": files.entry,
    },
    "gzip bz2 lzma compression": {"GzipFile BZ2File LZMAFile ZstdFile": files.entry},
    "tempfile": {"_TemporaryFileWrapper SpooledTemporaryFile": files.entry},
    "starlette": {"UploadFile": files.upload("file", "filename")},
    "werkzeug": {"FileStorage": files.upload("stream", "filename")},
    "_csv csv": {"writer Writer DictWriter": _HANDLE},
    "zipfile": {"ZipFile": by_path("filename"), "ZipExtFile": files.entry},
    "tarfile": {"TarFile": by_path("name")},
    "shelve": {"Shelf": _HANDLE},
    # Logs and terminals
    "logging": {"Logger LoggerAdapter Handler": _DISPLAY},
    "tqdm": {"tqdm": _DISPLAY},
    "rich": {"Console Progress Live Status": _DISPLAY},
    "click": {
        "Context": Handle(targets.command_line),
        "ProgressBar": _DISPLAY,
        "LazyFile _LazyFile": by_path("name"),
    },
    # Documents and data
    # From a part of a document a task can reach the rest, which the view does not hold.
    "bs4": {
        "Tag": lambda tag: Data(data.soup, is_cacheable=tag.parent is None),
        "NavigableString": _TEXT,
    },
    "lxml": {
        "_Element": lambda node: Data(data.lxml, is_cacheable=node.getparent() is None),
        "_ElementTree": Data(data.lxml),
        "_ElementUnicodeResult": _TEXT,
    },
    "xml": {"Element": data.standard_element, "ElementTree": Data(data.standard_tree)},
    "re": {"Match": data.match},
    "openpyxl": {
        "Workbook": Data(data.workbook),
        "Worksheet ReadOnlyWorksheet WriteOnlyWorksheet": Data(data.sheet),
        "Cell MergedCell ReadOnlyCell": Data(data.cell),
    },
    "PIL": {"Image": images.entry},
    "polars": {"LazyFrame": frames.lazy_frame},
    "scipy": {"_spbase spmatrix": Data(data.sparse)},
    "torch": {"Tensor": Data(tensors.view), "Generator": Data(tensors.generator)},
    "sklearn": {
        "BaseEstimator": _ESTIMATOR,
        # These hold timings. The parameters that were tried and the best estimator still count.
        "BaseSearchCV": Ignoring(frozenset({"cv_results_", "refit_time_"})),
    },
    "flowfn": {
        "Checkpointer BaseStore BaseCache": _HANDLE,
        "File": Data(files.file),
        "Future": Data(lambda future: future._step.key, is_cacheable=False),  # It is its call.
    },
}

TABLE: dict[str, _Listed] = {
    f"{package}.{name}": entry
    for packages, classes in _PACKAGES.items()
    for package in packages.split()
    for names, entry in classes.items()
    for name in names.split()
}

_KNOWN_PACKAGES = {name.partition(".")[0] for name in TABLE} | sys.stdlib_module_names


def look_up(cls: type) -> _Listed | None:
    """The entry of the nearest class that has one, among this one and its bases."""
    if issubclass(cls, BaseException):
        return None  # urllib's errors are responses too.
    if any("_sa_class_manager" in vars(base) for base in cls.__mro__):
        return orm.sqlalchemy_row  # Mapped classes share no base.
    foreign: list[type] = []
    for base, name in zip(cls.__mro__, lineage(cls), strict=True):
        if entry := TABLE.get(name):
            return targets.with_settings(entry, foreign) if isinstance(entry, Handle) else entry
        if name.partition(".")[0] not in _KNOWN_PACKAGES:
            foreign.append(base)
    return None
