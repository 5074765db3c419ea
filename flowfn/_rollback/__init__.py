"""What happens when a run goes wrong: `rollback()` and `on_failure=`."""
