"""Checks that runs would replay under the present code."""
