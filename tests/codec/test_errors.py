import asyncio
import dataclasses
import importlib
import json
import ssl
import subprocess
import sys
import threading
import urllib.error

import httpx
import pydantic
import pydantic_core
import pytest

from flowfn._codec.codec import Codec
from flowfn._codec.serializers import JsonSerializer
from flowfn._model.errors import SerializationError


class TextOnly:
    """A custom serializer that takes nothing but strings."""

    def dumps(self, value):
        return value.encode()[::-1]

    def loads(self, data):
        return data[::-1].decode()


PICKLE, JSON = Codec(), Codec(JsonSerializer())
every_codec = pytest.mark.parametrize(
    "codec", [PICKLE, JSON, Codec(TextOnly(), secret="s")], ids=["pickle", "json", "custom"]
)


class KeywordOnly(Exception):
    def __new__(cls, *, code):
        return super().__new__(cls)

    def __init__(self, *, code):
        super().__init__(f"failed with {code}")
        self.code = code


class Slotted(Exception):
    __slots__ = ("code",)

    def __init__(self, code):
        self.code = code


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


class TwoBases(KeyError, OSError):
    pass


class NeedsItsLock(Exception):
    def __str__(self):
        return f"locked: {self.lock.locked()}"


class Form(pydantic.BaseModel):
    n: int = pydantic.Field(gt=0)
    name: str = ""

    @pydantic.field_validator("name")
    @classmethod
    def check(cls, name):
        if name == "custom":
            raise pydantic_core.PydanticCustomError("taken", "{name} is taken", {"name": name})
        raise ValueError("bad name")


def raised(fn, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        fn(*args, **kwargs)
    return caught.value


def replayed(error, codec=PICKLE):
    loaded = codec.load_error(codec.dump_error(error, b"step"), b"step")
    assert (type(loaded), str(loaded)) == (type(error), str(error))
    return loaded


@every_codec
@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (KeyError("a"), ""),
        (KeywordOnly(code=5), "code"),
        (Slotted(5), "code"),
        (FrozenError(5), "code"),
        (TwoBases("a"), ""),
        (OSError("plain"), "errno filename"),
        (OSError(2, "missing", "a", None, "b"), "errno strerror filename filename2"),
        (BlockingIOError(11, "again", 3), "characters_written"),
        (ssl.SSLError(1, "handshake"), "errno"),
        (urllib.error.URLError("down"), "reason"),
        (raised(b"\xff".decode), "encoding object start end reason"),
        (StopIteration((1, 2)), "value"),
        (ImportError("no", name="a", path="b"), "name path msg"),
        (raised(compile, "1 +", "a.py", "exec"), "lineno filename text"),
        (raised(getattr, threading.Lock(), "nope"), "name"),
        (raised(json.loads, "{"), "msg doc pos lineno"),
        (subprocess.CalledProcessError(2, ["ls"], b"out"), "returncode cmd output stdout"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_errors_replay_as_they_were(codec, error, attributes):
    loaded = replayed(error, codec)
    for name in ["args", *attributes.split()]:
        assert getattr(loaded, name) == getattr(error, name)


def test_errors_that_are_not_exceptions_need_pickle():
    assert replayed(SystemExit(3)).code == 3
    assert replayed(asyncio.CancelledError("why")).args == ("why",)
    with pytest.raises(SerializationError, match=r"builtins\.SystemExit"):
        replayed(SystemExit(3), JSON)


@every_codec
def test_only_what_cannot_be_stored_is_dropped(codec):
    error = ValueError("held", threading.Lock())
    error.code, error.lock, error.__notes__ = 5, threading.Lock(), ["a note"]
    error.__cause__ = KeywordOnly(code=1)
    loaded = replayed(error, codec)
    assert vars(loaded) == {"code": 5, "__notes__": ["a note"]}
    assert (loaded.args[0], loaded.__cause__.code) == ("held", 1)


@every_codec
def test_the_text_survives_the_loss_of_what_it_is_made_from(codec):
    error = NeedsItsLock()
    error.lock = threading.Lock()
    for _ in range(2):
        error = codec.load_error(codec.dump_error(error))
        assert isinstance(error, NeedsItsLock)
        assert (type(error).__name__, str(error)) == ("NeedsItsLock", "locked: False")


@every_codec
def test_an_error_that_leads_back_to_itself(codec):
    error = ValueError("loop")
    error.history, error.__cause__ = [error], error
    assert replayed(error, codec).args == ("loop",)


@every_codec
def test_a_very_long_chain_of_causes(codec):
    error = ValueError("root")
    for _ in range(3000):
        error, error.__cause__ = ValueError("wrapped"), error
    assert replayed(error, codec).args == ("wrapped",)


@pytest.mark.parametrize("serializer", [None, JsonSerializer(), TextOnly()])
def test_an_error_over_the_size_limit_keeps_its_class_and_text(serializer):
    error = KeywordOnly(code=5)
    error.body = "x" * 10_000
    assert vars(replayed(error, Codec(serializer, max_bytes=100))) == {}


def test_an_error_is_stored_even_if_the_serializer_always_fails():
    class Broken(TextOnly):
        def dumps(self, value):
            raise OSError("no key")

    codec = Codec(Broken())
    assert type(codec.load_error(codec.dump_error(KeyError("a")))) is KeyError


@every_codec
def test_groups(codec):
    # On Python 3.10, pytest depends on the backport.
    group = importlib.import_module(
        "builtins" if sys.version_info >= (3, 11) else "exceptiongroup"
    ).ExceptionGroup
    loaded = replayed(group("outer", [KeywordOnly(code=1), group("inner", [KeyError(2)])]), codec)
    assert loaded.exceptions[0].code == 1
    assert loaded.subgroup(KeyError).exceptions[0].exceptions[0].args == (2,)
    assert loaded.args == ("outer", list(loaded.exceptions))


def test_httpx_errors():
    request = httpx.Request("GET", "https://example.invalid/a")
    response = httpx.Response(503, request=request, json={"retry": True})
    loaded = replayed(raised(response.raise_for_status))
    assert (loaded.response.status_code, loaded.response.json()) == (503, {"retry": True})
    assert replayed(httpx.ConnectTimeout("slow", request=request)).request.url == request.url


@pytest.mark.parametrize(
    "fields", [{"n": 0}, {"name": "x"}, {"n": 1, "name": "custom"}, {"n": threading.Lock()}]
)
def test_pydantic_errors(fields):
    error = raised(Form, **fields)
    loaded = PICKLE.load_error(PICKLE.dump_error(error))
    assert (type(loaded), str(loaded)) == (pydantic.ValidationError, str(error))
    assert [line["type"] for line in loaded.errors()] == [line["type"] for line in error.errors()]


def test_local_classes():
    class Local(KeywordOnly):
        pass

    class Unstorable(KeyError):
        lock = threading.Lock()

    assert replayed(Local(code=1)).code == 1
    assert repr(PICKLE.load_error(PICKLE.dump_error(Unstorable("a")))) == "KeyError('a')"
    with pytest.raises(SerializationError, match="already imported"):
        replayed(Local(code=1), JSON)


def test_errors_inside_a_value():
    error = KeywordOnly(code=5)
    error.lock = threading.Lock()
    first, loaded, again = PICKLE.load(PICKLE.dump([1, error, error]))
    assert (first, vars(loaded), again) == (1, {"code": 5}, loaded)


@pytest.mark.parametrize(("module", "name"), [("subprocess", "Popen"), ("this", "Error")])
def test_json_rebuilds_nothing_but_exceptions_and_imports_nothing(module, name):
    data = JSON.dump({"module": module, "script": None, "class": name, "args": []})
    with pytest.raises(SerializationError, match="already imported"):
        JSON.load_error(data)
    assert "this" not in sys.modules
