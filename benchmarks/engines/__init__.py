"""What the workloads run on. To add an engine, write a module here and list it in `ENGINES`.

A module offers LangGraph's `task`, `entrypoint`, `interrupt`, `Command`, `StateGraph` and
`MessagesState`, and two context managers, `saver(path)` and the async `asaver(path)`. A path of
None means memory. `IMPORT` names what its users import.
"""

ENGINES = {"flowfn": "on_flowfn", "LangGraph": "on_langgraph", "DBOS": "on_dbos", "floor": "floor"}

# The peers' distributions.
PACKAGES = {"LangGraph": "langgraph", "DBOS": "dbos"}

DURABILITY = {
    "flowfn": "Each result is synced before the flow sees it. Concurrent tasks share commits",
    "LangGraph": "Each result is synced in the background, so the flow may see it first",
    "DBOS": "Each result is synced before the flow sees it, in a commit of its own",
    "floor": "Each result is synced before the flow sees it, in a commit of its own",
}

# What flowfn's SqliteSaver sets, so that a commit costs every engine the same.
PRAGMAS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = 1;"
