from tests.differential.harness import allows_late_task_result, differs, on, same


def doubler(lib, cache, calls, policy=None, **options):
    @lib.task(cache_policy=policy or lib.CachePolicy())
    def double(x, note=None):
        calls.append(x)
        return 2 * x

    @lib.entrypoint(cache=cache, **options)
    def flow(xs):
        return [double(x, note=place).result() for place, x in enumerate(xs)]

    return double, flow


@same
def test_hits_across_threads(lib):
    calls = []
    _, flow = doubler(lib, lib.InMemoryCache(), calls, checkpointer=lib.InMemorySaver())
    return flow.invoke([1, 2], on("a")), flow.invoke([1, 3], on("b")), calls


@same
def test_a_policy_without_a_cache(lib):
    calls = []
    _, flow = doubler(lib, None, calls)
    return flow.invoke([1]), flow.invoke([1]), calls


@same
def test_key_func(lib):
    calls, policy = [], lib.CachePolicy(key_func=lambda x, note: str(x % 10))
    _, flow = doubler(lib, lib.InMemoryCache(), calls, policy)
    return flow.invoke([1, 2]), flow.invoke([12, 11, 3]), calls


@same
@allows_late_task_result
def test_a_hit_is_marked_in_the_stream(lib):
    _, flow = doubler(lib, lib.InMemoryCache(), [])
    return list(flow.stream([1])), list(flow.stream([1]))


@same
def test_clearing_a_flow_and_a_task(lib):
    calls, cache, seen = [], lib.InMemoryCache(), []
    double, flow = doubler(lib, cache, calls, cache_policy=lib.CachePolicy())
    for clear in (dict, flow.clear_cache, lambda: double.clear_cache(cache), flow.clear_cache):
        clear()
        seen.append((flow.invoke([1]), len(calls)))
    return seen


@same
async def test_async_and_a_failure(lib):
    calls = []

    @lib.task(cache_policy=lib.CachePolicy(ttl=600))
    async def flaky(x):
        calls.append(x)
        if len(calls) == 1:
            raise ValueError("first")
        return x

    @lib.entrypoint(cache=lib.InMemoryCache())
    async def flow(x):
        return await flaky(x)

    results = []
    for _ in range(3):
        try:
            results.append(await flow.ainvoke(1))
        except ValueError:
            results.append("failed")
    return results, calls


@differs("The cache", flowfn=[1, 2], langgraph=[1, 1])
def test_a_cached_flow_with_previous(lib):
    options = {"cache": lib.InMemoryCache(), "cache_policy": lib.CachePolicy()}

    @lib.entrypoint(checkpointer=lib.InMemorySaver(), **options)
    def total(x, *, previous=None):
        return x + (previous or 0)

    return [total.invoke(1, on("a")) for _ in range(2)]
