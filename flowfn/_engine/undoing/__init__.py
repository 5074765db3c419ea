"""The engine's part in `rollback()`. Only a run that enters such a block loads it."""
