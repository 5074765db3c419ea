"""Open files, uploads and `File`."""

import bz2
import gzip
import io
import lzma
import os
import sys
import tarfile
import tempfile
import time
import types
import zipfile

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from starlette.datastructures import UploadFile
from werkzeug.datastructures import FileStorage

from flowfn import File, JsonSerializer, PickleSerializer, UsageError
from flowfn._codec.identity.entries import UnreadableError
from flowfn._codec.identity.views import files
from tests.libraries.table_views import is_cacheable, target, view


@pytest.fixture
def path(tmp_path):
    return tmp_path / "orders.csv"


@pytest.mark.parametrize("mode", ["t", "b"])
@pytest.mark.parametrize("opener", [open, gzip.open, bz2.open, lzma.open])
def test_a_file_counts_by_its_content_and_position(path, opener, mode):
    def views(content):
        with opener(path, "wb") as file:
            file.write(content)
        with opener(path, "r" + mode) as file:
            start, line, later, rest = view(file), file.readline(), view(file), file.read()
        assert os.fsencode(line + rest) == content
        return start, later

    start, later = views(b"a\nb\n")
    assert start["position"] != later["position"] and start["content"] == later["content"]
    assert views(b"a\nb\n") == (start, later)
    assert views(b"a\nc\n")[0]["content"] != start["content"]


def test_the_time_in_a_gzip_header_does_not_count():
    one, two = (io.BytesIO(gzip.compress(b"a", mtime=second)) for second in (1, 2))
    assert view(gzip.open(one)) == view(gzip.open(two))  # noqa: SIM115


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_each_line_of_a_text_file_that_is_iterated_has_its_own_position(path, mode, encoding):
    lines = [f"{'é' * (n % 90)}\n" for n in range(500)]
    path.write_text("".join(lines), encoding, newline="\r\n")

    def read():
        with open(path, mode, encoding=encoding) as file:
            return [(line, tuple(view(file)["position"])) for line in file]

    seen = read()
    assert [line for line, _ in seen] == lines
    assert len({position for _, position in seen}) == len(lines)
    assert read() == seen


@pytest.mark.parametrize(
    "make",
    [
        tempfile.TemporaryFile,
        tempfile.NamedTemporaryFile,
        tempfile.SpooledTemporaryFile,
        lambda: tempfile.SpooledTemporaryFile(max_size=1),  # noqa: SIM115
    ],
)
def test_a_temporary_file_counts_by_what_was_written_and_not_by_its_name(make):
    def written(content):
        with make() as file:
            file.write(content)
            return view(file)

    assert written(b"ab") == written(b"ab") != written(b"ac")


def test_the_members_of_an_archive_differ(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a", "1"), archive.writestr("b", "2")
    with zipfile.ZipFile(path) as archive, archive.open("a") as a, archive.open("b") as b:
        assert view(a)["content"] != view(b)["content"] and a.read() == b"1"
    with tarfile.open(path, "w:gz") as archive:
        for name in "ab":
            member = tarfile.TarInfo(name)
            member.size = 1
            archive.addfile(member, io.BytesIO(name.encode()))
    with tarfile.open(path) as archive:
        a, b = map(archive.extractfile, "ab")
        assert view(a)["content"] != view(b)["content"] and a.read() == b"a"


@pytest.mark.parametrize(
    "make",
    [
        lambda name, content: UploadFile(io.BytesIO(content), filename=name),
        lambda name, content: FileStorage(io.BytesIO(content), name),
        SimpleUploadedFile,
    ],
)
def test_an_upload_counts_by_its_content_and_privately_by_its_name(make):
    first = view(make("a.txt", b"1"))
    assert first == view(make("a.txt", b"1")) != view(make("a.txt", b"2"))
    assert view(make("b.txt", b"1")) == {**first, "_name": "b.txt"}
    assert is_cacheable(make("a.txt", b"1"))


@pytest.mark.parametrize("mode", ["w", "wb", "a", "a+"])
@pytest.mark.parametrize("opener", [open, lambda path, mode: gzip.open(path, mode[0] + "t")])  # noqa: SIM115
def test_an_output_counts_by_its_name_before_and_after_use(path, opener, mode):
    with opener(path, mode) as file:
        before = target(file)
        file.write("a" if isinstance(file, io.TextIOBase) else b"a")
        assert target(file) == before
    assert target(file) == before and before["name"] == "orders.csv"


def test_streams_and_temporary_outputs_have_no_target():
    reading, writing = os.pipe()
    with open(reading) as source, open(writing, "w") as sink, tempfile.NamedTemporaryFile("w") as f:
        for stream in (source, sink, f, sys.__stderr__):
            assert target(stream) is None


def test_a_stream_that_was_taken_apart_is_unreadable():
    stream = io.TextIOWrapper(io.BytesIO())
    stream.detach()
    with pytest.raises(UnreadableError, match="detached"):
        view(stream)


def test_file_is_a_path_that_counts_by_its_content(path):
    path.write_text("a")
    file = File(path)
    assert str(file) == os.fspath(file) == str(path) and file.path == path
    before = view(file)
    assert before.keys() == {"content", "_path"}
    path.write_text("b")
    assert view(file) != before
    path.write_text("a")
    assert view(file) == before


@pytest.mark.parametrize("serializer", [PickleSerializer(), JsonSerializer()])
def test_file_is_stored_as_its_path(serializer):
    assert serializer.loads(serializer.dumps([File("gone.csv")])) == [File("gone.csv")]


def test_file_says_what_is_wrong(path):
    with pytest.raises(UsageError, match=r"orders\.csv.*No such file"):
        view(File(path))
    with pytest.raises(UsageError, match="not a regular file"):
        view(File(path.parent))
    for wrong in (None, "", 3):
        with pytest.raises(UsageError, match="takes the path"):
            File(wrong)


def test_a_large_file_is_read_once_but_not_trusted_in_the_tick_of_its_last_edit(path, monkeypatch):
    path.write_bytes(bytes(2**21))
    reads, chunks, clock = [], files.chunks, types.SimpleNamespace()
    monkeypatch.setattr(files, "chunks", lambda *given: reads.append(1) or chunks(*given))
    monkeypatch.setattr(files, "time", clock)
    clock.time_ns = lambda: path.stat().st_ctime_ns + 1000
    assert view(File(path)) == view(File(path)) and len(reads) == 2
    clock.time_ns = lambda: time.time_ns() + 10**10
    before = view(File(path))
    assert view(File(path)) == before and len(reads) == 3
    path.write_bytes(bytes(2**21 - 1) + b"x")
    os.utime(path, (1, 1))
    assert view(File(path)) != before
