"""The one face of the engine. Nothing above this package imports the engine itself.

It offers three things:

- A handle on a step: `RunningStep` for the code inside it, and `CalledStep` for its caller.
- Control of an attempt: `AttemptHandle`.
- A reader of a stored run: `History`, whose `Journal` has an `Entry` for each step.

The handles are views. They hold no state, take the engine's lock where that is needed, and are made
only when they are asked for, so a plain task pays nothing for them. The other names are plain data.
"""

from flowfn._engine.claims import warn
from flowfn._engine.host import Ending, Host, Pause, commit
from flowfn._engine.journal import Entry, Journal, describe_call, detail_of
from flowfn._engine.spec import BUILT_IN, Settings, Spec
from flowfn._lowlevel.handles import (
    AttemptHandle,
    CalledStep,
    Proceed,
    RunningStep,
    as_body,
    as_wrapper,
)
from flowfn._lowlevel.steps import built_in, call, running_step, start, step_in_flow
from flowfn._runs.history import History

__all__ = [
    "BUILT_IN",
    "AttemptHandle",
    "CalledStep",
    "Ending",
    "Entry",
    "History",
    "Host",
    "Journal",
    "Pause",
    "Proceed",
    "RunningStep",
    "Settings",
    "Spec",
    "as_body",
    "as_wrapper",
    "built_in",
    "call",
    "commit",
    "describe_call",
    "detail_of",
    "running_step",
    "start",
    "step_in_flow",
    "warn",
]
