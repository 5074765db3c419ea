"""The life of a run: its start, its attempts, its answers and its history."""
