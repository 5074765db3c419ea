"""Where our own classes live now, for stored values that name the modules of an earlier release."""

from functools import lru_cache

# A package's entry holds for the modules in it too. A class's goes before its module's.
_MOVED = {
    "flowfn._adapter.command.EmptyInputError": "flowfn._adapter.inputs",
    "flowfn._adapter.flow.GraphOutput": "flowfn._adapter.state.shapes",
    "flowfn._api.cache": "flowfn._cache",
    "flowfn._api.checking": "flowfn._checking.runs",
    "flowfn._api.checkpointers": "flowfn._checkpointers.base",
    "flowfn._api.drawing": "flowfn._drawing",
    "flowfn._api.order": "flowfn._api.waits",
    "flowfn._api.postgres": "flowfn._checkpointers.postgres",
    "flowfn._api.postgres.PostgresCache": "flowfn._cache.kinds",
    "flowfn._api.postgres.PostgresStore": "flowfn._store.kinds",
    "flowfn._api.pruning": "flowfn._checkpointers.pruning",
    "flowfn._api.remote": "flowfn._remote.tasks",
    "flowfn._api.steps": "flowfn._lowlevel.steps",
    "flowfn._api.store": "flowfn._store",
    "flowfn._api.threads": "flowfn._thread_pool",
    "flowfn._api.timers": "flowfn._api.waits",
    "flowfn._api.worker": "flowfn._worker",
    "flowfn._engine.spec.Spec": "flowfn._engine.step",
    "flowfn._engine.spec.call_function": "flowfn._engine.step",
    "flowfn._model.outcome.Doubt": "flowfn._model.reports",
    "flowfn._model.outcome.RunEvent": "flowfn._model.reports",
    "flowfn._model.outcome.StepEvent": "flowfn._model.reports",
    "flowfn._model.outcome.StepInfo": "flowfn._model.reports",
    "flowfn._worker.assignment.Aborted": "flowfn._lowlevel.stopping",
    "flowfn.agents._deep.subagents": "flowfn.agents._deep.create",
    "flowfn.agents.middleware._portable": "flowfn.agents.middleware._base",
    "flowfn.agents.middleware._portable.invoke": "flowfn.agents._steps",
}

# A stored graph or agent names its private parts too.
RENAMED = {
    "flowfn.agents._loop.Plan": "AgentPlan",
    "flowfn.graph._loop.Loop": "SuperstepLoop",
    "flowfn.graph._nodes._body": "NodeSteps",  # It is gone, but is in a part that loading drops.
    "flowfn.graph._plan.Plan": "GraphPlan",
}


@lru_cache(maxsize=1024)  # Each class in each pickle that is loaded comes here.
def present_name(module: str, name: str) -> str:
    """The module that has this class now."""
    package, _, inner = module.rpartition(".")
    found = _MOVED.get(f"{module}.{name}") or _MOVED.get(module)
    return found or (f"{_MOVED[package]}.{inner}" if package in _MOVED else module)
