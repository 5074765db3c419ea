"""Two uploads of one name and size are two calls, and reading one for its key uses nothing up."""

import io
from functools import partial
from tempfile import SpooledTemporaryFile

import pytest
from django.core.files.base import File
from starlette.datastructures import UploadFile
from werkzeug.datastructures import FileStorage

from flowfn import CachePolicy, InMemoryCache, entrypoint, task

UPLOADS = {
    "starlette": lambda file: UploadFile(file, filename="a.txt"),
    "werkzeug": lambda file: FileStorage(file, "a.txt"),
    "django": lambda file: File(file, "a.txt"),
}


@pytest.mark.parametrize("upload", UPLOADS.values(), ids=UPLOADS)
@pytest.mark.parametrize(
    "store", [io.BytesIO, SpooledTemporaryFile, partial(SpooledTemporaryFile, max_size=1)]
)
def test_two_uploads_get_their_own_results(upload, store):
    @task(cache_policy=CachePolicy())
    def read(sent):
        return (sent.file if isinstance(sent, UploadFile) else sent).read()

    @entrypoint(cache=InMemoryCache())
    def flow(content):
        with store() as file:
            file.write(content)
            file.seek(0)
            return read(upload(file)).result()

    assert [*map(flow, [b"ann", b"bob", b"ann"])] == [b"ann", b"bob", b"ann"]
