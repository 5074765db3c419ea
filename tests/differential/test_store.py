import uuid

from tests.differential.harness import allows_late_task_result, differs, on, raised, same

NS = ("users", "1")


def filled(store):
    store.put(("users", "2"), "z", {"n": 1, "tags": ["a", "b"], "by": {"x": 1, "y": 2}})
    store.put(NS, "k", {"n": "2"})
    store.put(("users", "2"), "a", {"n": 3.5, "flag": True})
    store.put(("users2", "1", "x"), "q", {"n": 0})
    return store


def keys(items):
    return [item.key for item in items]


def letters(texts):
    return [[text.count("a"), text.count("b") + 0.5] for text in texts]


def ranks(items):
    return [(item.key, item.score and round(item.score, 9)) for item in items]


@same
def test_items(lib):
    store = filled(lib.InMemoryStore())
    item, [found] = store.get(NS, "k"), store.search(NS)
    store.put(NS, 7, {})
    store.put(NS, "k", None)
    kinds = isinstance(store, lib.BaseStore), type(item) is lib.Item, type(found) is lib.SearchItem
    return (
        kinds,
        item.dict(),
        found.dict(),
        item.namespace,
        store.get(NS, "k"),
        store.get(NS, 7).key,
    )


@same
def test_order_and_paging(lib):
    store = filled(lib.InMemoryStore())
    store.put(("users", "2"), "z", {})
    prefixes = [(), ("users",), ("user",), NS]
    return [keys(store.search(p, limit=2, offset=n)) for p in prefixes for n in range(4)]


@same
def test_filters(lib):
    store = filled(lib.InMemoryStore())
    filters = [{"n": {op: 2}} for op in ("$eq", "$ne", "$gt", "$gte", "$lt", "$lte")]
    filters += [{}, {"absent": None}, {"by": {"x": 1}}, {"by.x": 1}, {"by": {}}, {"flag": 1}]
    filters += [{"tags": ("a", "b")}, {"tags": "a"}, {"by": {"x": {"$gte": 1}}, "n": 1}]
    refused = raised(store.search, (), filter={"n": {"$in": [1]}})
    return [keys(store.search((), filter=f)) for f in filters], type(refused).__name__


@same
def test_namespaces(lib):
    store = filled(lib.InMemoryStore())
    options = [{}, {"prefix": ("*", "1")}, {"suffix": ("1",)}, {"suffix": ("1", "*")}]
    options += [{"max_depth": 1}, {"limit": 1, "offset": 1}, {"prefix": ("users",), "max_depth": 5}]
    return [store.list_namespaces(**each) for each in options]


@same
def test_bad_namespaces(lib):
    errors = [raised(lib.InMemoryStore().put, bad, "k", {}) for bad in [(), ("",), ("a", 1)]]
    return [(type(error).__name__, isinstance(error, ValueError)) for error in errors]


@same
def test_the_texts_that_are_embedded(lib):
    texts = []
    store = lib.InMemoryStore(index={"dims": 2, "embed": lambda t: texts.append(t) or letters(t)})
    value = {"t": ["a", "é"], "u": {"v": 3, "w": None}, "l": [{"x": "q"}, {"x": "r"}]}
    store.put(NS, "k", value)
    for path in ["t", "t[*]", "u", "u.v", "u.w", "l[*].x", "l[-1].x", "l[5].x", "{u.v,t}", "no"]:
        store.put(NS, "k", value, index=[path])
    return texts


@same
async def test_ranking(lib):
    async def embed(texts):
        return letters(texts)

    store = lib.InMemoryStore(index={"dims": 2, "embed": embed, "fields": ["t"]})
    for text in ("b", "aab", "aaaa", "ab"):
        await store.aput(NS, text, {"t": text, "size": len(text)})
    await store.aput(NS, "plain", {"t": "a"}, index=False)
    options = [{}, {"limit": 2, "offset": 1}, {"filter": {"size": 2}}]
    return [ranks(await store.asearch(NS, query="aa", **each)) for each in options]


@same
@allows_late_task_result
def test_memory_across_threads(lib):
    @lib.task
    def recall():
        return [item.value for item in lib.get_store().search(NS)]

    @lib.entrypoint(checkpointer=lib.InMemorySaver(), store=lib.InMemoryStore())
    def chat(text, *, store):
        store.put(NS, str(uuid.uuid4()), {"text": text})
        return recall().result()

    return chat.invoke("a", on("1")), list(chat.stream("b", on("2")))


@same
async def test_an_async_flow(lib):
    @lib.entrypoint(store=filled(lib.InMemoryStore()))
    async def forget(key, *, store):
        before = await store.aget(("users", "2"), key)
        await store.adelete(("users", "2"), key)
        return before.value, keys(await store.asearch(())), await store.alist_namespaces()

    return await forget.ainvoke("a")


@differs("The store", flowfn=1, langgraph=2)
def test_a_resume_does_not_put_again(lib):
    @lib.entrypoint(checkpointer=lib.InMemorySaver(), store=lib.InMemoryStore())
    def note(text, *, store):
        store.put(NS, str(uuid.uuid4()), {"text": text})
        lib.interrupt("Go on?")
        return len(store.search(NS))

    note.invoke("a", on("1"))
    return note.invoke(lib.Command(resume=True), on("1"))


@differs("The store", flowfn=({"n": "2"}, False), langgraph=({}, True))
def test_copies_and_emptied_namespaces(lib):
    store = filled(lib.InMemoryStore())
    store.get(NS, "k").value.clear()
    value = store.get(NS, "k").value
    store.delete(NS, "k")
    return value, NS in store.list_namespaces()
