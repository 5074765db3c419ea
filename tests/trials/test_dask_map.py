"""The trial on Dask at a small size."""

import pytest

from tests.trials.dask_map import dask_map


def test_a_map_on_dask_outlives_a_worker_and_its_own_process(tmp_path):
    pytest.importorskip("distributed", reason="Dask is not installed: pip install -e '.[dask]'")
    dask_map(tmp_path / "runs.db", tmp_path, tasks=200).check()
