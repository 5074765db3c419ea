"""The same work on flowfn, LangGraph and a bare floor. Run `python -m benchmarks --help`."""
