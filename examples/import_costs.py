"""An asyncio program: measure what imports cost, in several interpreters at once.

    python examples/import_costs.py [MODULE ...]

The flow gathers the measurements, pauses to ask which module to look into, and is resumed. Its
results, the failure among them, then come from the journal: no interpreter is started again.
"""

import asyncio
import sys
from dataclasses import dataclass
from subprocess import PIPE

from flowfn import InMemorySaver, entrypoint, interrupt, task

MODULES = ["asyncio", "csv", "decimal", "json", "no_such_module"]
PROBE = """
import sys, time
before, start = set(sys.modules), time.perf_counter()
__import__(sys.argv[1])
print(time.perf_counter() - start, *sorted(set(sys.modules) - before))
"""


@dataclass
class Cost:
    module: str
    seconds: float
    loaded: list[str]


@task(timeout=60, ignore=["slots"])
async def measure(module: str, slots: asyncio.Semaphore) -> Cost:
    async with slots:
        print(f"measuring {module}")
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-I", "-c", PROBE, module, stdout=PIPE, stderr=PIPE
        )
        output, errors = await process.communicate()
    if process.returncode:
        raise ImportError(errors.decode().splitlines()[-1])
    seconds, *loaded = output.decode().splitlines()[-1].split()
    return Cost(module, float(seconds), loaded)


@entrypoint(checkpointer=InMemorySaver())  # With a path here, the run would outlive the process.
async def survey(modules: list[str]) -> list[str]:
    slots = asyncio.Semaphore(4)
    results = await asyncio.gather(*(measure(m, slots) for m in modules), return_exceptions=True)
    costs = {result.module: result for result in results if isinstance(result, Cost)}
    lines = [f"{c.module}: {c.seconds:.3f} s, {len(c.loaded)} modules" for c in costs.values()]
    lines += [f"failed: {result}" for result in results if not isinstance(result, Cost)]
    if costs:
        sizes = {module: len(cost.loaded) for module, cost in costs.items()}
        chosen = interrupt(sizes, response_schema={"enum": list(costs)})
        packages = sorted({name.partition(".")[0] for name in costs[chosen].loaded})
        lines.append(f"{chosen} loads {', '.join(packages)}")
    return lines


async def main(modules: list[str]) -> None:
    thread = survey.thread("imports")
    outcome = await thread.arun(modules)
    if outcome.status == "paused":
        sizes = outcome.interrupts[0].value
        largest = max(sizes, key=sizes.get)
        print(f"paused to ask which module to look into; answering {largest}")
        outcome = await thread.aresume(largest)
    print(*outcome.value, sep="\n")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or MODULES))
