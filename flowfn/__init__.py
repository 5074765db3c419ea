"""Durable Python functions: they survive crashes, pause for days and redo no finished work.

Put `@entrypoint` on a function and `@task` on those that it calls. Then `flow.thread(id)` gives a
`Thread` to run it on and resume it by, and each of those returns an `Outcome`.

Waiting:        interrupt, sleep, receive, as_completed, race
Inside a flow:  now, uuid, random, patched, current_step, continue_as_new, is_pausing
Many runs:      flow.spawn, thread.enqueue, thread.retry, priority=, delay=, deadline=
Effects:        rollback, on_failure=, transaction= with current_transaction, connection=
Policies:       RetryPolicy, CachePolicy, TimeoutPolicy, Limit
Storage:        SqliteSaver, PostgresSaver, InMemorySaver, a store and a cache for each, encrypt=
Operating:      Worker, Schedule, check_runs, prune, prune_transactions, and the `flowfn` command
LangGraph's:    flow.invoke, flow.stream, Command, get_stream_writer, get_store, get_runtime
Modules:        flowfn.graph, flowfn.agents, flowfn.testing
"""

import importlib as _importlib
import typing as _typing

from flowfn._adapter.entrypoint import entrypoint
from flowfn._adapter.flow import Flow
from flowfn._adapter.inputs import EmptyInputError
from flowfn._api.control import GraphDrained, RunControl
from flowfn._api.inside import (
    current_step,
    get_stream_writer,
    interrupt,
    is_pausing,
    now,
    patched,
    random,
    scratch_dir,
    uuid,
)
from flowfn._api.task import Task, task
from flowfn._api.thread import Thread
from flowfn._checkpointers.base import Checkpointer, InMemorySaver, SqliteSaver
from flowfn._codec.serializers import JsonSerializer, PickleSerializer, Serializer
from flowfn._hosts.future import Future
from flowfn._model.errors import (
    FlowError,
    FlowWarning,
    InterruptClosed,
    InterruptTimeout,
    InvalidAnswer,
    LeaseLost,
    LimitExceeded,
    ReplayMismatch,
    RunCancelled,
    RunPaused,
    SerializationError,
    StorageError,
    TaskTimeout,
    ThreadBusy,
    ThreadConflict,
    TooManyFailures,
    UnknownThread,
    UsageError,
    WorkerDied,
)
from flowfn._model.outcome import CurrentStep, Interrupt, Outcome
from flowfn._model.policies import RetryPolicy

if _typing.TYPE_CHECKING:
    from flowfn._adapter.command import Command, Send
    from flowfn._adapter.state.shapes import CheckpointTuple, GraphOutput, PregelTask, StateSnapshot
    from flowfn._api.runtime import Runtime, StreamWriter, get_config, get_runtime, get_store
    from flowfn._api.timeouts import TimeoutPolicy
    from flowfn._api.waits import as_completed, asleep, continue_as_new, race, receive, sleep
    from flowfn._cache.kinds import (
        BaseCache,
        DatabaseCache,
        InMemoryCache,
        PostgresCache,
        SqliteCache,
    )
    from flowfn._cache.policy import CachePolicy
    from flowfn._checking.runs import Finding, acheck_runs, check_runs
    from flowfn._checkpointers.postgres import AsyncPostgresSaver, PostgresSaver
    from flowfn._checkpointers.pruning import Pruned, aprune, prune
    from flowfn._children.future import ChildFuture
    from flowfn._codec.identity.table import identify
    from flowfn._drawing.runs import RunGraph
    from flowfn._limits.limit import Limit
    from flowfn._model.file import File
    from flowfn._model.reports import Doubt, RunEvent, StepEvent, StepInfo
    from flowfn._rollback.block import rollback
    from flowfn._store.base import NOT_PROVIDED, BaseStore, InvalidNamespaceError, Item, SearchItem
    from flowfn._store.kinds import (
        AsyncPostgresStore,
        DatabaseStore,
        InMemoryStore,
        PostgresStore,
        SqliteStore,
    )
    from flowfn._thread_pool import ThreadPoolExecutor
    from flowfn._transactions.pruning import aprune_transactions, prune_transactions
    from flowfn._transactions.tasks import current_transaction
    from flowfn._worker.schedules import Schedule
    from flowfn._worker.worker import Worker

# LangGraph's names for the same things.
AsyncSqliteSaver = SqliteSaver
BaseCheckpointSaver = Checkpointer
MemorySaver = InMemorySaver
NodeTimeoutError = TaskTimeout

__all__ = [
    "NOT_PROVIDED",
    "AsyncPostgresSaver",
    "AsyncPostgresStore",
    "AsyncSqliteSaver",
    "BaseCache",
    "BaseCheckpointSaver",
    "BaseStore",
    "CachePolicy",
    "CheckpointTuple",
    "Checkpointer",
    "ChildFuture",
    "Command",
    "CurrentStep",
    "DatabaseCache",
    "DatabaseStore",
    "Doubt",
    "EmptyInputError",
    "File",
    "Finding",
    "Flow",
    "FlowError",
    "FlowWarning",
    "Future",
    "GraphDrained",
    "GraphOutput",
    "InMemoryCache",
    "InMemorySaver",
    "InMemoryStore",
    "Interrupt",
    "InterruptClosed",
    "InterruptTimeout",
    "InvalidAnswer",
    "InvalidNamespaceError",
    "Item",
    "JsonSerializer",
    "LeaseLost",
    "Limit",
    "LimitExceeded",
    "MemorySaver",
    "NodeTimeoutError",
    "Outcome",
    "PickleSerializer",
    "PostgresCache",
    "PostgresSaver",
    "PostgresStore",
    "PregelTask",
    "Pruned",
    "ReplayMismatch",
    "RetryPolicy",
    "RunCancelled",
    "RunControl",
    "RunEvent",
    "RunGraph",
    "RunPaused",
    "Runtime",
    "Schedule",
    "SearchItem",
    "Send",
    "SerializationError",
    "Serializer",
    "SqliteCache",
    "SqliteSaver",
    "SqliteStore",
    "StateSnapshot",
    "StepEvent",
    "StepInfo",
    "StorageError",
    "StreamWriter",
    "Task",
    "TaskTimeout",
    "Thread",
    "ThreadBusy",
    "ThreadConflict",
    "ThreadPoolExecutor",
    "TimeoutPolicy",
    "TooManyFailures",
    "UnknownThread",
    "UsageError",
    "Worker",
    "WorkerDied",
    "acheck_runs",
    "aprune",
    "aprune_transactions",
    "as_completed",
    "asleep",
    "check_runs",
    "continue_as_new",
    "current_step",
    "current_transaction",
    "entrypoint",
    "get_config",
    "get_runtime",
    "get_store",
    "get_stream_writer",
    "identify",
    "interrupt",
    "is_pausing",
    "now",
    "patched",
    "prune",
    "prune_transactions",
    "race",
    "random",
    "receive",
    "rollback",
    "scratch_dir",
    "sleep",
    "task",
    "uuid",
]

# Most programs use few of these, so each module is imported when one of its names is asked for.
_ON_DEMAND = {
    "_api.waits": "as_completed asleep continue_as_new race receive sleep",
    "_api.timeouts": "TimeoutPolicy",
    "_api.runtime": "Runtime StreamWriter get_config get_runtime get_store",
    "_adapter.command": "Command Send",
    "_adapter.state.shapes": "CheckpointTuple GraphOutput PregelTask StateSnapshot",
    "_checking.runs": "Finding acheck_runs check_runs",
    "_children.future": "ChildFuture",
    "_drawing.runs": "RunGraph",
    "_cache.kinds": "BaseCache DatabaseCache InMemoryCache PostgresCache SqliteCache",
    "_cache.policy": "CachePolicy",
    "_checkpointers.postgres": "AsyncPostgresSaver PostgresSaver",
    "_checkpointers.pruning": "Pruned aprune prune",
    "_store.base": "BaseStore InvalidNamespaceError Item NOT_PROVIDED SearchItem",
    "_store.kinds": "AsyncPostgresStore DatabaseStore InMemoryStore PostgresStore SqliteStore",
    "_limits.limit": "Limit",
    "_thread_pool": "ThreadPoolExecutor",
    "_transactions.pruning": "aprune_transactions prune_transactions",
    "_transactions.tasks": "current_transaction",
    "_rollback.block": "rollback",
    "_worker.schedules": "Schedule",
    "_worker.worker": "Worker",
    "_codec.identity.table": "identify",
    "_model.file": "File",
    "_model.reports": "Doubt RunEvent StepEvent StepInfo",
}

if not _typing.TYPE_CHECKING:  # A checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        for module, names in _ON_DEMAND.items():
            if name in names.split():
                globals()[name] = getattr(_importlib.import_module(f"flowfn.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'flowfn' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
