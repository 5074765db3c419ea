"""Keep the README and every page in docs/ true.

A page's `python` blocks run in order, as one script in an empty folder. A `text` block right after
one is what it must print; there, `...` stands for anything, and lines may be wrapped. A block
under the line `<!-- fragment -->` is only compiled.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import flowfn
import flowfn.graph
import flowfn.testing

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
END_OF_BLOCK = "<end of block>"
BLOCK = re.compile(
    r"^(?P<fragment><!-- fragment -->\n+)?```python\n(?P<code>.*?)^```\n"
    r"(?:\n*```text\n(?P<output>.*?)^```$)?",
    re.MULTILINE | re.DOTALL,
)

every_page = pytest.mark.parametrize("page", [ROOT / "README.md", *MANUAL], ids=lambda p: p.name)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", read(page))


def matches(shown, printed):
    pattern = ".*".join(map(re.escape, " ".join(shown.split()).split("...")))
    return re.fullmatch(pattern, " ".join(printed.split()))


def run_page(text, folder):
    script, blocks = "", []
    for block in BLOCK.finditer(text):
        if block["fragment"]:
            compile(block["code"], "fragment", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            continue
        # The script's line numbers are the page's.
        script += "\n" * (text.count("\n", 0, block.start("code")) - script.count("\n"))
        script += f"{block['code']}if __name__ == '__main__': print({END_OF_BLOCK!r})\n"
        blocks.append(block)
    (folder / "page.py").write_text(script, encoding="utf-8")
    env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    del env["FLOWFN_CHECKPOINTER"]
    done = subprocess.run(
        [sys.executable, "-W", "error", "page.py"],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    for block, printed in zip(blocks, done.stdout.split(END_OF_BLOCK)[:-1], strict=True):
        shown = block["output"]
        assert shown is None or matches(shown, printed), f"Shown:\n{shown}Printed:{printed}"


@every_page
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path):
    run_page(read(page), tmp_path)


@pytest.mark.parametrize(
    "text", ["```python\n1 / 0\n```\n", "```python\nprint(1)\n```\n```text\n2\n```"]
)
def test_a_wrong_page_is_noticed(text, tmp_path):
    with pytest.raises(AssertionError):
        run_page(text, tmp_path)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@every_page
def test_relative_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("module", [flowfn, flowfn.graph, flowfn.testing])
def test_every_public_name_is_in_the_reference(module):
    code = " ".join(re.findall(r"`[^`]+`", read(ROOT / "docs" / "reference.md")))
    assert set(module.__all__) - set(re.findall(r"\w+", code)) == set()


def test_ci_runs_the_commands_of_the_readme():
    commands = re.findall(r"(?m)^python3 -m venv .*", read(ROOT / "README.md"))
    assert len(commands) == 2
    for command in commands:
        assert f"({command})" in read(ROOT / ".ci" / "run")
