"""Kill an agent's run with SIGKILL at every step in turn, and check what resuming it does."""

import gc
import multiprocessing
import os
import signal
import warnings
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from flowfn._engine.writer import Writer
from flowfn._model.records import DONE
from tests.models.openai_server import note
from tests.trials.processes import PATIENCE, Child

_PAUSE = "(pause)"


class Report(NamedTuple):
    """The undisturbed run's result, calls and questions, and how many runs were killed."""

    result: Any
    calls: list[str]
    questions: list[Any]
    kills: int


def kill_at_every_step(server, folder, make_flow, *args, answer=None, view=lambda value: value):
    """Run `make_flow(path)` with `args`: undisturbed, and then killed at each point in turn.

    The points are each call in flight, and just after each commit of a finished step. The flow
    keeps its runs in the file `path`, and has one conversation with the `OpenAIServer`. Each tool
    calls `note(server.url, label)` with a label that no other call has, after any `interrupt()`.
    `answer` is a function of the `Interrupt`, and a step that is `at_most_once` and was cut off is
    told to retry. `view` gives what must be equal in the results.

    The undisturbed run warms this process up, and all others run in forks of it.
    """
    trial = _Trial(server, Path(folder), make_flow, args, answer, view)
    result, questions = trial.finish(trial.new_file())
    calls = trial.take_calls()
    assert calls and len(set(calls)) == len(calls), f"calls need labels of their own: {calls}"

    def check(point, path):
        """Resume, and give the calls that were known to be finished by their record alone."""
        before = list(server.calls)
        with _fork(lambda _: trial.finish(path)) as child:
            resumed, _ = child.receive()
        made = Counter(trial.take_calls())
        story = f"killed {point}, after {before}: {dict(made)}"
        assert resumed == result, f"{resumed!r} is not {result!r}; {story}"
        assert made.keys() == set(calls), f"other calls were made; {story}"
        repeated, latest = made - Counter(calls), Counter(_latest(before))
        assert repeated <= latest, f"a finished call was repeated; {story}"
        return set(latest - repeated)

    for label in calls:
        path = trial.new_file()
        assert trial.is_killed(path, in_flight=label), f"{label} was never in flight"
        assert label not in check(f"in {label}", path), f"{label} was cut off and not made again"

    kept = set()
    for commits in count(1):
        if not trial.is_killed(path := trial.new_file(), commits=commits):
            break
        kept |= check(f"at commit {commits}", path)
    # Parallel calls share commits by chance, so a run may have fewer than the one before.
    lost = [call for call in calls if call not in kept and _is_alone(call, calls)]
    assert not lost, f"no commit kept {lost} before the next call began"
    trial.take_calls()
    return Report(result, calls, questions, len(calls) + commits - 1)


def _is_model(call):
    return call.startswith("model ")


def _is_alone(call, calls):
    place = calls.index(call)
    beside = [*calls[:place][-1:], *calls[place + 1 :][:1]]
    return _is_model(call) or all(map(_is_model, beside))


def _latest(calls):
    """Those that may not have finished: the model's, or the tools' since its reply or a pause."""
    if calls and _is_model(calls[-1]):
        return calls[-1:]
    ends = [place for place, call in enumerate(calls, 1) if _is_model(call) or call == _PAUSE]
    return calls[max(ends, default=0) :]


def _fork(function):
    def run(parent):
        gc.disable()  # A collection would copy every page that has an object.
        return function(parent)

    with warnings.catch_warnings():
        # The other threads are the server's, and flowfn's, which are ready for a fork.
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        return Child(run, context=multiprocessing.get_context("fork"))


class _Trial:
    def __init__(self, server, folder, make_flow, args, answer, view):
        self.server, self.make_flow, self.args = server, make_flow, args
        self.answer, self.view = answer, view
        self.new_file = (folder / f"runs-{number}.db" for number in count()).__next__

    def take_calls(self):
        calls, self.server.calls = self.server.calls, []
        return [call for call in calls if call != _PAUSE]

    def finish(self, path):
        """In a new thread, so that no process uses an event loop that it has inherited."""
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self._finish, path).result()

    def _finish(self, path):
        thread, questions = self.make_flow(path).thread("1"), []
        outcome = thread.resume() if path.exists() and thread.runs() else thread.run(*self.args)
        while outcome.interrupts:
            questions.append((question := outcome.interrupts[0]).value)
            assert len(questions) < 20, f"it goes on asking: {question.value}"
            if "This step was cut off" in str(question.value):
                outcome = thread.resume("retry", to=question.id)
            else:
                note(self.server.url, _PAUSE)
                outcome = thread.resume(self.answer(question), to=question.id)
        return self.view(outcome.value), questions

    def is_killed(self, path, *, in_flight=None, commits=None):
        """Start a run in a fork, and say whether it came to that point."""
        victim = Future()

        def kill_if_due(label):
            if label == in_flight:
                os.kill(victim.result(PATIENCE), signal.SIGKILL)

        def run(_):
            if commits:
                _die_after(commits)
            self.finish(path)

        self.server.in_flight = kill_if_due
        with _fork(run) as child:
            victim.set_result(child.pid)
            try:
                child.receive()
            except EOFError:
                assert child.kill(), "the process ended in another way"
                return True
            finally:
                self.server.in_flight = lambda label: None
        return False


def _die_after(commits):
    """Kill this process when so many commits have held a result, before the flow hears of it."""
    committed, numbers = Writer._committed, count(1)

    def die_if_due(writer, commit, written):
        if any(record.kind == DONE for record in commit.records) and next(numbers) == commits:
            os.kill(os.getpid(), signal.SIGKILL)
        committed(writer, commit, written)

    Writer._committed = die_if_due
