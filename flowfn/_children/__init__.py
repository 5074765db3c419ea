"""Child runs: `flow.spawn()`. What is stored of them is in `_runs/family.py`."""
