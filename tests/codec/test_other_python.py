"""Stored code loads only on the Python that stored it. Other values load on any."""

import dataclasses
import datetime as dt
import os
import pickle
import subprocess
import sys

import cloudpickle
import pytest

from flowfn import InMemorySaver, PickleSerializer, SerializationError, entrypoint, interrupt, task
from flowfn._codec import pickling

SERIALIZER = PickleSerializer()


def local_record():
    @dataclasses.dataclass
    class Local:
        n: int

    return Local(1)


def stored_by_another(monkeypatch, value):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "_PYTHON", b"Python 3.9")
        return SERIALIZER.dumps(value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: 1,
        lambda: {"a": [(lambda: 1,)]},
        lambda: ValueError(lambda: 1),
        lambda: local_record.__code__,
        lambda: [local_record()],
    ],
)
def test_code_is_refused_at_any_depth(monkeypatch, make):
    data = stored_by_another(monkeypatch, make())
    monkeypatch.setattr(pickling, "_class_of_token", {})  # As after a restart.
    with pytest.raises(
        SerializationError, match=r"only Python 3\.9 can load, and this is Python 3"
    ):
        SERIALIZER.loads(data)


@pytest.mark.parametrize("value", [[1], "\nPython 3.9", dt.date.min, local_record, [sys]])
def test_a_value_without_code_loads(monkeypatch, value):
    assert SERIALIZER.loads(stored_by_another(monkeypatch, value)) == value


def test_a_local_class_that_is_defined_again_needs_no_stored_code(monkeypatch):
    data = stored_by_another(monkeypatch, local_record())
    monkeypatch.setattr(pickling, "_class_of_token", {})
    again = type(local_record())
    assert SERIALIZER.loads(data) == again(1)


def test_format_1_and_its_readers_know_nothing_of_this():
    assert SERIALIZER.loads(cloudpickle.dumps(lambda: 1))() == 1
    assert pickle.loads(SERIALIZER.dumps(lambda: 2))() == 2


def test_a_refused_run_continues_on_its_own_python(monkeypatch):
    ran = []

    @task
    def make():
        ran.append(1)
        return lambda n: n + 1

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        return make().result()(interrupt("n?"))

    thread = flow.thread("t")
    thread.run()
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "_PYTHON", b"Python 3.9")
        with pytest.raises(SerializationError, match=r"this is Python 3\.9\. The run is unharmed"):
            thread.resume(1)
    assert (thread.run().value, ran) == (2, [1])


@pytest.mark.only_if("OTHER_PYTHON" in os.environ)
def test_what_another_interpreter_stored():
    def stored(source):
        program = f"import flowfn; print(flowfn.PickleSerializer().dumps({source}).hex())"
        output = subprocess.check_output([os.environ["OTHER_PYTHON"], "-c", program], text=True)
        return bytes.fromhex(output)

    assert SERIALIZER.loads(stored("{1: [range(2), len]}")) == {1: [range(2), len]}
    with pytest.raises(SerializationError, match="holds code"):
        SERIALIZER.loads(stored("{1: [lambda: 1]}"))
