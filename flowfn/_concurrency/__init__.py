"""Signals and background threads, for all the layers above."""
