"""The nightly job example, run as a user would."""

import re

from tests.hosts.support import ROOT, output_of


def test_the_job_stops_in_an_outage_and_fetches_each_price_once(tmp_path):
    source = (ROOT / "examples" / "nightly_job.py").read_text()
    output = output_of(tmp_path, source, "--items", "120")
    outage, recovery, redo = (
        {int(status): int(count) for count, status in re.findall(r"(\d+) x (\d+)", line)}
        for line in re.findall("replied: .*", output)
    )
    total = sum(100 + product for product in range(120))
    assert "stopped early: HTTP Error 503" in output
    assert outage[503] <= (5 + 8) * 6, (
        "more items were tried than max_failures and concurrency allow"
    )
    assert (outage[200], recovery[200], redo[200]) == (59, 60, 1)
    assert str({"total": total - 103, "missing": [3]}) in output
    assert str({"total": total, "missing": []}) in output
