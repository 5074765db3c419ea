"""Views of HTML and XML. They use no recursion, since a page may be nested deeply."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from html import escape
from typing import Any

from flowfn._codec.classes import is_a
from flowfn._codec.identity.entries import Data, Entry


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
