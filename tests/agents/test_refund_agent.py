import runpy
from pathlib import Path

import pytest


def test_refunds_wait_and_are_remembered_by_user(tmp_path, capsys):
    main = runpy.run_path(Path(__file__).parents[2] / "examples" / "refund_agent.py")["main"]

    def run(user, *arguments):
        main([*arguments, "--user", user, "--db", str(tmp_path / "refunds.db")])
        return capsys.readouterr().out.strip()

    waits = "Waiting for approval: refund {'order': 'A-17', 'amount': 40}"
    assert run("u1", "say", "1", "Refund A-17") == run("u2", "say", "2", "Refund A-17") == waits
    assert run("u1", "approve", "1") == "Refunded 40 for A-17."
    assert run("u2", "reject", "2") == "Sorry, that refund was not approved."
    assert run("u1", "say", "3") == "Hello. Refunds so far: A-17."
    assert run("u2", "say", "4") == "Hello. Refunds so far: none."
    with pytest.raises(SystemExit):
        run("u1", "approve", "1")
