"""Read the code that a running body has yet to execute, to tell whether it may still make a call.

It answers "may" whenever it cannot tell, and runs none of the code that it looks at.
"""

from __future__ import annotations

import ast
import dis
import gc
import linecache
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType

from flowfn._engine.step import Spec

_MOST_OBJECTS = 20_000
# A function that names one of these may have started a branch, whose code is not on the stack.
_BRANCHING = {"Thread", "create_task", "ensure_future", "gather", "map", "start_soon", "submit"}
# These lead to code that cannot be found by its name. "import" stands for the statement.
_UNFOLLOWED = {"eval", "exec", "globals", "import", "import_module"}


def may_call(frames: Sequence[FrameType], step_name: str) -> bool:
    """Whether what is left of these frames can lead to a step of this name, in the same scope."""
    word = step_name.rpartition(".")[2]
    found: list[object] = []
    for frame in frames:
        names = _names_ahead(frame)
        if _may_be(word, names) or not _BRANCHING.isdisjoint(frame.f_code.co_names):
            return True
        found += _named(names, frame.f_locals, frame.f_globals)
    seen: dict[int, object] = {}
    while found:
        each = found.pop()
        if id(each) in seen:
            continue
        seen[id(each)] = each
        if len(seen) + len(found) > _MOST_OBJECTS or _mentions(each, step_name, word):
            return True
        found += _parts(each)
    return False


def _mentions(obj: object, step_name: str, word: str) -> bool:
    if type(obj) is Spec:
        return obj.name == step_name
    if type(obj) is FunctionType:
        return obj.__name__ == word if _is_library(obj) else _may_be(word, _names(obj.__code__))
    return type(obj) is CodeType and _may_be(word, _names(obj))


def _may_be(word: str, names: set[str]) -> bool:
    return word in names or not _UNFOLLOWED.isdisjoint(names)


def _parts(obj: object) -> Iterable[object]:
    """What using an object may call. The body of a task has a scope of its own, so it is left."""
    kind = type(obj)
    if kind is Spec or issubclass(kind, ModuleType):
        return ()
    if type(obj) is FunctionType:
        named = () if _is_library(obj) else _named(_names(obj.__code__), obj.__globals__)
        return [*named, obj.__closure__, obj.__defaults__, obj.__kwdefaults__]
    if issubclass(kind, type) and _is_library(obj):
        return ()
    if _package(kind) == "flowfn":
        # A task holds its spec, and a flow holds a program that does.
        held = [*getattr(obj, "__dict__", {}).values()]
        specs = [getattr(each, "spec", each) for each in held if _package(type(each)) == "flowfn"]
        return [spec for spec in specs if type(spec) is Spec]
    return gc.get_referents(obj)


def _named(names: set[str], *namespaces: Mapping[str, object]) -> Iterator[object]:
    """What these names stand for, also as attributes of the modules among them."""
    pending, modules = list(namespaces), set()
    while pending:
        namespace = pending.pop()
        for each in [namespace[name] for name in names if name in namespace]:
            if not issubclass(type(each), ModuleType):
                yield each
            elif id(each) not in modules:
                modules.add(id(each))
                pending.append(vars(each))


def _package(definition: object) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def _is_library(definition: object) -> bool:
    """Whether a function or class is ours or Python's. A wrapper goes by where it was written."""
    package = _package(definition)
    if type(definition) is FunctionType:
        package = str(definition.__globals__.get("__name__")).partition(".")[0]
    return package == "flowfn" or (package in sys.stdlib_module_names and package != "__main__")


def _names(code: CodeType) -> set[str]:
    names = {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars}
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        names.add("import")
    return names.union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


# The statements that are left


def _names_ahead(frame: FrameType) -> set[str]:
    code = frame.f_code
    source = "".join(linecache.getlines(code.co_filename, frame.f_globals))
    body = _functions(source).get((code.co_name, code.co_firstlineno))
    if body is None or not _holds(body, frame.f_lineno):
        return _names(code)
    names = set()
    for node in (node for part in _ahead(body, frame.f_lineno)[0] for node in ast.walk(part)):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.alias):
            names.add("import")
    return names


@lru_cache(maxsize=8)
def _functions(source: str) -> dict[tuple[str, int], list[ast.stmt]]:
    """The bodies of a file's functions, by their names and first lines."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # The file was edited after it was imported.
        return {}
    return {
        (node.name, min(each.lineno for each in (node, *node.decorator_list))): node.body
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }


def _holds(block: Sequence[ast.stmt], line: int) -> bool:
    return any(each.lineno <= line <= (each.end_lineno or line) for each in block)


def _ahead(block: Sequence[ast.stmt], line: int) -> tuple[list[ast.AST], bool]:
    """What may run in a block from this line on, and whether the function surely ends with it."""
    at = next(place for place, each in enumerate(block) if _holds([each], line))
    left, ends = _ahead_within(block[at], line)
    for statement in block[at + 1 :]:
        if ends:
            break
        left.append(statement)
        ends = isinstance(statement, ast.Return | ast.Raise)
    return left, ends


def _ahead_within(statement: ast.stmt, line: int) -> tuple[list[ast.AST], bool]:
    if isinstance(statement, ast.If):
        for block in (statement.body, statement.orelse):
            if _holds(block, line) and line > (statement.test.end_lineno or line):
                return _ahead(block, line)
    elif isinstance(statement, ast.With | ast.AsyncWith) and _holds(statement.body, line):
        return [*statement.items, *_ahead(statement.body, line)[0]], False
    elif isinstance(statement, ast.Try) and _holds(statement.body, line):
        after = [*statement.handlers, *statement.orelse, *statement.finalbody]
        return [*_ahead(statement.body, line)[0], *after], False
    return [statement], isinstance(statement, ast.Return | ast.Raise)  # A loop counts whole.
