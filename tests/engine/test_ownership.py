"""The rules of the engine's structure, checked over its source."""

import ast
from pathlib import Path

import pytest

import flowfn
from flowfn import entrypoint, task
from flowfn._engine import attempt, scope, step

PACKAGE = Path(flowfn.__file__).parent
MACHINES = {"Step": "step.py", "Scope": "scope.py", "Attempt": "attempt.py"}
MUTATORS = {"add", "append", "clear", "extend", "pop", "remove", "setdefault", "update"}
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def writes(tree):
    """The attributes that are assigned to, and those whose contents are changed."""
    for node in ast.walk(tree):
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if isinstance(node, ast.Attribute) and is_stored:
            yield node
        elif is_stored or (isinstance(node, ast.Attribute) and node.attr in MUTATORS):
            is_container = getattr(getattr(node, "value", None), "attr", "writer") != "writer"
            if is_container:
                yield node.value


def is_own(node):
    return isinstance(node.value, ast.Name) and node.value.id == "self"


def fields_of(name):
    tree = SOURCES[f"_engine/{MACHINES[name]}"]
    [cls] = [node for node in tree.body if getattr(node, "name", "") == name]
    return {node.attr for node in writes(cls) if is_own(node)}


def foreign_writes(tree):
    fields = set().union(*map(fields_of, MACHINES))
    return [ast.unparse(node) for node in writes(tree) if node.attr in fields and not is_own(node)]


def test_only_their_own_methods_write_the_fields_of_steps_scopes_and_attempts():
    # The packages above these never get hold of one, which the import contracts see to.
    below = ("_engine/", "_hosts/", "_runs/", "_lowlevel/")
    found = {
        (file, write)
        for file, tree in SOURCES.items()
        if file.startswith(below)
        for write in foreign_writes(tree)
    }
    # These have fields of the same names, and are other things.
    others = ("run.", "ask.wait.", "wait.", "pending.", "started.", "cut_short.", "known.")
    assert {(file, write) for file, write in found if not write.startswith(others)} == set()


@pytest.mark.parametrize(
    "line", ["x.state = 1", "a, x.y.phase = z", "x.tries += 1", "x.held[a] = 1", "x.asks.append(1)"]
)
def test_a_foreign_write_is_noticed(line):
    assert foreign_writes(ast.parse(line))


def test_only_the_engine_takes_the_attempts_lock():
    takers = {
        file.partition("/")[0]
        for file, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node).endswith("attempt.lock")
    }
    assert takers == {"_engine"}


@pytest.mark.parametrize(
    "table", [step.TRANSITIONS, scope.PHASES, scope.COURSES, attempt.STAGES, attempt.HEALTHS]
)
def test_a_table_has_every_state_and_reaches_each_from_the_first(table):
    first, *rest = type(next(iter(table)))
    assert list(table) == [first, *rest]
    assert set().union(*table.values()) == set(rest)


def test_a_move_that_is_not_in_the_table_is_refused():
    @entrypoint()
    def flow():
        future = task(lambda: 1, name="one")()
        future.result()
        with pytest.raises(AssertionError, match="cannot go from"):
            future._step.move(step.RUNNING)
        return future._step.state

    assert flow() is step.SETTLED
