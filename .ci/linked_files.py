"""A MkDocs hook that gives a page to each file outside docs/ that the manual links to.

A link such as `../examples/nightly_job.py` works in a clone, but the site holds only docs/. On the
site, the link leads to a listing of that file. MkDocs reports a link to a missing file.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent
OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#\s]+)\)")


def listing_uri(path):
    return f"source/{path}.md"


def listing(path):
    source = ROOT / path
    text = source.read_text(encoding="utf-8")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 3)
    return f"# `{path}`\n\n{fence}{source.suffix[1:]}\n{text}{fence}\n"


def on_files(files, config):
    pages = files.documentation_pages()
    for path in {path for page in pages for path in OUTSIDE_LINK.findall(page.content_string)}:
        if (ROOT / path).is_file():
            uri, unlisted = listing_uri(path), InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, uri, content=listing(path), inclusion=unlisted))


def on_page_markdown(markdown, page, config, files):
    def relink(link):
        uri = listing_uri(link[1])
        return f"]({uri})" if files.get_file_from_path(uri) else link[0]

    return markdown if page.file.generated_by else OUTSIDE_LINK.sub(relink, markdown)
