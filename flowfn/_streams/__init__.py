"""Stored streams: `recording` writes a run's chunks, and `following` reads them with its steps."""
