"""When the answers, messages and timers came that an attempt finds waiting."""

from __future__ import annotations

import time

from flowfn._engine.journal import Journal
from flowfn._engine.mail import Mail
from flowfn._model import records

NEVER = float("inf")


def head_start(seconds: float) -> float:
    """How long what came first may take to act. There is a limit, as it may need what came next."""
    return min(max(seconds, 1), 60)


class Backlog:
    """The moments of the first such event and the first timer, if any timer has run out.

    What follows a later event waits for the first, which may have it cancelled.
    """

    def __init__(self, journal: Journal, mail: Mail) -> None:
        self._since = time.monotonic()
        self.first_timer = self.first = NEVER
        if not any(wait.state == "expired" for wait in mail.waits.values()):
            return
        unfinished: set[bytes] = set()
        for entry in journal.under(records.ROOT):
            key, scope = entry.first.step, entry.first.scope
            if scope != records.ROOT and scope not in unfinished:
                continue
            if entry.last is None:
                unfinished.add(key)
            wait = mail.waits.get(key)
            if wait is None or entry.cancel or (entry.end and scope == records.ROOT):
                continue
            queue = mail.messages[wait.key] if wait.kind == "receive" else None
            reply = queue[0].at if queue else wait.answered_at or NEVER
            timer = (wait.state == "expired" and wait.deadline) or NEVER
            self.first = min(self.first, reply, timer)
            if timer < reply:
                self.first_timer = min(self.first_timer, timer)

    def time_to_give(self, lateness: float) -> float:
        """How much longer a step waits whose event came so much later than the first."""
        return self._since + head_start(lateness) - time.monotonic() if lateness > 0 else 0

    def clear(self) -> None:
        self.first_timer = self.first = NEVER
