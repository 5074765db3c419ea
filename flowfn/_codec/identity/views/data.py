"""Views of documents and data. Those of markup use no recursion, as a page may be nested deeply."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from html import escape
from typing import Any

from flowfn._codec.classes import is_a
from flowfn._codec.identity.entries import Data, Entry, UnreadableError
from flowfn._codec.identity.views import targets
from flowfn._codec.identity.views.targets import at

_LONGEST_SEARCHED_TEXT = 4096


def sparse(matrix: Any) -> object:
    """Its entries in one order, since using a matrix may sort and merge them in place."""
    ordered = matrix.copy() if matrix.format in ("csr", "csc") else matrix.tocoo(copy=True)
    ordered.sum_duplicates()
    entries = ordered.tocoo(copy=False)
    places = getattr(entries, "coords", None) or (entries.row, entries.col)
    indices = [axis.astype("int64") for axis in places]
    return {"shape": tuple(map(int, matrix.shape)), "indices": indices, "values": entries.data}


def match(found: Any) -> Entry:
    """The entry of a match. A long text does not count, or a loop would read it for each match."""
    is_short = len(found.string) <= _LONGEST_SEARCHED_TEXT
    view = {"pattern": found.re, "groups": (found[0], *found.groups()), "spans": found.regs}
    return Data(lambda _: {**view, "string": found.string if is_short else None}, is_short)


def response(*, status: str, body: str | None = None) -> Callable[[Any], Entry]:
    """An HTTP response. `body` is the attribute that holds its bytes, once they have been read."""

    def body_of(value: Any) -> bytes | None:
        held = body and getattr(value, body, None)
        return held if isinstance(held, bytes) else None

    def view(value: Any) -> object:
        # httpx raises an error for the URL of a response that was made without a request.
        has_url = vars(value).get("_request", True) is not None
        address = str(at(value, "url") or "") if has_url else ""
        return {
            "status": getattr(value, status),
            "url": targets.url(address),
            "query": address.partition("?")[2],
            "body": body_of(value),
        }

    return lambda value: Data(view, is_cacheable=body_of(value) is not None)


def workbook(book: Any) -> object:
    return {"sheets": [sheet(each) for each in book.worksheets]}


def sheet(page: Any) -> object:
    """Its cells that hold a value, since reading an empty cell creates it."""
    if hasattr(page, "_cells"):
        cells = page._cells.values()
    elif not page.parent.read_only:
        cells = ()  # What is appended to a write-only sheet is gone from it.
    elif page.parent._archive.fp is None:
        raise UnreadableError("its workbook is closed")
    else:
        cells = (each for row in page.iter_rows() for each in row)
    held = [(each.row, each.column, each.value) for each in cells if each.value is not None]
    return {"title": page.title, "cells": sorted(held, key=lambda each: each[:2])}


def cell(value: Any) -> object:
    return {"sheet": value.parent.title, "place": value.coordinate, "value": value.value}


def _opening(name: object, attributes: Iterable[tuple[object, object]]) -> str:
    pairs = sorted(f' {key}="{escape(str(value))}"' for key, value in attributes)
    return f"<{name}{''.join(pairs)}>"


def _soup_attribute(value: Any) -> object:
    if hasattr(value, "substitute_encoding"):  # A stored page says that it is in UTF-8.
        return value.substitute_encoding("utf-8")
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else value or ""


def soup(root: Any) -> object:
    written: list[str] = []
    pending: list[Any] = [root]
    follows_doctype = False
    while pending:
        node = pending.pop()
        if type(node) is str:
            written.append(node)
        elif not isinstance(node, str):
            attributes = ((key, _soup_attribute(value)) for key, value in node.attrs.items())
            written.append(_opening(node.name, attributes))
            pending += [f"</{node.name}>", *reversed(node.contents)]
        elif prefix := getattr(node, "PREFIX", ""):  # A comment or the like.
            written.append(f"{prefix}{escape(node, quote=False)}>")
        else:  # Storing a page adds a line break after its doctype.
            written.append(escape(node.lstrip() if follows_doctype else node, quote=False))
        follows_doctype = is_a(node, "bs4.Doctype")
    return {"markup": "".join(written)}


def _element(root: Any) -> object:
    written: list[str] = []
    pending = [] if root is None else [root]
    while pending:
        node = pending.pop()
        if isinstance(node, str):
            written.append(node)
            continue
        name = getattr(node.tag, "__name__", node.tag)  # A comment's tag is a function.
        written += [_opening(name, node.attrib.items()), escape(str(node.text or ""), quote=False)]
        tail = "" if node is root else escape(str(node.tail or ""), quote=False)
        pending += [f"</{name}>{tail}", *reversed(node)]
    return {"markup": "".join(written), "tail": _tail(root)}


def lxml(node: Any) -> object:
    text = sys.modules["lxml.etree"].tostring(node, encoding="unicode", with_tail=False)
    return {"markup": text, "tail": _tail(node)}


def _tail(node: object) -> str:
    """The text after an element, without the indentation of whatever comes next."""
    return str(getattr(node, "tail", None) or "").strip()


def standard_element(element: Any) -> Entry | None:
    """The entry of an element of ElementTree. Those of minidom have the same name, and no entry."""
    return None if hasattr(element, "nodeType") else Data(_element)


def standard_tree(tree: Any) -> object:
    return _element(tree.getroot())
