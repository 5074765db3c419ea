import pickle
import random
import zlib

import pytest

from flowfn import InMemorySaver, StorageError, entrypoint, task
from flowfn._runs import runs
from flowfn._savers import deltas
from tests.trials import chat_size
from tests.trials.chat_size import make_chat, text


def edited(rng, data):
    for _ in range(rng.randrange(6)):
        at, added = rng.randrange(len(data) + 1), rng.randbytes(rng.choice([0, 1, 9, 300]))
        data = data[:at] + added + data[at + rng.choice([0, 1, 9, 300]) :]
    cut = rng.choice([0, rng.randrange(len(data) + 1)])
    return data[cut:] + data[:cut]


def test_a_delta_gives_back_its_target():
    rng, made = random.Random(0), 0
    for _ in range(600):
        unit = rng.randbytes(rng.choice([0, 1, 7, 100, 5000]))
        base = unit * (5000 // (len(unit) or 1))
        target = edited(rng, base)
        if (delta := deltas.make(target, base)) is not None:
            made += 1
            assert deltas.apply(delta, base) == target
    assert made > 400


def test_unrelated_bytes_have_no_delta():
    rng = random.Random(0)
    assert deltas.make(rng.randbytes(100_000), rng.randbytes(100_000)) is None


@pytest.mark.parametrize("window", [slice(0, 1002), slice(2, 1002)])
def test_a_delta_spans_the_frames_of_a_pickle(window):
    messages = [text(n) for n in range(1002)]
    old, new = pickle.dumps(messages[:1000], 5), pickle.dumps(messages[window], 5)
    delta = deltas.make(old, new)
    assert deltas.apply(delta, new) == old
    assert len(delta) < (1000 if window.start else 100)


@pytest.mark.parametrize("delta", [b"junk", zlib.compress(b"short"), zlib.compress(b"\1" * 24)])
def test_a_damaged_delta_is_refused(delta):
    with pytest.raises(deltas.DamagedDelta):
        deltas.apply(delta, b"base")


@pytest.fixture(autouse=True)
def seeded_uids(monkeypatch):
    monkeypatch.setattr(runs.os, "urandom", random.Random(1).randbytes)


def write(saver, transaction):
    return saver._saver.write(transaction, may_block=True).result()


def stored(saver):
    sql = "SELECT run, base, length(value) FROM flowfn_results ORDER BY run"
    return write(saver, lambda tables: tables.rows(sql))


def chat_of(saver, turns, **options):
    thread = make_chat(saver, **options).thread("t")
    return thread, [thread.start(text(turn)).value for turn in range(turns)]


def values(thread):
    return [outcome.value for outcome in thread.runs()]


@pytest.mark.parametrize("final", [False, True, "reply"])
def test_only_the_newest_is_whole_and_all_load(saver, final):
    thread, expected = chat_of(saver, 30, final=final)
    assert [base is None for _, base, _ in stored(saver)] == [False] * 29 + [True]
    assert values(thread) == expected


@pytest.mark.slow
def test_a_whole_history_takes_few_deltas_for_each_result(monkeypatch):
    thread, expected = chat_of(InMemorySaver(), 200)
    applied, apply = [], deltas.apply
    monkeypatch.setattr(deltas, "apply", lambda *given: applied.append(1) or apply(*given))
    assert thread.outcome().value == expected[-1]
    assert not applied
    assert values(thread) == expected
    assert 200 < len(applied) < 200 * 20  # A plain chain takes 200 * 100.


def test_a_sliding_window_loads():
    @entrypoint(checkpointer=InMemorySaver())
    def recent(x, *, previous=None):
        return [*(previous or []), x][-8:]

    thread = recent.thread("t")
    assert [thread.start(text(n)).value for n in range(80)] == values(thread)


def test_redo_leaves_older_results_as_they_were(saver):
    replies = iter(range(100))

    @task
    def reply():
        if (n := next(replies)) == 21:
            raise ValueError
        return text(n)

    @entrypoint(checkpointer=saver)
    def chat(_, *, previous=None):
        return [reply().result(), *(previous or [])]

    thread = chat.thread("t")
    expected = [thread.start(n).value for n in range(20)]
    thread.redo("reply")
    assert thread.resume().value == [text(20), *expected[-2]]
    thread.redo("reply")
    with pytest.raises(ValueError):
        thread.resume()
    assert [outcome.value for outcome in thread.runs()[:-1]] == expected[:-1]
    assert thread.resume().value == [text(22), *expected[-2]]
    assert values(thread)[:-1] == expected[:-1]


def test_a_fork_outlives_its_source(saver):
    thread, expected = chat_of(saver, 6)
    fork = thread.fork("copy")
    thread.delete()
    assert fork.resume().value == expected[-1]
    assert values(fork) == expected[-2:]
    assert len(stored(saver)) == 2


def test_any_run_can_be_deleted(saver):
    thread, expected = chat_of(saver, 24)
    ids, rng = [run for run, _, _ in stored(saver)], random.Random(0)
    while len(ids) > 1:
        place = rng.randrange(len(ids) - 1)
        run, _ = ids.pop(place), expected.pop(place)
        write(saver, lambda tables, run=run: tables.delete_run(run))
        assert values(thread) == expected


def test_a_damaged_result_spoils_no_later_turn(saver):
    thread, expected = chat_of(saver, 3)
    sql = "UPDATE flowfn_results SET value = ? WHERE base IS NOT NULL"
    write(saver, lambda tables: tables.change(sql, [b"junk"]))
    with pytest.raises(StorageError, match="damaged"):
        values(thread)
    for turn in range(20):
        assert thread.start(text(turn)).value[:6] == expected[-1]


@pytest.mark.parametrize("variant", chat_size.VARIANTS)
@pytest.mark.slow
def test_a_chat_takes_bytes_in_proportion(tmp_path, variant):
    options = chat_size.VARIANTS[variant]
    first, whole = (chat_size.measure(tmp_path / str(n), n, **options) for n in (1, 61))
    assert whole - first < 60 * chat_size.BYTES_PER_TURN
