"""Objects among a task's arguments: when replay goes on, raises a doubt, or stops."""

import csv
import warnings
from argparse import Namespace

import pytest

import flowfn
from flowfn import File, FlowWarning, ReplayMismatch, interrupt, task
from tests.engine.support import Crash


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@task(inline=True)
def show(thing):
    return repr(vars(thing))


@pytest.fixture
def resumed(flow):
    """Run `body(True)`, pause, and give what `body(False)` returns in replay, with all doubts."""

    def resumed(body):
        def attempt(is_first):
            @flow
            def main():
                result = body(is_first)
                interrupt("go?")
                return result

            return main.thread("t")

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            attempt(True).run()
            value = attempt(False).resume(1).value
        assert {(each.category, each.filename) for each in caught} <= {(FlowWarning, __file__)}
        doubts = [each.message for each in attempt(False).doubts()]
        assert doubts == [str(each.message) for each in caught]
        return value, doubts

    return resumed


@pytest.mark.parametrize("kind", [Thing, Namespace])
def test_an_only_object_that_differs_is_one_doubt(resumed, kind):
    def body(is_first):
        thing = kind(started=int(is_first))
        return [show(thing), show(thing)]

    value, [doubt] = resumed(body)
    assert value == ["{'started': 1}"] * 2
    assert "`thing.started` is not what the run recorded" in doubt


def test_an_ignored_attribute_is_no_doubt(resumed):
    class Timed(Thing):
        pass

    flowfn.identify(Timed, ignore=["started"])
    assert resumed(lambda is_first: show(Timed(started=is_first)))[1] == []


def test_one_of_several_that_differs_is_a_mismatch_that_names_the_part(resumed):
    with pytest.raises(ReplayMismatch, match=r"What differs is `thing\.total`"):
        resumed(lambda is_first: [show(Thing(total=n)) for n in (1, 2 + is_first)])


def test_one_of_several_that_differs_in_private_is_a_doubt(resumed):
    _, [doubt] = resumed(lambda is_first: [show(Thing(n=n, _seen=is_first)) for n in (1, 2)])
    assert "`thing._seen`" in doubt


def test_a_second_object_after_the_crash_takes_back_the_leniency(resumed):
    def body(is_first):
        return [show(Thing(n=n)) for n in ([1] if is_first else [2, 3])]

    with pytest.raises(ReplayMismatch, match="a second is passed"):
        resumed(body)


@pytest.mark.parametrize("is_alike", [True, False])
def test_the_body_may_change_an_object_if_it_does_so_alike(resumed, is_alike):
    def body(is_first):
        thing = Thing(page=0)
        show(thing)
        thing.page = 1 if is_first or is_alike else 2
        return show(thing)

    value, doubts = resumed(body)
    assert value == "{'page': 1}"
    assert ["changed `thing.page` otherwise" in each for each in doubts] == [True] * (not is_alike)


def test_a_change_by_a_task_is_one_doubt_in_the_first_attempt(flow):
    add = task(lambda thing, n: thing.rows.append(n), inline=True, name="add")

    @flow
    def main():
        thing = Thing(rows=[])
        for n in range(3):
            add(thing, n)

    with pytest.warns(FlowWarning, match=r"changed `thing\.rows`.*changes='thing'") as caught:
        main()
    assert len(caught) == 1


def test_an_object_that_its_task_returns_is_the_same_object_in_replay(resumed):
    @task(inline=True)
    def fit(model):
        model.weights = [1, 2]
        return model

    def body(is_first):
        model = Thing(rate=0.1)
        return fit(model) is model, show(model), model.weights

    assert resumed(body) == ((True, "{'rate': 0.1, 'weights': [1, 2]}", [1, 2]), [])


def with_default(default):
    return task(lambda amount, rate=default: amount * rate, inline=True, name="charge")


def test_an_argument_that_moves_with_its_default_is_a_mismatch(resumed):
    with pytest.raises(ReplayMismatch, match="`rate`"):
        resumed(lambda is_first: with_default(1 + is_first)(10, 1 + is_first))


def test_a_new_parameter_with_a_default_breaks_nothing(resumed):
    old = task(lambda amount: amount, inline=True, name="charge")
    assert resumed(lambda is_first: (old if is_first else with_default(2))(10)) == (10, [])


def test_an_edited_file_is_called_that(resumed, tmp_path):
    read = task(lambda file: None, inline=True, name="read")

    def body(is_first):
        (tmp_path / "input").write_text(str(is_first))
        read(File(tmp_path / "input"))

    with pytest.raises(ReplayMismatch, match="The file has been edited"):
        resumed(body)


WRITERS = {
    "file": (lambda file: file, lambda out, n: print(n, file=out)),
    "csv": (csv.writer, lambda out, n: out.writerow([n])),
    "held": (
        lambda file: Thing(rows=csv.DictWriter(file, ["n"])),
        lambda out, n: out.rows.writerow({"n": n}),
    ),
}


@pytest.mark.parametrize("mode", ["a", "w"])
@pytest.mark.parametrize("kind", WRITERS)
def test_what_a_task_wrote_is_flushed_and_its_loss_is_a_doubt(resumed, tmp_path, kind, mode):
    wrap, write = WRITERS[kind]
    path, write = tmp_path / "out", task(write, inline=True, name="write")

    def body(is_first):
        with open(path, mode) as file:
            out = wrap(file)
            write(out, 1)
            write(out, 2)
            return path.read_text().split()

    lines, doubts = resumed(body)
    if mode == "a":
        assert (lines, doubts) == (["1", "2"], [])
    else:
        assert ["what it wrote is lost" in each for each in doubts] == [True]


def test_the_changes_of_an_item_that_is_gone_are_a_doubt(flow):
    inbox, crashes = [1, 2], [Crash()]

    @task(inline=True, changes="rows", on_mismatch="run")
    def load(rows, n):
        if n == 2 and crashes:
            raise crashes.pop()
        rows.append(n)
        inbox.remove(n)

    @flow
    def main():
        rows = []
        for n in list(inbox):
            load(rows, n)
        return rows

    with pytest.raises(Crash):
        main.thread("t").run()
    with pytest.warns(FlowWarning, match="list the work in a task"):
        assert main.thread("t").run().value == [2]


def test_a_future_counts_as_its_call(resumed):
    double = task(lambda n: 2 * n, name="double")
    after = task(lambda future: future.result() + 1, inline=True, name="after")

    def body(is_first):
        futures = {n: double(n) for n in (1, 2)}
        return {n: after(futures[n]) for n in sorted(futures, reverse=is_first)}

    assert resumed(body) == ({1: 3, 2: 5}, [])
