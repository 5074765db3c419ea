"""The rules of durable execution, written once. docs/internals.md is the map."""
