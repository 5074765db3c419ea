"""What was stored loads, however little of the stack its reader has left."""

import inspect
import sys
from decimal import Decimal

import pytest

from flowfn import InMemorySaver, JsonSerializer, PickleSerializer, entrypoint, interrupt, task
from flowfn._codec.codec import Codec

if sys.version_info < (3, 11):
    from exceptiongroup import ExceptionGroup

pytestmark = pytest.mark.parametrize("serializer", [JsonSerializer(), PickleSerializer()])


def with_frames_left(left, call):
    def descend(frames):
        return descend(frames - 1) if frames else call()

    return descend(sys.getrecursionlimit() - len(inspect.stack(0)) - left)


def nested(wrap, depth, value):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    "wrap",
    [lambda it: [it, []], lambda it: {"]": it, "": {}}, lambda it: (it,), lambda it: {1: it}],
)
def test_a_value(serializer, wrap):
    value = nested(wrap, 150, ['"[{,:', -1.5e30, None, True, b"", Decimal("1.10"), {2}])
    data = serializer.dumps(value)
    assert repr(with_frames_left(80, lambda: serializer.loads(data))) == repr(value)


def test_groups_of_errors(serializer):
    codec = Codec(serializer)
    data = codec.dump_error(nested(lambda it: ExceptionGroup("g", [it]), 100, KeyError(1)))
    loaded = with_frames_left(80, lambda: codec.load_error(data))
    assert repr(nested(lambda it: it.exceptions[0], 100, loaded)) == "KeyError(1)"


def test_a_run_that_a_deep_caller_resumes(serializer):
    @task
    def make():
        return nested(lambda it: [it], 300, 1)

    @task
    def unwrap(value):
        return nested(lambda it: it[0], 300, value)

    @entrypoint(checkpointer=InMemorySaver(serializer=serializer))
    def flow():
        return unwrap(make().result()).result() + interrupt("plus?")

    flow.thread("t").run()
    assert with_frames_left(200, lambda: flow.thread("t").resume(1)).value == 2
