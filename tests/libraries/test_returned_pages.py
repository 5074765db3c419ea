"""Parsed pages, and parts of them, as the results of tasks."""

import copy

import lxml.html
import pytest
from bs4 import BeautifulSoup, Comment, NavigableString
from lxml import etree

from flowfn import InMemorySaver, entrypoint, interrupt, task
from flowfn._codec.pickling import dumps, loads
from flowfn._remote.shipping import pack

ROWS = "".join(f'<li class="a b" @click="go">é {n}<br>tail</li>' for n in range(600))
PAGE = (
    '<!DOCTYPE html><html><head><meta charset="latin-1"><title>Shop</title></head>'
    f"<body><!-- note --><ul>{ROWS}</ul><a download>x</a><script>1 < 2</script></body></html>"
)
UNTIDY = (
    "<!--a--><!--b--><html lang=en><p>a\x0c &lt;</p>b\x01&#13;<!-- -- --><a href=' a b/é' x\" y=''>"
    "<o:p {{z}}><source><li></li><li></li><input checked><form></form></html><!--c--><!--d-->"
)
XML = '<?pi a?><!--top--><r xmlns="u" xmlns:p="v"><p:a k="1">x<![CDATA[<]]></p:a>tail<b/></r>'


def again(value):
    return loads(dumps(value))


@pytest.mark.parametrize("parser", ["html.parser", "lxml", "xml"])
def test_a_soup_and_its_tags_come_back_in_their_page(parser):
    soup = BeautifulSoup(XML if parser == "xml" else PAGE, parser)
    loaded, tags = again((soup, soup.find_all(True)))
    assert (loaded, str(loaded), tags) == (soup, str(soup), soup.find_all(True))
    assert tags[-1] is loaded.find_all(True)[-1]
    assert list(map(type, loaded.descendants)) == list(map(type, soup.descendants))
    assert again(tags[-1]).find_previous_sibling() == tags[-1].find_previous_sibling() is not None
    tags[-1].append(loaded.new_tag("new"))
    assert loaded.select_one("new").parent is tags[-1]


def test_a_deep_page_comes_back():
    loaded = again(BeautifulSoup("<div>" * 3000 + "<b>end</b>", "html.parser").b)
    assert (loaded.string, len(list(loaded.parents))) == ("end", 3001)


def test_a_string_or_a_copy_is_stored_without_its_page():
    soup = BeautifulSoup(PAGE, "html.parser")
    strings = [soup.title.string, soup.body.contents[0]]
    assert again(strings) == ["Shop", " note "]
    assert list(map(type, again(strings))) == [NavigableString, Comment]
    assert len(dumps(strings)) < 200
    assert len(dumps(copy.copy(soup.li))) < 3000
    assert len(dumps(soup.find_all("li"))) < 1.2 * len(dumps(soup))


def removed():
    element = etree.XML(XML)[0]
    element.getparent().remove(element)
    return element


def rearranged():
    page = lxml.html.fromstring("<p>a<b>c</b></p>")
    page[0].append(lxml.html.Element("p"))
    page.append(lxml.html.Element("div"))
    return page


@pytest.mark.parametrize(
    "make",
    [
        lambda: etree.XML(XML)[0],
        lambda: etree.XML(XML).getprevious(),
        lambda: etree.XML(XML).getroottree(),
        lambda: etree.HTML(PAGE).find(".//li"),
        lambda: lxml.html.fromstring(PAGE),
        lambda: lxml.html.fromstring(PAGE).getroottree(),
        lambda: lxml.html.document_fromstring(UNTIDY).getroottree(),
        lambda: lxml.html.fromstring("<div>" * 200 + "x"),
        lambda: lxml.html.Element("td", id="1"),
        removed,
        rearranged,
    ],
)
def test_elements_and_trees_come_back(make):
    original = make()
    for loaded in again(original), loads(pack(original)):
        assert type(loaded) is type(original)
        assert etree.tostring(loaded) == etree.tostring(original)


def test_a_flow_gets_the_same_from_pages_on_replay():
    seen = []

    @task(inline=True)
    def scrape():
        page = lxml.html.fromstring(PAGE, base_url="https://shop.example/")
        title = BeautifulSoup(PAGE, "lxml").title
        return title, title.string, page.find(".//li"), page.xpath("//title/text()")[0]

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        tag, string, row, text = scrape()
        seen.append([tag.parent.name, string, row.getnext().text, row.base_url, text])
        interrupt("Go on?")

    flow.thread("t").run()
    flow.thread("t").resume(True)
    assert seen == [["head", "Shop", "é 1", "https://shop.example/", "Shop"]] * 2


def test_texts_and_attributes_of_elements_keep_their_types():
    page = lxml.html.fromstring(PAGE)
    for part in page.xpath("//@class")[0], page.find(".//li").attrib:
        assert (type(again(part)), again(part)) == (type(part), part)
