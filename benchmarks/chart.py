"""The README's chart, as SVG text. The same results always give the same bytes."""

from html import escape

from benchmarks.report import amount, figure

PANELS = ["chain-memory", "chain", "fan-out", "replay", "whole-run", "concurrent"]
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE = 390, 78, 220, 19

# Mid tones on no background: the page's theme is unknown, and need not be the browser's.
TEXT, OUR_BAR, OTHER_BAR = "#777e87", "#2f81f7", "#9198a1"


def text(x, y, words, attributes=""):
    return f'<text x="{x}" y="{y}"{attributes}>{escape(words)}</text>'


def panel(row, x, y):
    figures = {engine: figure(row, engine) for engine in row["samples"]}
    longest = max(filter(None, figures.values()), default=1)
    yield text(x, y, row["title"], ' font-weight="bold"')
    for engine, number in figures.items():
        y += LINE
        is_ours = engine == "flowfn"
        style = f' font-weight="bold" fill="{OUR_BAR}"' if is_ours else ""
        end = x + LABEL_WIDTH
        yield text(x, y, engine, style)
        if number is not None:
            width = max(1, round(BAR_WIDTH * number / longest))
            colour = OUR_BAR if is_ours else OTHER_BAR
            yield f'<rect x="{end}" y="{y - 11}" width="{width}" height="13" fill="{colour}"/>'
            end += width + 6
        yield text(end, y, amount(row, engine), style)


def draw(results):
    """Draw those of `PANELS` that were measured, or else every row."""
    rows = [row for row in results["rows"] if row["name"] in PANELS] or results["rows"]
    panel_height = LINE * (len(results["durability"]) + 2)
    width, height = 2 * PANEL_WIDTH, (len(rows) + 1) // 2 * panel_height + LINE + 6
    caption = "Time per task; shorter is better. The floor is one pickled row and one commit."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" font-family="sans-serif" font-size="13" '
        f'fill="{TEXT}">',
        f"<title>{caption}</title>",
    ]
    for place, row in enumerate(rows):
        parts += panel(row, 2 + place % 2 * PANEL_WIDTH, 16 + place // 2 * panel_height)
    return "\n".join([*parts, text(2, height - 8, caption), "</svg>\n"])
