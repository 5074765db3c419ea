import pytest

from tests.trials.random_graphs import main


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_random_graphs_run_as_on_langgraph(first):
    assert not main(["--first", str(first), "--graphs", "25"])
