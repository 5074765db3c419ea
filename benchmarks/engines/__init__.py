"""What the workloads run on. To add an engine, write a module here and list it in `ENGINES`.

A module offers LangGraph's `task`, `entrypoint`, `interrupt` and `Command`, and two context
managers, `saver(path)` and the async `asaver(path)`. A path of None means memory.
"""

ENGINES = {"flowfn": "on_flowfn", "LangGraph": "on_langgraph", "floor": "floor"}

# What flowfn's SqliteSaver sets, so that a commit costs every engine the same.
PRAGMAS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = 1;"
