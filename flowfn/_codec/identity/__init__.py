"""Telling calls apart: the rules of storage format 2."""
