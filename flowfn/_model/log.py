"""The one logger that all of flowfn writes to."""

import logging

log = logging.getLogger("flowfn")
