"""`check` foretells a skipped answer, and `show` keeps it with its doubt."""

import pytest

from tests.cli.support import flowfn, write

PAYING = """
    from flowfn import receive

    @task
    def pay():
        return "paid"

    @entrypoint
    def job():
        if 120 <= LIMIT or interrupt("Pay 120?"):
            pay().result()
        receive("receipt")
"""


@pytest.mark.slow
def test_a_skipped_answer(cli):
    write("app.py", PAYING.replace("LIMIT", "100"))
    flowfn("run", "app.py", "-t", "t")
    write("app.py", PAYING.replace("LIMIT", "5_000"))
    cli("answer", "t", "no", "--by", "cfo")
    code, out, _ = flowfn("check", "app.py")
    assert (code, out.splitlines()[-1]) == (1, "1 unfinished run: 1 would skip an answer.")
    assert "FlowWarning" in flowfn("resume", "app.py", "t")[2]

    [doubt] = cli("show", "t", "--json").json["doubts"]
    assert doubt["file"].endswith("app.py")
    assert "from cfo for interrupt(value='Pay 120?')" in doubt["message"]
    shown = cli("show", "t")[1]
    assert "interrupt(value='Pay 120?'): done, by cfo -> False" in shown
    assert f"Doubt: app.py:{doubt['line']}: {doubt['message']}\n" in shown
    assert flowfn("check", "app.py")[:1] == (0,)
    assert flowfn("check", "app.py", "--strict")[:1] == (1,)
