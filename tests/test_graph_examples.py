"""Each graph example prints the same from its graph as from its flow."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
RESULTS = {
    "graph_order": [{"price": 100, "qty": 3, "subtotal": 300, "discount": 30, "total": 270}],
    "graph_support": [
        "Billing will look into: I was charged twice",
        "An engineer will look into: The app crashes",
    ],
    "graph_map_reduce": [[("the", 5), ("bat", 3), ("owl", 2)]],
    "graph_refund": [["Refund 80?", "paid 80", "declined 80"]],
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("graph_*.py")), ids=lambda path: path.stem)
def test_the_graph_and_the_flow_agree(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    expected = [f"{form}: {result}" for result in RESULTS[path.stem] for form in ("graph", "flow")]
    assert capsys.readouterr().out.splitlines() == expected
