"""What a run was sent and when, and what must follow from that."""

import json
from collections import Counter


class Post:
    def __init__(self):
        self.sent = set()  # The messages that were accepted.
        self.witnessed = {}  # What each witness was given, by its step's id.
        self.races = {}  # The ids of the racers, and of the winner.
        self.came = {}  # When what a task was waiting for came, by the task's id.
        self.unsure = set()  # The tasks for which that is not known.
        self.sent_for = {}  # The steps that alone waited for a message when it was sent.

    @staticmethod
    def steps_of(waits):
        return [id for wait in waits for _, id in [*json.loads(wait.path), (None, wait.id)]]

    def note_timers(self, waits):
        for wait in waits:
            if wait.deadline is not None:
                self.note(wait, wait.deadline)

    def note(self, wait, time):
        for step in self.steps_of([wait]):
            self.came[step] = min(self.came.get(step, time), time)

    def note_taken(self, message, step):
        """A task that comes to the same topic later may take it. Then it never came for those."""
        if step not in (waiting := self.sent_for.get(message, [step])):
            self.unsure.add(step)
            for each in waiting:
                self.came.pop(each, None)

    def check_races(self):
        """So an accepted answer is used, unless something else came before it."""
        for racers, winner in list(self.races.items()):
            times = [self.came[racer] for racer in racers if racer in self.came]
            if winner in self.came and winner not in self.unsure and self.came[winner] > min(times):
                yield "a race was not won by what came first"

    def check_uses(self, done, waiting):
        """`done` has the ids of the steps whose results stand."""
        uses = Counter(got for step, got in list(self.witnessed.items()) if step in done)
        uses.update(waiting)
        if lost := self.sent - set(uses):
            yield f"these messages were lost: {sorted(lost)}"
        if twice := [got for got, count in uses.items() if got is not None and count > 1]:
            yield f"these replies were used twice: {twice}"
