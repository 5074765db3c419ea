"""Results as Markdown. They are plain data, so that they can be kept as JSON and shown again.

Each row has a `name`, a `title`, a `unit` and `samples`: for each engine a list of figures, or the
words that say why there is none.
"""

from statistics import median

from benchmarks.measuring import TIME_UNITS, TIMES

NO_SUCH_MODE, NOT_RUN, FAILED = "n/a", "not run", "failed"


def figure(row, engine):
    samples = row["samples"][engine]
    return None if isinstance(samples, str) else median(samples)


def show(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def amount(row, engine):
    number = figure(row, engine)
    if number is None:
        return row["samples"][engine]
    return times(number) if row["unit"] == TIMES else f"{show(number)} {row['unit']}"


def times(ratio):
    decimals = 0 if ratio >= 100 else 1 if ratio >= 2 else 2
    return f"{ratio:,.{decimals}f}{TIMES}"


def comparison(row, engine):
    ours, theirs = figure(row, "flowfn"), figure(row, engine)
    if not ours or not theirs:
        return NO_SUCH_MODE if row["samples"][engine] == NO_SUCH_MODE else ""
    if engine == "floor":
        return f"{times(ours / theirs)} the floor"
    better, worse = ("faster", "slower") if row["unit"] in TIME_UNITS else ("smaller", "larger")
    if ours <= theirs:
        return f"{times(theirs / ours)} {better}"
    return f"{times(ours / theirs)} {worse}"


def peers(engines):
    return [engine for engine in engines if engine != "flowfn" and "flowfn" in engines]


def line(cells):
    return f"| {' | '.join(cells)} |"


def header(results):
    engines = list(results["durability"])
    columns = [*engines, *(f"Against {engine}" for engine in peers(engines))]
    return f"{line(['Workload', *columns])}\n{line(['---', *['---:'] * len(columns)])}"


def table_row(row, rounds):
    counts = [len(each) for each in row["samples"].values() if isinstance(each, list)]
    title = row["title"] + (" †" if min(counts, default=rounds) < rounds else "")
    engines = list(row["samples"])
    amounts = [amount(row, engine) for engine in engines]
    return line([title, *amounts, *(comparison(row, peer) for peer in peers(engines))])


def footer(results):
    durability = [line(pair) for pair in results["durability"].items()]
    note = f"Figures in µs are per task. Medians of {results['rounds']}; † marks a single sample."
    return "\n".join(
        [
            "",
            note,
            f"{results['machine']}.",
            "",
            "| Engine | Durability on SQLite |",
            "|---|---|",
            *durability,
        ]
    )
