import pytest

from tests.trials.big_map import big_map


@pytest.mark.parametrize("on_loop", [0, 1], ids=["sync", "asyncio"])
def test_a_killed_map_repeats_only_the_items_in_flight(tmp_path, on_loop):
    big_map(tmp_path / "runs.db", tmp_path, items=1000, on_loop=on_loop).check()
