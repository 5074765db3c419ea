"""Run one program on flowfn and on the real LangGraph, and compare what it returns.

A program is a function of `lib`, which has the names below from one library or the other. It may
be async, and may take fixtures after `lib`. Under one of these decorators it is a test:

    @same
    def test_doubling(lib):
        return lib.entrypoint()(lambda x: 2 * x).invoke(4)

    @differs("Heading in docs/langgraph-differences.md", flowfn=[1], langgraph=[])
    def test_something_else(lib): ...
"""

import asyncio
import dataclasses
import functools
import importlib
import inspect
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "langgraph-differences.md"

# Where LangGraph keeps each name. flowfn has these at its top level.
MODULES = {
    "langgraph.func": "entrypoint task",
    "langgraph.types": "CachePolicy Command Interrupt PregelTask RetryPolicy StateSnapshot "
    "StreamWriter TimeoutPolicy GraphOutput interrupt",
    "langgraph.config": "get_config get_store get_stream_writer",
    "langgraph.runtime": "Runtime get_runtime",
    "langgraph.errors": "EmptyInputError NodeTimeoutError",
    "langgraph.checkpoint.memory": "InMemorySaver MemorySaver",
    "langgraph.checkpoint.sqlite": "SqliteSaver",
    "langgraph.checkpoint.sqlite.aio": "AsyncSqliteSaver",
    "langgraph.store.base": "BaseStore Item SearchItem",
    "langgraph.store.memory": "InMemoryStore",
    "langgraph.store.sqlite": "SqliteStore",
    "langgraph.cache.memory": "InMemoryCache",
    "langgraph.cache.sqlite": "SqliteCache",
}
# And these in `flowfn.graph`.
GRAPH_MODULES = {
    "langgraph.graph": "END START MessagesState StateGraph add_messages",
    "langgraph.graph.message": "REMOVE_ALL_MESSAGES",
    "langgraph.types": "Overwrite Send",
    "langgraph.errors": "GraphRecursionError InvalidUpdateError",
    "langchain_core.messages": "RemoveMessage",
}


class Library:
    def __init__(self, name, homes):
        self.name = name
        self.homes = homes

    def __getattr__(self, name):
        return getattr(importlib.import_module(self.homes.get(name, self.name)), name)


def _homes(modules):
    return {name: module for module, names in modules.items() for name in names.split()}


FLOWFN = Library("flowfn", dict.fromkeys(_homes(GRAPH_MODULES), "flowfn.graph"))
LANGGRAPH = Library("langgraph", _homes(MODULES) | _homes(GRAPH_MODULES))


def add_name(name, *, langgraph, flowfn="flowfn"):
    """Teach `lib` one more name, given the module that has it in each library."""
    LANGGRAPH.homes[name], FLOWFN.homes[name] = langgraph, flowfn


def on(thread_id, **configurable):
    return {"configurable": {"thread_id": thread_id, **configurable}}


def raised(call, *args, **kwargs):
    """The exception of a call that must fail."""
    try:
        call(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError("The call did not fail.")


_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32}")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:[\d.]+(?:\+00:00|Z)?")
_FIELDS = {"Interrupt": ("value", "id", "response_schema")}


def normalise(value):
    """Plain data. Times become "<time>", and ids "<1>", "<2>" and so on, so equal ones stay equal.

    An object becomes a dict of its fields, with its class's name under "".
    """
    ids = {}

    def number(found):
        return ids.setdefault(found, f"<{len(ids) + 1}>")

    def fields(thing, names):
        return {"": type(thing).__name__, **{name: walk(getattr(thing, name)) for name in names}}

    def walk(thing, key=None):
        if isinstance(thing, str):
            if key == "checkpoint_id":
                return number(thing)
            return _ID.sub(lambda match: number(match[0]), _TIME.sub("<time>", thing))
        if isinstance(thing, datetime):
            return "<time>"
        if isinstance(thing, BaseException):
            return {"": type(thing).__name__, "args": walk(thing.args)}
        if isinstance(thing, Mapping):
            return {walk(name): walk(thing[name], name) for name in sorted(thing, key=str)}
        if names := _FIELDS.get(type(thing).__name__) or getattr(thing, "_fields", None):
            return fields(thing, names)
        if isinstance(thing, list | Iterator):
            return [walk(each) for each in thing]
        if isinstance(thing, tuple):
            return tuple(walk(each) for each in thing)
        if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
            return fields(thing, [field.name for field in dataclasses.fields(thing)])
        if hasattr(type(thing), "model_fields"):
            return fields(thing, type(thing).model_fields)
        return thing

    return walk(value)


def run(program, lib, **fixtures):
    if "tmp_path" in fixtures:  # Each library gets a folder of its own.
        fixtures["tmp_path"] /= lib.name
        fixtures["tmp_path"].mkdir()
    if not inspect.iscoroutinefunction(program):
        return normalise(program(lib, **fixtures))
    # asyncio.run would unset the loop that pytest-asyncio keeps for this thread.
    loop = asyncio.new_event_loop()
    try:
        return normalise(loop.run_until_complete(program(lib, **fixtures)))
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.run_until_complete(loop.shutdown_default_executor())
        loop.close()


def allows_late_task_result(program):
    """Give LangGraph a second try, for a race of its own. flowfn never gets one.

    If a sync task ends before the call to it has returned, LangGraph may let the caller go on
    before it has streamed and saved the task's result. This goes under `same` or `differs`.
    """
    program.gets_a_second_try = True
    return program


def _as_test(program, check):
    @functools.wraps(program)
    def test(**fixtures):
        ours, theirs = run(program, FLOWFN, **fixtures), run(program, LANGGRAPH, **fixtures)
        try:
            check(ours, theirs)
        except AssertionError:
            if not getattr(program, "gets_a_second_try", False):
                raise
            if "tmp_path" in fixtures:
                fixtures["tmp_path"] /= "again"
                fixtures["tmp_path"].mkdir()
            check(ours, run(program, LANGGRAPH, **fixtures))

    del test.__wrapped__
    test.__signature__ = inspect.Signature(list(inspect.signature(program).parameters.values())[1:])
    return test


def same(program):
    """Both libraries give equal results."""

    def check(ours, theirs):
        assert theirs is not None, "A program returns what is to be compared."
        assert ours == theirs

    return _as_test(program, check)


def differs(heading, *, flowfn, langgraph):
    """Each library gives its own normalised result, as that heading of the page explains."""

    def check(ours, theirs):
        assert (ours, theirs) == (flowfn, langgraph)
        assert ours != theirs
        assert heading in re.findall(r"(?m)^#+ (.*)", PAGE.read_text(encoding="utf-8"))

    return lambda program: _as_test(program, check)
