"""Store calls in a flow's own body are recorded."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from langgraph.store.memory import InMemoryStore as LangGraphStore

from flowfn import (
    InMemorySaver,
    InMemoryStore,
    JsonSerializer,
    ReplayMismatch,
    UsageError,
    entrypoint,
    get_store,
    interrupt,
    task,
)

NS = ("notes",)


@pytest.fixture(params=[InMemoryStore, LangGraphStore])
def store(request):
    return request.param()


@pytest.fixture
def flow(store):
    return entrypoint(checkpointer=InMemorySaver(serializer=JsonSerializer()), store=store)


def contents(store):
    return {item.key: item.value for item in store.search(NS)}


def test_a_resume_repeats_no_write_and_reads_what_it_read(flow, store):
    @flow
    def count():
        seen = get_store().get(NS, "n").value["n"]
        get_store().put(NS, "n", {"n": seen + 1})
        found = get_store().search(NS), get_store().list_namespaces()
        interrupt("Go on?")
        return seen, found[0][0].value, found[1], get_store().get(NS, "n").value

    store.put(NS, "n", {"n": 0})
    count.thread("t").run()
    store.put(NS, "n", {"n": 50})
    store.put(("more",), "n", {})
    assert count.thread("t").resume(True).value == (0, {"n": 1}, [NS], {"n": 50})


def test_a_key_from_chance_is_put_once_and_still_names_its_item(flow, store):
    @flow
    async def remember():
        key = str(uuid.uuid4())
        await get_store().aput(NS, key, {"key": key})
        before = await get_store().aget(NS, key)
        interrupt("Go on?")
        return before == get_store().get(NS, key) is not None

    remember.thread("t").run()
    first = contents(store)
    assert remember.thread("t").resume(True).value
    assert contents(store) == first


def test_calls_in_a_task_are_plain(flow, store):
    @task
    def note():
        get_store().put(NS, str(uuid.uuid4()), {})
        interrupt("Go on?")

    thread = flow(lambda: note().result()).thread("t")
    thread.run()
    thread.resume(True)
    assert len(contents(store)) == 2


def test_the_store_can_be_a_tasks_argument(flow, store):
    read = task(lambda store: len(store.search(NS)))

    @flow
    def count():
        return read(get_store()).result(), interrupt("Go on?")

    count.thread("t").run()
    store.put(NS, "k", {})
    assert count.thread("t").resume(1).value == (0, 1)


@pytest.mark.parametrize("branches", ["asyncio", "sync calls", "threads", "inner loop"])
def test_a_branch_never_gets_anothers_result(flow, store, branches):
    names = ["a"]

    def visit(name):
        get_store().put(NS, name, {"name": name})
        return [item.key for item in get_store().search(NS, filter={"name": name})]

    async def avisit(name):
        if branches != "asyncio":
            return visit(name)
        await get_store().aput(NS, name, {"name": name})
        return [item.key for item in await get_store().asearch(NS, filter={"name": name})]

    async def gather():
        return await asyncio.gather(*map(avisit, names))

    async def on_loop():
        return await gather(), interrupt("Go on?")

    def in_sync_code():
        if branches == "inner loop":
            loop = asyncio.new_event_loop()
            found = loop.run_until_complete(gather())
            loop.close()
        else:
            with ThreadPoolExecutor(1) as pool:
                found = [pool.submit(copy_context().run, visit, name).result() for name in names]
        return found, interrupt("Go on?")

    thread = flow(on_loop if branches in ("asyncio", "sync calls") else in_sync_code).thread("t")
    thread.run()
    store.delete(NS, "a")
    names.insert(0, "b")
    assert thread.resume(True).value == ([["b"], ["a"]], True)
    assert contents(store) == {"b": {"name": "b"}}


@pytest.mark.parametrize(
    "added",
    [
        lambda store: store.get(NS, "new"),
        lambda store: store.put(NS, "new", {}),
        lambda store: store.put(("other",), "old", {}),
    ],
)
def test_an_added_call_takes_no_others_record(flow, store, added):
    edits = []

    @flow
    def edited():
        results = [edit(get_store()) for edit in edits]
        get_store().put(NS, "old", {})
        get_store().get(NS, "old")
        interrupt("Go on?")
        return results

    edited.thread("t").run()
    edits.append(added)
    with pytest.raises(ReplayMismatch, match=r"recorded store\.\w+\(\('notes',\), 'old'\)"):
        edited.thread("t").resume(True)
    assert edited.thread("t", on_mismatch="run").resume().value == [None]


def test_what_is_no_store_is_refused():
    with pytest.raises(UsageError, match=r"InMemoryStore\(\)"):
        entrypoint(store=InMemoryStore)(lambda: get_store())()
