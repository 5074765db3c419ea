"""Objects that count by their content."""

import asyncio
import http.server
import io
import pickle
import re
import threading
import urllib.error
import urllib.request
from xml.etree import ElementTree

import aiohttp
import bs4
import httpx
import httpx2
import lxml.etree
import openpyxl
import polars as pl
import pytest
import requests
import scipy.sparse
import urllib3
from PIL import Image

from flowfn._codec.identity.table import entry_of
from tests.libraries import table_samples as samples
from tests.libraries.table_views import in_new_process, is_cacheable, view


@pytest.mark.parametrize("kind", samples.KINDS)
def test_a_view_follows_the_content_and_nothing_else(kind):
    make, use = samples.KINDS[kind]
    values = make()
    views = [view(value) for value in values]
    assert len(set(map(repr, views))) == len(values)
    assert [view(value) for value in make()] == views
    for value in values:
        use(value)
    assert [view(value) for value in values] == views
    if kind not in samples.NOT_PICKLED:
        assert [view(pickle.loads(pickle.dumps(value))) for value in make()] == views


def test_views_are_the_same_in_another_process():
    code = "from tests.libraries.table_samples import digests; print(digests())"
    assert in_new_process(code) == str(samples.digests())


def test_a_sparse_matrix_is_not_tidied_by_being_read():
    untidy = scipy.sparse.csr_matrix(([1, 2, 3], [1, 0, 1], [0, 3]), shape=(1, 2))
    assert view(untidy) == view(scipy.sparse.csr_matrix([[2, 4]]))
    assert untidy.data.tolist() == [1, 2, 3]


def test_an_opened_image_stays_unloaded_and_is_decoded_once(tmp_path, monkeypatch):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as image:
        position, before = image.fp.tell(), view(image)
        monkeypatch.setattr(Image, "open", None)
        assert view(image) == before
        assert image.tile and image.fp.tell() == position
        image.load()
        assert view(image) == before
        image.putpixel((0, 0), 255 - image.getpixel((0, 0)))
        assert view(image) != before


def test_a_lazy_frame_is_cacheable_unless_it_scans_a_file(tmp_path):
    (tmp_path / "a.csv").write_text("n\n1\n")
    frame = pl.LazyFrame({"n": [1]})
    assert is_cacheable(frame)
    assert not is_cacheable(frame.join(pl.scan_csv(tmp_path / "a.csv"), on="n"))


def test_a_lazy_frame_counts_alike_when_its_frame_was_replayed():
    frame = pl.DataFrame({"s": ["x" * 30, None, "y" * 40]}).filter(pl.col("s") > "x").sort("s")
    assert view(frame.lazy()) == view(pickle.loads(pickle.dumps(frame)).lazy())


def test_a_function_in_a_lazy_frame_counts_privately_and_running_it_is_no_change():
    def adding(n):
        added = pl.col("n").map_elements(lambda value: max([value, n]), return_dtype=pl.Int64)
        return pl.LazyFrame({"n": [1]}).select(added)

    used = adding(1)
    used.collect()
    assert view(used) == view(adding(1)) != view(adding(2))
    assert view(used)["plan"] == view(adding(2))["plan"] and not is_cacheable(used)


def test_deep_documents_need_no_recursion():
    def nested(library, text):
        node = root = library.Element("b")
        for _ in range(3000):
            node = library.SubElement(node, "b")
        node.text = text
        return root

    for library in (ElementTree, lxml.etree):
        assert view(nested(library, "x")) != view(nested(library, "y"))
    one, two = (bs4.BeautifulSoup("<b>" * 3000 + text, "html.parser") for text in "xy")
    assert view(one) != view(two)


def test_a_part_of_a_page_counts_without_the_rest_and_so_is_not_cacheable():
    one, two = (bs4.BeautifulSoup(f"<p>a</p><i>{n}</i>", "html.parser") for n in (1, 2))
    assert view(one.p) == view(two.p) and view(one.p.string) == "a"
    assert is_cacheable(one) and not is_cacheable(one.p)
    one, two = (lxml.etree.fromstring(f"<r><p>a</p>{rest}</r>") for rest in ("\n", "\n  <p/>"))
    assert view(one[0]) == view(two[0]) and view(one.xpath("//text()")[0]) == "a"
    assert is_cacheable(one) and not is_cacheable(one[0])


def test_a_match_in_a_long_text_counts_without_the_text():
    one, two = (re.search("a", "a" + letter * 10_000) for letter in "xy")
    assert view(one) == view(two) and not is_cacheable(one)


def test_a_workbook_counts_alike_however_it_was_opened():
    made = samples.book(place="B2")
    made.save(file := io.BytesIO())
    assert view(openpyxl.load_workbook(file)) == view(made)
    assert view(openpyxl.load_workbook(file, read_only=True)) == view(made)


@pytest.fixture(scope="module")
def site():
    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.served += 1
            self.send_response(404 if self.path == "/gone" else 200)
            self.send_header("X-Request-Id", str(server.served))
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Page) as server:
        server.served, server.body, server.url = 0, b"one", f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def get_with_aiohttp(url):
    async def get():
        async with aiohttp.ClientSession() as session, session.get(url) as response:
            await response.read()
            return response

    return asyncio.run(get())


@pytest.mark.parametrize(
    "get",
    [
        requests.get,
        lambda url: httpx.get(url, verify=False),
        lambda url: httpx2.get(url, verify=False),
        lambda url: urllib3.request("GET", url),
        get_with_aiohttp,
    ],
)
def test_a_response_counts_by_its_status_url_and_body(site, get):
    site.body = b"one"
    first = get(f"{site.url}/a")
    assert view(first) == view(get(f"{site.url}/a")) and is_cacheable(first)
    others = [get(site.url + path) for path in ("/b", "/a?page=2", "/gone")]
    site.body = b"two"
    others.append(get(f"{site.url}/a"))
    assert all(view(other) != view(first) for other in others)
    assert view(others[2])["status"] == 404


def test_a_response_that_is_not_read_stays_so(site):
    site.body = b"one"
    with urllib.request.urlopen(site.url) as plain, requests.get(site.url, stream=True) as streamed:
        for response in (plain, streamed):
            assert view(response)["status"] == 200 and not is_cacheable(response)
        assert plain.read() == streamed.raw.read() == b"one"


def test_a_response_needs_no_request_and_an_error_is_no_response():
    assert view(httpx.Response(200, content=b"a"))["body"] == b"a"
    with urllib.error.HTTPError("http://a.test", 404, "Gone", {}, io.BytesIO()) as error:
        assert entry_of(error) is None
