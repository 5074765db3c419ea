"""An error comes back with all the errors that it leads to."""

import asyncio
import importlib
import sys
import threading
import urllib.error
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from flowfn import JsonSerializer, SqliteSaver, entrypoint, interrupt, task
from flowfn._codec.codec import Codec
from flowfn._remote.tasks import RemoteTraceback
from tests.codec.test_errors import JSON, FrozenError, KeywordOnly, every_codec, replayed

# On Python 3.10, pytest depends on the backport.
Group = importlib.import_module(
    "builtins" if sys.version_info >= (3, 11) else "exceptiongroup"
).ExceptionGroup


def linked(error, cause=None, context=None, hides=False):
    for name, value in ("cause", cause), ("context", context), ("suppress_context", hides):
        vars(BaseException)[f"__{name}__"].__set__(error, value)
    return error


def shape(error, seen=None):
    """All that can be seen of a chain. An error that was met before is its number."""
    seen = [] if seen is None else seen
    if isinstance(error, list | tuple):
        return [shape(each, seen) for each in error]
    if not isinstance(error, BaseException):
        return error
    if any(error is each for each in seen):
        return [each is error for each in seen].index(True)
    seen.append(error)
    is_from_worker = isinstance(error.__cause__, RemoteTraceback)
    links = [None, None, False] if is_from_worker else [
        error.__cause__, error.__context__, error.__suppress_context__
    ]  # fmt: skip
    held = sorted(item for item in vars(error).items() if not item[0].startswith("_e"))
    return type(error), str(error), shape([error.args, held, links], seen)


def implicit():
    inner = FileNotFoundError(2, "missing", "plan.toml")
    inner.__notes__ = ["while planning"]
    return linked(RuntimeError("no plan"), context=linked(KeywordOnly(code=3), context=inner))


def both():
    return linked(ValueError(1, 2), FrozenError(4), KeyError("k"), hides=True)


def holding():
    refused = ConnectionRefusedError(111, "refused")
    return linked(urllib.error.URLError(refused), context=refused)


def grouped():
    shared = OSError("disk")
    members = [linked(KeyError(n), context=shared) for n in range(2)]
    return linked(RuntimeError("all failed"), Group("both", members), members[0], hides=True)


def timed_out():
    cancelled = asyncio.CancelledError()
    return linked(TimeoutError(), cancelled, cancelled, hides=True)


def hidden():
    return linked(ValueError("plain"), context=KeyError("k"), hides=True)


def circle():
    member = KeyError("k")
    group = Group("one", [member])
    linked(member, context=group)
    return linked(group, context=member)


CHAINS = [implicit, both, holding, grouped, timed_out]


@every_codec
@pytest.mark.parametrize("make", [*CHAINS, hidden, circle])
def test_a_chain_comes_back_whole(codec, make):
    assert shape(replayed(make(), codec)) == shape(make())


@every_codec
def test_a_long_chain_keeps_every_link(codec):
    error = None
    for n in range(2000):
        error = linked(ValueError(n), context=error)
    error, numbers = replayed(error, codec), []
    while error is not None:
        numbers += error.args
        error = error.__context__
    assert numbers == list(reversed(range(2000)))


@every_codec
def test_a_link_loses_only_what_cannot_be_stored(codec):
    class Local(KeyError):
        lock = threading.Lock()

    middle = linked(Local("k"), context=OSError(5, "io"))
    middle.lock, middle.code = threading.Lock(), 7
    loaded = replayed(linked(ValueError(), context=middle), codec).__context__
    assert isinstance(loaded, KeyError)
    assert (loaded.args, vars(loaded), loaded.__context__.errno) == (("k",), {"code": 7}, 5)


@pytest.mark.parametrize("serializer", [None, JsonSerializer()])
def test_a_chain_over_the_size_limit_keeps_its_classes_texts_and_notes(serializer):
    error = implicit()
    error.body = "x" * 10_000
    last = replayed(error, Codec(serializer, max_bytes=5000)).__context__.__context__
    assert (type(last).__name__, last.__notes__) == ("FileNotFoundError", ["while planning"])
    assert str(last) == "[Errno 2] missing: 'plan.toml'"


def test_json_of_format_1_has_its_causes_and_members_inside_each_other():
    def form(cls, *args, **more):
        return {
            "module": cls.__module__,
            "script": None,
            "class": cls.__name__,
            "args": [*args],
            **more,
        }

    member = form(KeyError, 1, cause=form(OSError, "disk"))
    cause = form(Group, "one", None, group=["one", [member]])
    loaded = JSON.load_error(JSON.dump(form(ValueError, "top", cause=cause)))
    assert loaded.__suppress_context__
    assert repr(loaded.__cause__.exceptions[0].__cause__) == "OSError('disk')"


def fail(make):
    raise make()


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("serializer", [None, JsonSerializer()])
@pytest.mark.slow
def test_a_flow_sees_a_workers_chain_live_and_on_replay(tmp_path, processes, serializer):
    remote, seen = task(fail, executor=processes), []

    @entrypoint(checkpointer=SqliteSaver(tmp_path / "runs.db", serializer=serializer))
    def flow():
        seen.append([shape(remote(make).exception()) for make in CHAINS])
        error = remote(hidden).exception()
        assert (error.__cause__, error.__context__.args) == (None, ("k",))
        assert "in the worker" in error.__notes__[0]
        interrupt("Go on?")

    flow.thread("t").run()
    flow.thread("t").resume(True)
    assert seen == [[shape(make()) for make in CHAINS]] * 2


def test_a_failed_run_raises_and_keeps_its_chain(tmp_path):
    @entrypoint(checkpointer=tmp_path / "runs.db")
    def flow():
        task(fail)(implicit).result()

    with pytest.raises(RuntimeError) as caught:
        flow.thread("t").run()
    assert shape(caught.value.__context__) == shape(implicit().__context__)
    assert shape(flow.thread("t").outcome().error.__context__) == shape(implicit().__context__)
