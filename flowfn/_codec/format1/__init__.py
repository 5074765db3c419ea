"""The fingerprints of storage format 1. Stored runs hold them, so no encoding here may change.

They also name what must keep its name in any format, such as a schedule's threads. The walk of
format 2, in `identity`, uses these encoders wherever they read enough.
"""
