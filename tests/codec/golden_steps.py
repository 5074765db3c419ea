"""Prints the keys of the steps that a run of storage format 2 makes of sample values.

Stored runs depend on them, so they must be the same on any version of Python and of pandas.
"""

import argparse
import io
import json
import sqlite3
import tempfile
import typing
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pydantic
from golden_values import VALUES, Item, Plain

from flowfn import SqliteSaver, entrypoint, interrupt, task


class Order(pydantic.BaseModel):
    id: int
    note: str | None = None


def adder(amount, seen):
    def add(number):
        return number + amount, seen

    return add


def tree():
    root = Plain(children=[])
    root.children += [Plain(parent=root, name=name) for name in "ab"]
    root.selected = root.children[1]
    return root


def sales():
    table = "shop,day,total,note\na,2026-03-01,1.5,\nb,2026-03-02,2,late\na,2026-03-02,4,\n"
    return pd.read_csv(io.StringIO(table), parse_dates=["day"])


SAMPLES = {
    **VALUES,
    "optional": int | None,
    "unions": [typing.Optional[int], list[int | str], dict[str, Item | None]],  # noqa: UP045
    "namespaces": [argparse.Namespace(n=1), SimpleNamespace(inner=Plain(a=[1]))],
    "closure": adder(1, []),
    "tree": tree(),
    "model": Order(id=1),
    "large buffer": bytes(100_000),
    "element": ElementTree.fromstring("<p id='1'>a<b/>c</p>"),
    "open file": io.BytesIO(b"a"),
    "arrays": [np.arange(6, dtype="i8").reshape(2, 3), np.zeros(10_000), np.float32(1)],
    "frame": sales(),
    "text column": sales()["note"],
    "column names": sales().columns,
    "groups": sales().groupby(["shop", "day"])["total"].sum(),
    "categories": sales()["shop"].astype("category"),
    "counts": sales()["shop"].value_counts(),
    "row": sales().iloc[1],
    "records of a frame": sales().to_dict("records"),
    "tuples of a frame": list(sales().itertuples()),
    "zoned times": sales()["day"].dt.tz_localize("UTC"),
    "local times": sales()["day"].dt.tz_localize("Europe/Paris"),
    "durations": sales()["day"].diff(),
    "time index": pd.date_range("2026-03-01", periods=3),
    "periods": sales()["day"].dt.to_period("M"),
    "bins": pd.cut(sales()["total"], [0, 2, 5]),
    "nullable": sales().convert_dtypes(),
    "empty frame": pd.DataFrame(columns=["a"]),
    "no text": sales()["note"].iloc[:1],
    "moments": [pd.Timestamp("2026-03-01"), pd.Timedelta("1h"), pd.NaT, pd.NA],
    "frame in an object": Plain(rows=sales()),
}


@task
def use(value):
    return None


def keys(folder):
    with SqliteSaver(path := Path(folder, "runs.db"), fsync=False) as saver:

        @entrypoint(checkpointer=saver)
        def flow(name):
            use(SAMPLES[name]).result()
            if name == "tree":
                interrupt(SAMPLES[name])

        for name in SAMPLES:
            flow.thread(name).run(name)
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT step FROM flowfn_journal WHERE name IN ('use', 'flowfn.interrupt')"
        found = [key.hex() for (key,) in database.execute(f"{query} ORDER BY place")]
    names = [*SAMPLES]
    names.insert(names.index("tree") + 1, "tree in a question")
    return dict(zip(names, found, strict=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(keys(folder), indent=2))
