"""Values to bytes and back, and their previews, fingerprints and schemas."""
