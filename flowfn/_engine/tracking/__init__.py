"""Follows the objects that a scope passes to its tasks, where they are not plain data."""
