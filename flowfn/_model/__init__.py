"""Plain data: records, outcomes, policies and errors. No I/O."""
