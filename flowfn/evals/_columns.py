"""What the columns of a file, or the keys of a flat dict, stand for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple

from flowfn._api.parameters import Misfit
from flowfn._codec.answers.type_schema import Member
from flowfn.evals._takes import Takes

Role = Literal["input", "inputs", "expected", "id", "metadata", "note"]
"""An `input` is one of the inputs, and a `note` is one entry of the metadata."""

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("inputs", "input"), "inputs"),
    **dict.fromkeys(("expected", "expectedoutput", "referenceoutputs", "outputs"), "expected"),
    **dict.fromkeys(("id", "caseid"), "id"),
    "metadata": "metadata",
}


class Column(NamedTuple):
    role: Role
    name: str
    hint: Any = Any
    required: bool = False


def _folded(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", name).casefold()


def known_names(takes: Takes) -> set[str]:
    return {*_ROLES, *map(_folded, [*takes.parameters, *(takes.fields or ())])}


def count_known(heads: Sequence[str], known: set[str]) -> int:
    return len(known.intersection(map(_folded, heads)))


def columns_of(heads: Sequence[str], takes: Takes) -> list[Column]:
    """Letter case, spaces, hyphens and underscores in a name do not count."""
    members, is_open = _members(set(map(_folded, heads)), takes)
    spelled = {_folded(name): name for name in members}
    columns = []
    for head in heads:
        if (name := head if head in members else spelled.get(_folded(head))) is not None:
            columns.append(Column("input", name, members[name].hint, members[name].required))
        elif role := _ROLES.get(_folded(head)):
            hint = {"id": str, "expected": takes.returns, "metadata": dict}.get(role, takes.first)
            columns.append(Column(role, role, hint, required=role == "inputs"))
        else:
            columns.append(Column("input" if is_open else "note", head))
    _check(heads, columns, members)
    return columns


def _members(heads: set[str], takes: Takes) -> tuple[dict[str, Member], bool]:
    """The inputs that columns may stand for, and whether any other column is an input too."""
    parameters = list(map(_folded, takes.parameters))
    fields = set(map(_folded, takes.fields or ()))
    whole = {name for name in heads - fields if _ROLES.get(name) == "inputs"}
    if whole and (len(parameters) < 2 or not whole.intersection(parameters)):
        return {}, False
    if takes.fields is None or parameters[0] in heads - fields:
        return takes.parameters, takes.takes_any_name
    return takes.fields, not takes.fields


def _check(heads: Sequence[str], columns: Sequence[Column], members: dict[str, Member]) -> None:
    seen: dict[tuple[str, str], str] = {}
    for head, column in zip(heads, columns, strict=True):
        if (key := (column.role, column.name)) in seen:
            raise Misfit(f"{seen[key]!r} and {head!r} both stand for `{column.name}`. Keep one.")
        seen[key] = head
    missing = [name for name in members if ("input", name) not in seen]
    # A slip of the pen must not turn an input into a note, and leave the flow its default.
    meant = missing + ["expected"] * (("expected", "expected") not in seen)
    for role, name, *_ in columns:
        if role == "note" and (near := get_close_matches(name.lower(), meant, 1, 0.8)):
            raise Misfit(f"{name!r} is not known, but is much like `{near[0]}`. Rename it.")
    needed = [name for name in missing if members[name].required]
    if not any(role in ("input", "inputs") for role, _ in seen):
        needed = needed or missing
    if needed:
        found = ", ".join(map(repr, heads[:12]))
        raise Misfit(f"The flow takes `{'`, `'.join(needed)}`, but the names here are {found}.")
