import copy
import functools
import inspect
import pickle
import pydoc
import signal
import subprocess
import sys
import traceback
import typing
from contextlib import suppress
from pathlib import Path

import cloudpickle
import pytest

import flowfn
from flowfn import entrypoint, task
from tests.hosts.support import CALLERS, PATIENCE, call, output_of, script

DECORATORS = pytest.mark.parametrize(
    "decorate", [task, task(inline=True), entrypoint], ids=["task", "inline", "flow"]
)


def price(item: str, /, qty: int = 1, *, rush: bool = False) -> int:
    """What it costs."""
    return qty


async def aprice(item: str) -> int:
    return 1


@task
def double(x):
    return 2 * x


@entrypoint
def quadruple(x):
    return double(double(x).result()).result()


class Shop:
    def __init__(self, rate):
        self.rate = rate

    @task(inline=True)
    def tax(self, total):
        return self.rate * total

    @entrypoint
    async def sell(self, item):
        return item


@DECORATORS
def test_it_looks_like_the_function(decorate):
    decorated = decorate(price)
    assert inspect.signature(decorated) == inspect.signature(price)
    assert typing.get_type_hints(decorated) == typing.get_type_hints(price)
    assert inspect.getsource(decorated) == inspect.getsource(price)
    assert inspect.unwrap(decorated) is decorated.fn is price
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        assert getattr(decorated, name) == getattr(price, name)


@DECORATORS
def test_help_shows_the_signature_and_the_docstring(decorate):
    page = pydoc.plain(pydoc.render_doc(decorate(price)))
    assert "price(item: str, /, qty: int = 1, *, rush: bool = False) -> int" in page
    assert "What it costs." in page


def test_a_bound_method_has_no_self_in_its_signature():
    assert str(inspect.signature(Shop(1).tax)) == "(total)"
    assert str(inspect.signature(Shop(1).sell)) == "(item)"
    assert str(inspect.signature(Shop.tax)) == "(self, total)"


def test_only_what_returns_a_coroutine_is_a_coroutine_function():
    inline = task(aprice, inline=True)
    for yes in (entrypoint(aprice), inline, Shop(1).sell, functools.partial(inline, "book")):
        assert inspect.iscoroutinefunction(yes)
    for no in (entrypoint(price), task(price, inline=True), task(price), task(aprice)):
        assert not inspect.iscoroutinefunction(no)


def test_pickling_and_copying_keep_the_function():
    for decorated in (double, quadruple, Shop.tax):
        assert pickle.loads(pickle.dumps(decorated)) is decorated
        assert copy.deepcopy(decorated) is decorated
    assert pickle.loads(pickle.dumps(Shop(3).tax))(2) == 6
    assert pickle.loads(pickle.dumps(task(price)))("book", 2).result() == 2


def test_cloudpickle_takes_local_tasks_and_flows(tmp_path):
    add = task(lambda x: x + 1, retry_policy=2)
    flow = entrypoint(lambda x: add(x).result(), checkpointer=tmp_path / "runs.db")
    assert pickle.loads(cloudpickle.dumps(flow))(1) == 2


def test_bound_methods_compare_as_plain_ones_do():
    shop = Shop(1)
    assert len({shop.tax, shop.tax, Shop(1).tax}) == 2


@DECORATORS
def test_wrong_arguments_raise_a_type_error_that_names_the_function(decorate):
    with pytest.raises(TypeError, match=r"price\(\).*'item'"):
        decorate(price)().result()


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_traceback_has_the_users_frames_and_few_of_ours(saver, is_async, caller):
    @task(inline=True)
    def inner():
        raise KeyError("why")

    @task
    def outer():
        inner()

    def flow():
        outer().result()

    async def aflow():
        await outer()

    body = aflow if is_async else flow
    with pytest.raises(KeyError) as caught:
        call(caller, entrypoint(body, checkpointer=saver).thread("t"), "run")
    frames = traceback.extract_tb(caught.tb)
    users = [frame.name for frame in frames if frame.filename == __file__]
    assert users[1:] == [body.__name__, "outer", "inner"]
    assert sum(Path(flowfn.__file__).parent in Path(f.filename).parents for f in frames) <= 2
    assert caught.value.__context__ is None


@pytest.mark.slow
def test_pdb_stops_in_a_task_and_sees_its_locals(tmp_path):
    source = """
        from flowfn import entrypoint, task

        @task
        def work(x):
            breakpoint()
            return x + 1

        @entrypoint
        def flow():
            return work(41).result()

        print("value", flow.thread("t").run().value)
    """
    out = output_of(tmp_path, source, typed="p f'x is {x}'\ncontinue\n")
    assert "x is 41" in out
    assert out.endswith("value 42\n")


STUCK = """
    import asyncio, signal, sys, time
    from flowfn import entrypoint, task

    signal.signal(signal.SIGURG, lambda *_: None)
    style, stall = sys.argv[1], int(sys.argv[2])

    @task
    def first():
        print("first")
        return 1

    @task(retry_policy=3)
    def slow():
        print("slow")
        time.sleep(stall)
        return 2

    @task
    async def aslow():
        print("slow")
        await asyncio.sleep(stall)
        return 2

    @entrypoint
    def flow():
        one = first().result()
        return one + slow().result(timeout=600 if style == "pooled" else None)

    @entrypoint
    async def aflow():
        return await first() + await (slow if style == "asyncio-thread" else aslow)()

    if style.startswith("asyncio"):
        print(asyncio.run(aflow.thread("t").arun()).value)
    elif style == "trio":
        import trio
        print(trio.run(flow.thread("t").arun).value)
    else:
        print((aflow if style == "async-flow" else flow).thread("t").run().value)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It sends a POSIX signal.")
@pytest.mark.parametrize(
    "style", ["sync", "pooled", "async-flow", "asyncio", "asyncio-thread", "trio"]
)
@pytest.mark.slow
def test_ctrl_c_stops_at_once_and_the_run_can_continue(tmp_path, style):
    with script(tmp_path, STUCK, style, "600") as process:
        assert [process.stdout.readline() for _ in range(2)] == ["first\n", "slow\n"]
        process.send_signal(signal.SIGINT)
        for _ in range(PATIENCE * 5):
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
                break
            # Python overlooks a signal that lands just before a blocking call, until the next one.
            process.send_signal(signal.SIGURG)
        out, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out) == (-signal.SIGINT, "")
    assert err.splitlines()[-1] == "KeyboardInterrupt"
    assert output_of(tmp_path, STUCK, style, "0") == "slow\n3\n"


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_exit_in_a_task_is_neither_retried_nor_recorded(saver, kind, is_async):
    errors = [kind()]

    def work():
        if errors:
            raise errors.pop()
        return "done"

    async def awork():
        return work()

    step = task(awork if is_async else work, retry_policy=3)
    thread = entrypoint(lambda: step().result(), checkpointer=saver).thread("t")
    with pytest.raises(kind):
        thread.run()
    assert thread.run().value == "done"
