import sys

# Pydantic AI needs Python 3.11.
collect_ignore_glob = ["*.py"] if sys.version_info < (3, 11) else []
