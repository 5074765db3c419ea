"""What users call: thin, typed and documented."""
