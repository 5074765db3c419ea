"""Pickling parsed pages and regex matches, which pickle refuses or follows until its stack is full.

A tag or an element is stored as its place in its page, so that its parent and its siblings are
there on replay. A page is stored flat, and once for each value. A string is stored alone.

Stored pickles call `build_soup`, `parse_xml`, `build_html`, `tree_of`, `attributes_from` and
`match_again` by name, so they cannot be moved or renamed.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import islice
from typing import Any

from flowfn._codec.classes import nearest_in, per_class

_Reduced = tuple[Any, ...]
_LINKS = ("parent", "next_element", "previous_element", "next_sibling", "previous_sibling")
# These refer to other nodes. All but the first are what a soup's parser worked with.
_NOT_STORED = frozenset({
    *_LINKS, "contents", "currentTag", "tagStack", "_most_recent_element",
    "preserve_whitespace_tag_stack", "string_container_stack",
})  # fmt: skip
_ABSENT = object()
_CARRIER = "flowfn-text"  # An element that brings text into a tree, and is then stripped from it.


class Page:
    """A whole tree. It is loaded as the list of its nodes, in the document's order."""

    def __init__(self, nodes: list[Any], reduced: _Reduced) -> None:
        self._nodes = nodes  # Their ids hold only while they live.
        self._reduced = reduced
        self.places = {id(node): place for place, node in enumerate(nodes)}

    def __reduce__(self) -> _Reduced:
        return self._reduced


Pages = dict[int, Page]
"""The pages that one pickler has met, by the id of each of their nodes."""


def _in_page(read_page: Callable[[Any], Page]) -> Callable[[Any, Pages], _Reduced]:
    def reduce(node: Any, pages: Pages) -> _Reduced:
        if id(node) not in pages:
            page = read_page(node)
            pages.update(dict.fromkeys(page.places, page))
        page = pages[id(node)]
        return operator.getitem, (page, page.places[id(node)])

    return reduce


def _reduce_string(text: str, _: Pages) -> _Reduced:
    return type(text), (str.__str__(text),)


# Beautiful Soup


def _read_soup(tag: Any) -> Page:
    while tag.parent is not None:
        tag = tag.parent
    nodes: list[Any] = []
    rows, waiting = [], [(tag, -1)]
    latest: dict[type, dict[str, Any]] = {}
    while waiting:
        node, parent = waiting.pop()
        content: Any
        if isinstance(node, str):
            content = str.__str__(node)
        else:
            waiting += [(child, len(nodes)) for child in reversed(node.contents)]
            # Tags share most of their many attributes, so each row has only what is new.
            before, state = latest.get(type(node), {}), _state_of(node)
            latest[type(node)] = state
            new = {name: it for name, it in state.items() if before.get(name, _ABSENT) is not it}
            content = new, tuple(before.keys() - state.keys())
        nodes.append(node)
        rows.append((type(node), parent, content))
    return Page(nodes, (build_soup, (rows, tag.next_element is not None)))


def _state_of(tag: Any) -> dict[str, Any]:
    state = {name: value for name, value in vars(tag).items() if name not in _NOT_STORED}
    if state.get("builder") is not None and not state["builder"].picklable:
        state["builder"] = type(state["builder"])
    return state


def build_soup(rows: list[tuple[Any, int, Any]], is_root_linked: bool) -> list[Any]:
    nodes: list[Any] = []
    latest: dict[type, dict[str, Any]] = {}
    for cls, parent, content in rows:
        if isinstance(content, str):
            node = cls(content)
        else:
            state = latest.setdefault(cls, {})
            state.update(content[0])
            for name in content[1]:
                del state[name]
            node = _blank_tag(cls, state)
        if nodes:
            node.parent = nodes[parent]
            if siblings := node.parent.contents:
                node.previous_sibling, siblings[-1].next_sibling = siblings[-1], node
            siblings.append(node)
            if is_root_linked or len(nodes) > 1:
                node.previous_element, nodes[-1].next_element = nodes[-1], node
        nodes.append(node)
    return nodes


def _blank_tag(cls: Any, state: dict[str, Any]) -> Any:
    tag = object.__new__(cls)
    vars(tag).update(state, contents=[], **dict.fromkeys(_LINKS))
    if state.get("builder") is not None:  # It is a whole soup.
        if isinstance(tag.builder, type):
            tag.builder = tag.builder()
        tag.reset()
        tag.attrs = state["attrs"]
    return tag


# lxml


def _read_tree(element: Any) -> Page:
    etree = import_module("lxml.etree")
    tree, top = element.getroottree(), [element, *element.iterancestors()][-1]
    is_document = top is tree.getroot() or top in _beside(tree.getroot())
    root = tree.getroot() if is_document else top
    nodes = _nodes_of(root)
    package = "lxml.html" if type(root).__module__ == "lxml.html" else "lxml.etree"
    if isinstance(tree.parser, etree.HTMLParser):
        # Not as text: lxml rewrites links as it writes HTML, and mends nestings as it reads it.
        places = {id(node): place for place, node in enumerate(nodes)}
        rows = [_html_row(node, places.get(id(node.getparent()))) for node in nodes]
        doctype = tree.docinfo.doctype if is_document else None
        before = len(list(root.itersiblings(etree.Comment, etree.PI, preceding=True)))
        reduced: _Reduced = build_html, (rows, before, doctype, package, tree.docinfo.URL)
    else:
        text = etree.tostring(tree if is_document else top, encoding="utf-8", with_tail=False)
        reduced = parse_xml, (text, root.tail, package, tree.docinfo.URL)
    if list(map(_summary, reduced[0](*reduced[1]))) != list(map(_summary, nodes)):
        raise TypeError("its page would not come back as it is")
    return Page(nodes, reduced)


def _beside(root: Any) -> list[Any]:
    """The comments and instructions before the root, from the nearest, and then those after it."""
    siblings = *root.itersiblings(preceding=True), *root.itersiblings()
    return [node for node in siblings if not isinstance(node.tag, str)]


def _nodes_of(root: Any) -> list[Any]:
    return [*root.iter(), *_beside(root)]


def _summary(node: Any) -> tuple[Any, ...]:
    return type(node), node.tag, node.items(), node.text or "", node.tail or "", len(node)


def parse_xml(text: bytes, tail: str | None, package: str, url: str | None) -> list[Any]:
    parsers = import_module(package)
    make = parsers.XHTMLParser if package == "lxml.html" else parsers.XMLParser
    parser = make(huge_tree=True, resolve_entities=False, strip_cdata=False)
    root = import_module("lxml.etree").fromstring(text, parser, base_url=url)
    root.tail = tail
    return _nodes_of(root)


def _html_row(node: Any, parent: int | None) -> tuple[Any, ...]:
    etree = import_module("lxml.etree")
    if not isinstance(node.tag, str):
        return parent, None, getattr(node, "target", None), node.text, node.tail
    items = node.items()
    if "" in node.values():  # Only the markup tells `download` from `download=""`.
        start = etree.tostring(node, method="html", encoding="unicode").partition(">")[0]
        items = [(name, it if it or f' {name}=""' in start else None) for name, it in items]
    return parent, node.tag, items, node.text, node.tail


def build_html(
    rows: list[tuple[Any, ...]], before: int, doctype: str | None, package: str, url: str | None
) -> list[Any]:
    root = _grow_html(rows, before, doctype, package)
    root.getroottree().docinfo.URL = url
    return _nodes_of(root)  # Only now do comments get the classes of this tree's parser.


def _grow_html(rows: list[tuple[Any, ...]], before: int, doctype: str | None, package: str) -> Any:
    etree = import_module("lxml.etree")
    parser = import_module(package).HTMLParser(default_doctype=False, encoding="utf-8")
    nodes: list[Any] = []

    def parsed(tag: str, items: Any = (), text: str = "") -> Any:
        """The parser accepts names and control characters that lxml's setters refuse."""
        escape = import_module("html").escape
        pairs = (name if it is None else f'{name}="{escape(it)}"' for name, it in items)
        markup = f"<body><{tag} {' '.join(pairs)}>{escape(text)}".replace("\r", "&#13;")
        return etree.fromstring(markup.encode(), parser)[0][0]

    def element(tag: str, items: Any) -> Any:
        if any(name.startswith("{") for name, _ in items):  # `set` would see a namespace.
            return parsed(tag, items)
        if nodes or doctype is None or tag != "html":
            made = parser.makeelement(tag)
        else:
            made = etree.fromstring(f"{doctype}<html></html>".encode(), parser)
        for name, value in items:
            made.set(name, value)
        return made

    for parent, tag, detail, text, tail in rows:
        if tag is None:
            node = etree.Comment() if detail is None else etree.PI(detail)
        else:
            try:
                node = element(tag, detail)
            except ValueError:
                node = parsed(tag, detail)
        if parent is not None:
            nodes[parent].append(node)
        elif nodes and before:
            [nodes[0], *nodes[0].itersiblings(preceding=True)][-1].addprevious(node)
            before -= 1
        elif nodes:
            [nodes[0], *nodes[0].itersiblings()][-1].addnext(node)
        for name, value, add in ("text", text, node.append), ("tail", tail, node.addnext):
            try:
                setattr(node, name, value)
            except ValueError:
                add(parsed(_CARRIER, text=value))
        nodes.append(node)
    etree.strip_tags(nodes[0], _CARRIER)
    return nodes[0]


def tree_of(root: Any) -> Any:
    return import_module("lxml.etree").ElementTree(root)


def attributes_from(items: list[tuple[str, str]]) -> Any:
    """An element's `attrib`. That of an HTML element takes any name."""
    attributes = import_module("lxml.etree").HTMLParser().makeelement("div").attrib
    attributes.update(items)
    return attributes


# Regular expressions


def match_again(pattern: Any, text: Any, pos: int, endpos: int, spans: Any) -> re.Match[Any]:
    """Rebuild a match by matching again, with each method that may have found it."""

    def candidates() -> Iterator[Any]:
        start = spans[0][0]
        yield pattern.search(text, pos, endpos)
        yield from islice(pattern.finditer(text, start, endpos), 2)  # The first may be empty.
        yield pattern.fullmatch(text, start, endpos)

    for match in candidates():
        if match is not None and match.regs == spans:
            return match  # type: ignore[no-any-return]
    raise ValueError(f"{pattern!r} no longer matches as it did")


_REDUCERS: dict[str, Callable[[Any, Pages], _Reduced]] = {
    "bs4.NavigableString": _reduce_string,
    "bs4.Tag": _in_page(_read_soup),
    "lxml._Element": _in_page(_read_tree),
    "lxml._ElementTree": lambda tree, _: (tree_of, (tree.getroot(),)),
    "lxml._ElementUnicodeResult": _reduce_string,
    "lxml._Attrib": lambda attributes, _: (attributes_from, (attributes.items(),)),
    "re.Match": lambda it, _: (match_again, (it.re, it.string, it.pos, it.endpos, it.regs)),
}


@per_class
def reducer_of(cls: type) -> Callable[[Any, Pages], _Reduced] | None:
    if cls.__module__ == "lxml.objectify":  # It has its own way.
        return None
    return nearest_in(_REDUCERS, cls)
