"""`encrypt=`: all that a saver stores is sealed between its SQL and its connection."""
