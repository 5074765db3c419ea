"""Views of open files, uploads and `File`. None of them consumes a stream or moves its position."""

from __future__ import annotations

import codecs
import gc
import hashlib
import io
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from flowfn._codec.classes import is_a, lineage, per_class
from flowfn._codec.identity.entries import Data, Entry, Handle, UnreadableError
from flowfn._codec.identity.views import targets
from flowfn._model.errors import UsageError

# These only hand on to the stream in this attribute.
_WRAPPERS = {
    "tempfile._TemporaryFileWrapper": "file",
    "tempfile.SpooledTemporaryFile": "_file",
}
# These decode or buffer it.
_LAYERS = {
    **_WRAPPERS,
    "_io.TextIOWrapper": "buffer",
    "_io.BufferedReader": "raw",
    "_io.BufferedWriter": "raw",
    "_io.BufferedRandom": "raw",
    "gzip.GzipFile": "fileobj",
    "bz2.BZ2File": "_fp",
    "lzma.LZMAFile": "_fp",
    "compression.ZstdFile": "_fp",
    "tarfile._FileInFile": "fileobj",
}
_GZIP_TIME_ENDS = 8  # The header holds the time of writing.

_CHUNK = 2**20
_WORTH_REMEMBERING = 2**16
_MOST_REMEMBERED = 4096
_SECOND = 10**9

_known: dict[tuple[int, ...], str] = {}


@per_class
def _layer_name(cls: type) -> str | None:
    return next((name for name in lineage(cls) if name in _LAYERS), None)


def _layers(stream: Any) -> list[Any]:
    """A stream and those beneath it, down to the one that holds the bytes."""
    name = _layer_name(type(stream))
    if name in _WRAPPERS:
        return _layers(getattr(stream, _WRAPPERS[name]))
    inner = getattr(stream, _LAYERS[name], None) if name else None
    return [stream] if inner is None else [stream, *_layers(inner)]


def _is_on_disk(stream: object) -> bool:
    return isinstance(stream, io.FileIO) and stat.S_ISREG(os.fstat(stream.fileno()).st_mode)


def entry(stream: Any) -> Entry | None:
    """Data if it is open for reading and its content is at hand, and otherwise a handle."""
    if any(stream is standard for standard in (sys.stdin, sys.stdout, sys.stderr)):
        return _STREAM
    layers = _layers(stream)
    top, bottom = layers[0], layers[-1]
    if top.closed or not top.readable() or "a" in str(getattr(bottom, "mode", "")):
        return _OUTPUT
    if is_a(bottom, "zipfile.ZipExtFile"):
        return _ZIPPED
    is_at_hand = isinstance(bottom, io.BytesIO | io.StringIO) or _is_on_disk(bottom)
    return _INPUT if is_at_hand else _STREAM


def written_file(stream: Any) -> io.FileIO | None:
    """The named file on disk beneath a stream that is open for writing."""
    top, *_ = layers = _layers(stream)
    bottom = layers[-1]
    is_file = isinstance(bottom, io.FileIO) and not bottom.closed and _is_on_disk(bottom)
    is_named = is_file and not isinstance(bottom.name, int) and not str(bottom.name).startswith("<")
    return bottom if is_named and top.writable() else None


def is_compressed(stream: Any) -> bool:
    return any(type(layer).__module__ != "_io" for layer in _layers(stream))


def _name(stream: Any) -> dict[str, object] | None:
    name = getattr(stream, "name", None)
    is_temporary = type(stream).__module__ == "tempfile"
    return None if is_temporary or str(name).startswith("<") else targets.path(name)


def _view(stream: Any) -> dict[str, object]:
    layers = _layers(stream)
    top = layers[0]
    view = {"position": _position(top), "content": _content(layers), "_name": _name(stream)}
    if isinstance(top, io.TextIOWrapper):
        view["encoding"] = codecs.lookup(top.encoding).name
    return view


def _content(layers: list[Any]) -> object:
    bottom, start, parts = layers[-1], 0, []
    for layer in layers[:-1]:
        name = _layer_name(type(layer))
        if name == "_io.BufferedRandom":
            layer.flush()  # What it has yet to write is part of its content.
        elif name == "gzip.GzipFile":
            start = _GZIP_TIME_ENDS
        elif name == "tarfile._FileInFile":
            parts.append((layer.offset, layer.size))
    if isinstance(bottom, io.BytesIO | io.StringIO):
        whole: object = bottom.getvalue()[start:]
    elif isinstance(bottom, io.FileIO):
        whole = digest(bottom.fileno(), start)
    else:  # A member of a zip file.
        whole = bottom._expected_crc, bottom._orig_file_size
    return (whole, *parts) if parts else whole


def _position(stream: Any) -> object:
    try:
        return stream.tell()
    except OSError:
        if not isinstance(stream, io.TextIOWrapper):
            raise UnreadableError("it does not tell its position") from None
    return stream.buffer.tell(), _unread_characters(stream)


def is_at_end(value: Any) -> bool:
    """Whether a stream, or that of an upload, has been read to its end."""
    stream = getattr(value, "stream", None) or getattr(value, "file", value)
    top = _layers(stream)[0]
    position = _position(top)
    if type(position) is not int:
        return False
    if isinstance(top, io.BytesIO | io.StringIO):
        return position >= len(top.getvalue())
    buffer = getattr(top, "buffer", top)
    if position != buffer.tell():
        return False
    if hasattr(buffer, "peek"):
        return not buffer.peek(1)
    return position >= os.fstat(top.fileno()).st_size


def _unread_characters(stream: io.TextIOWrapper) -> int:
    """How much a text file has decoded and not yet handed out.

    While it is iterated, it refuses `tell()`, and nothing else shows which line is next. CPython
    keeps the count of used characters in the word after the decoded text, so it is read there.
    """
    if sys.implementation.name != "cpython":
        raise UnreadableError("it does not tell its position while it is iterated")
    import ctypes

    texts = {id(held): held for held in gc.get_referents(stream) if type(held) is str}
    size = io.TextIOWrapper.__basicsize__ // ctypes.sizeof(ctypes.c_size_t)
    words: list[int] = list((ctypes.c_size_t * size).from_address(id(stream)))
    for address, used in pairwise(words):
        if address in texts and 0 < used <= len(texts[address]):
            return len(texts[address]) - used
    return 0


_INPUT = Data(_view)
_ZIPPED = Data(_view, is_cacheable=False)  # A CRC is too weak for the cache.
_OUTPUT = Handle(_name)
_STREAM = Handle()


def upload(stream_at: str, name_at: str) -> Callable[[Any], Entry | None]:
    """An object of a web framework that holds a stream, and the name that its sender gave it."""

    def view(value: Any) -> object:
        held = _view(getattr(value, stream_at))
        kind = getattr(value, "content_type", None)
        return {**held, "_name": getattr(value, name_at), "_content_type": kind}

    readable, unreadable = Data(view), targets.by_attributes(name_at)
    return lambda value: readable if _is_input(getattr(value, stream_at)) else unreadable


def _is_input(stream: object) -> bool:
    is_known = isinstance(stream, io.IOBase) or _layer_name(type(stream))
    return bool(is_known) and entry(stream) is _INPUT


def stored_bytes(stream: Any) -> tuple[object, Callable[[], bytes]] | None:
    """A short key for a plain binary file's content, and a function that reads it all."""
    if not _is_input(stream):
        return None
    *above, bottom = layers = _layers(stream)
    if not all(isinstance(layer, io.BufferedReader | io.BufferedRandom) for layer in above):
        return None
    if isinstance(bottom, io.BytesIO):
        return hashlib.sha256(bottom.getvalue()).digest(), bottom.getvalue
    return _content(layers), lambda: b"".join(chunks(bottom.fileno()))


def file(value: os.PathLike[str]) -> object:
    """The view of a `File`."""
    try:
        # Before it is opened, since opening a pipe would wait for a writer.
        if not stat.S_ISREG(os.stat(value).st_mode):
            raise UsageError(f"{value!r} counts by its content, but it is not a regular file.")
        with open(value, "rb", buffering=0) as opened:
            return {"content": digest(opened.fileno()), "_path": os.fspath(value)}
    except OSError as error:
        raise UsageError(
            f"{value!r} counts by its content, but cannot be read: {error.strerror}. "
            "For a file that a task is to write, move or delete, pass a plain path."
        ) from error


def digest(descriptor: int, start: int = 0) -> str:
    """The SHA-256 of a regular file from `start` on. A large one is read once while it is as is."""
    now, status = time.time_ns(), os.fstat(descriptor)
    key = (
        *(status.st_dev, status.st_ino, status.st_size),
        *(status.st_mtime_ns, status.st_ctime_ns, start),
    )
    if found := _known.get(key):
        return found
    hasher = hashlib.sha256()
    for chunk in chunks(descriptor, start):
        hasher.update(chunk)
    found = hasher.hexdigest()
    if status.st_size >= _WORTH_REMEMBERING and _has_settled(status, now):
        if len(_known) >= _MOST_REMEMBERED:
            _known.clear()
        _known[key] = found
    return found


def _has_settled(status: os.stat_result, now: int) -> bool:
    """Whether any later edit must get a later time. A file system's clock moves in ticks."""
    changed = max(status.st_mtime_ns, status.st_ctime_ns)
    tick = _SECOND // 10 if changed % _SECOND else 2 * _SECOND
    return now - changed > tick


def chunks(descriptor: int, start: int = 0) -> Iterator[bytes]:
    while chunk := _read_at(descriptor, start):
        start += len(chunk)
        yield chunk


def _read_at(descriptor: int, offset: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(descriptor, _CHUNK, offset)
    position = os.lseek(descriptor, 0, os.SEEK_CUR)  # Windows has no pread.
    try:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, _CHUNK)
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)
