"""Values of many libraries. Each kind has makers of values that all differ, and a harmless use."""

import hashlib
import io
import re
from xml.etree import ElementTree

import bs4
import lxml.etree
import lxml.html
import openpyxl
import polars as pl
import scipy.sparse
import sqlalchemy as sa
from PIL import Image

from tests.libraries.table_views import view

DOCUMENTS = [
    "<p>a</p>",
    "<p>b</p>",
    "<q>a</q>",
    '<p id="1">a</p>',
    '<p id="2" class="x y">a</p>',
    "<p><b>a</b>b</p>",
    "<p><b>ab</b></p>",
    "<p><b>a</b>c</p>",
    "<p>&lt;b&gt;ab&lt;/b&gt;</p>",
    "<p><b></b><i></i></p>",
    "<p><b><i></i></b></p>",
]
PAGE = (
    '<!DOCTYPE html><html><head><meta charset="latin-1"></head><p hidden>a<br><!--b--></p></html>'
)
MATRICES = [[[1, 0], [0, 2]], [[1, 0], [2, 0]], [[1, 0], [0, 3]], [[1, 0, 0], [0, 2, 0]]]
BILLS = sa.table("bills", sa.column("id"), sa.column("paid"))


def picture(mode="L", size=(2, 3), colour=1, palette=None):
    made = Image.new(mode, size, colour)
    if palette:
        made.putpalette(palette)
    return made


def opened(image, kind):
    image.save(file := io.BytesIO(), kind)
    return Image.open(file)


def book(title="Bills", place="A1", value=1):
    made = openpyxl.Workbook()
    made.active.title, made.active[place] = title, value
    return made


def books():
    return [book(), book(title="Other"), book(place="B1"), book(value="1"), book(value="=B2")]


def frames():
    one, two = pl.LazyFrame({"n": [1, 2]}), pl.LazyFrame({"n": [1, 3]})
    return [one, two, one.filter(pl.col("n") > 1), one.filter(pl.col("n") > 2), one.cache()]


def statements():
    return [
        *(sa.select(BILLS).where(BILLS.c.id == n) for n in (1, 2)),
        *(sa.select(BILLS).where(BILLS.c.id.in_([1, n])).limit(5) for n in (2, 3)),
        *(sa.text("SELECT :n").bindparams(n=n) for n in (1, 2)),
        *(sa.update(BILLS).values(paid=n) for n in (1, 2)),
        *(BILLS.c.paid > n for n in (1, 2)),
        sa.text("SELECT :unbound"),
    ]


def sparse(cls):
    return lambda: [cls(rows) for rows in MATRICES], lambda m: (m.sum(), m @ m.T, m.tocsr().max())


KINDS = {
    **{
        name: sparse(getattr(scipy.sparse, name))
        for name in ("csr_matrix", "csc_array", "coo_array", "lil_matrix", "dok_array", "bsr_array")
    },
    "images": (
        lambda: [
            *(picture(), picture(colour=2), picture(size=(3, 2)), picture("RGB")),
            *(picture("P", palette=[0, 0, 0, n, n, n]) for n in (1, 2)),
        ],
        lambda image: image.resize((1, 1)),
    ),
    "opened images": (
        lambda: [
            *(opened(picture(colour=n), "PNG") for n in (1, 2)),
            *(opened(picture(colour=n), "JPEG") for n in (100, 200)),
            *(opened(picture("P", palette=[0, 0, 0, n, 0, 0]), "GIF") for n in (1, 2)),
            opened(picture("RGB"), "TIFF"),
            opened(picture("RGB", colour=9), "WEBP"),
            opened(picture("RGB", colour=99), "WEBP"),
        ],
        lambda image: image.getpixel((0, 0)),
    ),
    "lazy frames": (frames, lambda frame: (frame.collect_schema(), frame.collect())),
    "soups": (
        lambda: [bs4.BeautifulSoup(text, "html.parser") for text in [*DOCUMENTS, PAGE]],
        lambda soup: (soup.select("p"), soup.get_text(), soup.prettify()),
    ),
    "tags": (
        lambda: [bs4.BeautifulSoup(text, "html.parser").contents[0] for text in DOCUMENTS],
        lambda tag: tag.find_all("b"),
    ),
    "elements": (lambda: [*map(ElementTree.fromstring, DOCUMENTS)], lambda e: (e.attrib, [*e])),
    "trees": (
        lambda: [ElementTree.parse(io.StringIO(text)) for text in DOCUMENTS],
        lambda tree: tree.findall(".//b"),
    ),
    "lxml elements": (lambda: [*map(lxml.html.fromstring, DOCUMENTS)], lambda e: e.xpath("//b")),
    "lxml trees": (
        lambda: [lxml.etree.parse(io.StringIO(text)) for text in DOCUMENTS],
        lambda tree: tree.xpath("//b"),
    ),
    "matches": (
        lambda: [*re.finditer("a(.)", "ab ac ab"), re.match("a(b)", "ab"), re.match("a(.)", "ab")],
        lambda match: match.groupdict(),
    ),
    "workbooks": (books, lambda made: (made.active["F9"].value, list(made.active.rows))),
    "sheets": (lambda: [made.active for made in books()], lambda sheet: sheet["F9"].value),
    "cells": (lambda: [made.active["A1"] for made in books()], lambda cell: cell.font),
    "statements": (statements, str),
    "buffers": (
        lambda: [io.BytesIO(b"a"), io.BytesIO(b"b"), io.StringIO("a"), io.StringIO("b")],
        lambda buffer: buffer.getvalue(),
    ),
}
NOT_PICKLED = {"lxml elements", "lxml trees", "matches"}


def digests():
    return {
        kind: hashlib.sha256(repr([view(value) for value in make()]).encode()).hexdigest()
        for kind, (make, _) in KINDS.items()
    }
