"""Index the classes, functions and imports of Python's standard library, and write them as JSON.

    python examples/index_stdlib.py [--output index.json] [--only json email ...]

This is an ordinary script with three decorators added. Kill it whenever you like and run the same
command again: it goes on with the file that it was reading, and writes the same index. Until it is
done, its progress is kept in .flowfn/runs.db.

`inline=True` lets a task's call return its value and not a future, so no call had to change.
`changes="self"` records what a method adds to the object, which a resume then puts back.
"""

import argparse
import ast
import json
import sysconfig
import warnings
from collections import Counter, defaultdict
from pathlib import Path

from flowfn import entrypoint, task

NOT_THE_LIBRARY = {"site-packages", "dist-packages"}


class Indexer:
    def __init__(self, root, only=()):
        self.root = Path(root)
        self.only = set(only)
        self.index = {}
        self.imported_by = defaultdict(list)
        self.unreadable = []
        self.stats = Counter()

    def find_files(self):
        for top in sorted(self.root.iterdir()):
            if top.name in NOT_THE_LIBRARY or (self.only and top.stem not in self.only):
                continue
            if top.is_dir():
                yield from sorted(top.rglob("*.py"))
            elif top.suffix == ".py":
                yield top

    @task(inline=True, changes="self")
    def index_file(self, path):
        name = path.relative_to(self.root).as_posix()
        print(name, flush=True)
        source = path.read_bytes()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Some tests have bad escapes on purpose.
                tree = ast.parse(source)
        except (SyntaxError, ValueError) as error:
            self.unreadable.append({"file": name, "error": type(error).__name__})
            return
        self.index[name] = list(self.definitions(tree))
        for module in sorted(self.imports(tree)):
            self.imported_by[module].append(name)
        self.stats["files"] += 1
        self.stats["lines"] += source.count(b"\n")
        self.stats.update(entry["kind"] for entry in self.index[name])

    def definitions(self, parent, prefix=""):
        for node in parent.body:
            if isinstance(node, ast.ClassDef):
                yield self.describe(node, prefix, "class")
                yield from self.definitions(node, f"{prefix}{node.name}.")
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield self.describe(node, prefix, "method" if prefix else "function")

    def describe(self, node, prefix, kind):
        summary = (ast.get_docstring(node) or "").partition("\n")[0]
        return {"name": prefix + node.name, "kind": kind, "line": node.lineno, "summary": summary}

    def imports(self, tree):
        found = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                found.add(node.module)
        return found

    @task(inline=True)
    def write(self, output):
        report = {
            "stats": self.stats,
            "unreadable": self.unreadable,
            "imported_by": self.imported_by,
            "files": self.index,
        }
        output.write_text(json.dumps(report, indent=1) + "\n")

    def run(self, output):
        for path in self.find_files():
            self.index_file(path)
        self.write(output)


@entrypoint(resumable=True)
def main(args):
    indexer = Indexer(args.root, args.only)
    indexer.run(args.output)
    stats = indexer.stats
    print(f"Wrote {args.output}: {stats['files']:,} files, {stats['lines']:,} lines")


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--root", type=Path, default=Path(sysconfig.get_path("stdlib")))
    parser.add_argument("--output", type=Path, default=Path("index.json"))
    parser.add_argument("--only", nargs="+", default=[], metavar="MODULE", help="index just these")
    args = parser.parse_args()
    if not args.root.is_dir():
        parser.error(f"{args.root} is not a folder")
    return args


if __name__ == "__main__":
    main(parse_args())
