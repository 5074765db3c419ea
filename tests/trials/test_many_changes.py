from tests.trials.many_changes import trial


def test_a_row_takes_the_same_room_however_many_came_before(tmp_path):
    few, many = (trial(tmp_path, "dicts", count)[2] for count in (20, 300))
    assert many < 1.1 * few
