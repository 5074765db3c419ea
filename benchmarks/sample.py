"""Take one figure in this process, and print it: ENGINE WORKLOAD SIZE FOLDER."""

import gc
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.engines import ENGINES
from benchmarks.workloads import WORKLOADS

WARM_UP_SIZE = 3


def main(engine_name, workload_name, size, folder):
    engine = import_module(f"benchmarks.engines.{ENGINES[engine_name]}")
    workload = WORKLOADS[workload_name]

    def measure(size, name):
        Path(folder, name).mkdir()
        gc.collect()
        path = Path(folder, name, "runs.db") if workload.on_disk else None
        return workload.measure(engine, size, path)

    size = workload.size_at(int(size))
    measure(min(WARM_UP_SIZE, size), "warm-up")  # Lazy imports are not the work.
    print(measure(size, "measured"))


if __name__ == "__main__":
    main(*sys.argv[1:])
