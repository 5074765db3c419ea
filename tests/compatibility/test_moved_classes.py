"""Public classes that a stored value names by the module which they had before."""

import pytest

import flowfn
from flowfn._codec import pickling

OLD_MODULES = {
    "EmptyInputError": "flowfn._adapter.command",
    "GraphOutput": "flowfn._adapter.flow",
    **dict.fromkeys(["Doubt", "RunEvent", "StepEvent", "StepInfo"], "flowfn._model.outcome"),
}


@pytest.mark.parametrize("name", OLD_MODULES)
def test_a_class_loads_from_its_old_module(name):
    stored = f"c{OLD_MODULES[name]}\n{name}\n.".encode()
    assert pickling.loads(stored) is getattr(flowfn, name)
