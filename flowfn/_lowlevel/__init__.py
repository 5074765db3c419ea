"""The one face of the engine. Nothing above this package imports the engine itself.

It offers three things:

- A handle on a step: `RunningStep` for the code inside it, and `CalledStep` for its caller.
- Control of an attempt: `AttemptHandle`.
- A reader of a stored run: the `Journal` of a `History`, with an `Entry` for each step.

The handles are read-only views, which are made only when they are asked for, so a plain task pays
nothing for them. `as_body`, `as_wrapper` and `as_hook` turn a function of a handle into what the
engine calls. The other names here are the plain vocabulary.

A feature that needs more has a module of its own in this package, which only it imports: `window`
for maps, `order` for races, `branches` for thread pools, `changes`, `dry_run` for checks, and
`positions` for graphs and agents.
"""

from flowfn._engine.attempt import Values
from flowfn._engine.doubts import read as read_doubts
from flowfn._engine.doubts import warn
from flowfn._engine.host import Ending, Host, Pause, commit, only_replaying, stop_if_only_replaying
from flowfn._engine.journal import Entry, Journal, describe_call, detail_of
from flowfn._engine.lanes import THREADS
from flowfn._engine.sleeping import sleep as sleep_body
from flowfn._engine.spec import BUILT_IN, Settings
from flowfn._engine.step import Spec, call_function
from flowfn._engine.waits import MESSAGE, stored_interrupt
from flowfn._lowlevel.attempts import AttemptHandle, as_hook
from flowfn._lowlevel.handles import CalledStep, Proceed, RunningStep, as_body, as_wrapper
from flowfn._lowlevel.steps import built_in, call, running_step, step_in_flow
