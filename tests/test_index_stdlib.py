"""A class-based script is made durable by decorators alone."""

import json

from tests.trials.index_stdlib import trial


def test_killed_twice_it_repeats_no_finished_file_and_writes_the_same_bytes(tmp_path):
    report = json.loads(trial(tmp_path, ["html", "sched", "wsgiref"]))
    assert report["stats"]["files"] == len(report["files"]) >= 10
    assert "HTMLParser.feed" in [each["name"] for each in report["files"]["html/parser.py"]]
    assert "sched.py" in report["imported_by"]["heapq"]
