"""Keep docs/errors.md complete, and the messages that it quotes true."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "errors.md").read_text(encoding="utf-8")


def test_every_public_exception_and_warning_is_on_the_page():
    # The pinned list is complete, and reading it imports no optional library.
    pinned = (ROOT / "tests" / "compatibility" / "public_api.txt").read_text(encoding="utf-8")
    classes = set(re.findall(r"(?m)^flowfn[\w.]*\.(\w+): ", pinned))  # Only they list their bases.
    assert {"FlowError", "FlowWarning", "PIIDetectionError"} <= classes
    assert classes - set(re.findall(r"`(\w+)`", PAGE)) == set()


def test_every_quoted_message_is_in_the_source():
    code = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "flowfn").rglob("*.py"))
    source = re.sub(r"""["']\n +f?["']""", "", code)  # Join the strings that span lines.
    quotes = re.findall(r"“(.*?)”", PAGE)
    assert quotes
    parts = [part.strip(" ,.") for quote in quotes for part in quote.split("…")]
    assert [part for part in parts if part not in source] == []
