"""Executing the runs that nobody else is executing."""
