"""Tasks whose bodies run on an executor."""
