"""The same work on flowfn, LangGraph, DBOS and a bare floor: `python -m benchmarks --help`."""
