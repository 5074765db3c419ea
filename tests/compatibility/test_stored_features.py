"""What format 2 added must open in every later version too, and go on without redoing work."""

import pytest

from flowfn import Worker
from flowfn.evals import evaluations
from tests.compatibility import stored_features as features
from tests.compatibility.stored_programs import ran
from tests.compatibility.test_stored_runs import RELEASED_FORMATS, copies_of


@pytest.fixture(params=RELEASED_FORMATS[1:])
def stored(request, tmp_path):
    with copies_of(request.param, tmp_path, features.OPTIONS) as open_copy:
        yield open_copy


@pytest.fixture(params=["service", "encrypted"])
def saver(request, stored):
    return stored(request.param)


@pytest.fixture
def flows(saver):
    return features.service(saver)


def test_changes_to_an_object_are_put_back(flows):
    assert flows["fill"].thread("fill").resume("c").value == ["aa", "bb", "cc"]
    assert ran == ["add"]


def test_an_open_block_is_rolled_back(flows):
    with pytest.raises(LookupError, match="declined"):
        flows["trip"].thread("trip").resume(False)
    assert ran == ["release 7A"]


def test_a_parent_gets_the_result_of_its_child(flows):
    [child] = (each for each in flows["trip"].threads() if each.thread_id != "trip")
    flows["trip"].thread(child.thread_id).answer(True)
    assert flows["tour"].thread("tour").resume().value == ["8B"]
    assert ran == []


def test_a_transaction_is_not_made_again(flows):
    assert flows["checkout"].thread("checkout").resume("by mail").value == (30, "by mail")
    assert ran == []


def test_the_queue_keeps_its_priorities_delays_and_deadlines(flows):
    Worker(flows["ship"], concurrency=1).run(until_idle=True)
    assert ran == ["medicine", "gift", "catalogue"]
    assert flows["ship"].thread("too late").outcome().status == "cancelled"


def test_a_script_finds_its_unfinished_run(flows):
    assert (flows["script"]("9C"), ran) == ("9C", ["report"])


def test_items_are_found_by_filter_and_by_meaning(saver):
    store = features.notes(saver)
    assert [each.key for each in store.search(("notes",), query="tea")] == ["taste", "weather"]
    assert [each.key for each in store.search(("notes",), filter={"stars": 1})] == ["weather"]


def test_an_evaluation_has_its_report(saver):
    [evaluation] = evaluations(saver, name="sums")
    assert evaluation.means["correct"].value == 0.5
    assert [result.output for result in evaluation.report().results] == [2, 4]


def test_a_subgraph_remembers(stored):
    thread = features.remembering(stored("frameworks")).thread("memory")
    assert thread.resume("b").value == {"lines": ["a", "ab"]}


@pytest.mark.slow
@pytest.mark.parametrize("name", features.AGENTS)
def test_an_agent_goes_on_from_its_approval(stored, name):
    thread = features.AGENTS[name](stored("frameworks")).thread(name)
    assert thread.resume(features.APPROVE).value == "paid"
    assert ran == ["refund", "turn 2"]
