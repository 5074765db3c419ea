"""Test flows without a database, a person or a wait."""

from flowfn.testing._clock import FakeClock
from flowfn.testing._fakes import fake
from flowfn.testing._replay import acheck_replay, check_replay
from flowfn.testing._script import arun_flow, run_flow

__all__ = ["FakeClock", "acheck_replay", "arun_flow", "check_replay", "fake", "run_flow"]
