"""What a task changed in its arguments: found by a snapshot, stored as a delta, and put back."""
