"""Views of an ORM's rows, and of its queries by their text and parameters. None runs a query."""

from __future__ import annotations

import sys
from typing import Any
from weakref import WeakKeyDictionary

from flowfn._codec.classes import is_a
from flowfn._codec.identity.entries import Row


def _django_key(row: Any) -> object:
    if row._state.adding or row.pk is None:
        return None
    return {"database": row._state.db, "table": row._meta.db_table, "pk": row.pk}


def _django_columns(row: Any) -> dict[str, object]:
    """Its fields and its query's annotations. A deferred field is not yet in its `__dict__`."""
    fields = {field.attname for field in row._meta.concrete_fields}
    return {
        # Reading a file field wraps the name that it held.
        name: value.name if is_a(value, "django.FieldFile") else value
        for name, value in sorted(vars(row).items())
        if name in fields or not (name.startswith("_") or hasattr(type(row), name))
    }


# By a row's `_state`, as two rows with one primary key are equal.
_saves: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def _count_django_saves(row: Any) -> int:
    if not _saves:  # To connect again changes nothing.
        sys.modules["django.db.models.signals"].post_save.connect(_note_django_save)
    return _saves.setdefault(row._state, 0)


def _note_django_save(instance: Any = None, **_: object) -> None:
    if (state := getattr(instance, "_state", None)) is not None and state in _saves:
        _saves[state] += 1


DJANGO_ROW = Row(_django_key, _django_columns, lambda row: False, count_saves=_count_django_saves)


def _sqlalchemy_key(row: Any) -> object:
    state = row._sa_instance_state
    if state.identity is None:
        return None
    table = state.mapper.local_table
    name = getattr(table, "fullname", None) or state.class_.__name__  # It may be mapped to a join.
    return {"database": state.identity_token, "table": name, "pk": tuple(state.identity)}


def _sqlalchemy_columns(row: Any) -> dict[str, object]:
    state, held = row._sa_instance_state, vars(row)
    names = [column.key for column in state.mapper.column_attrs if column.key in held]
    if state.identity is None:
        # It has no foreign keys yet, so only the related objects say what it belongs to.
        names += [link.key for link in state.mapper.relationships if held.get(link.key)]
    return {name: held[name] for name in sorted(names)}


def _sqlalchemy_is_dirty(row: Any) -> bool:
    state = row._sa_instance_state
    return any(state.attrs[name].history.has_changes() for name in list(state.committed_state))


_SQLALCHEMY = Row(
    _sqlalchemy_key,
    _sqlalchemy_columns,
    is_attached=lambda row: row._sa_instance_state.session is not None,
    is_dirty=_sqlalchemy_is_dirty,
)


def sqlalchemy_row(value: object) -> Row | None:
    """The entry of a mapped object. One that was made before its class was mapped is no row."""
    return _SQLALCHEMY if "_sa_instance_state" in getattr(value, "__dict__", ()) else None


def statement(query: Any) -> object:
    compiled = query.compile()
    return {"sql": str(compiled), "parameters": dict(compiled.params or {})}


def query_set(rows: Any) -> object:
    query = rows.query.chain()  # Compiling changes a query.
    query.select_for_update = False  # It would refuse to compile outside a transaction.
    try:
        sql, parameters = query.get_compiler(rows.db).as_sql()
    except sys.modules["django.core.exceptions"].EmptyResultSet:
        sql, parameters = None, ()
    return {
        "database": rows.db,
        "table": rows.model._meta.db_table,
        "sql": sql,
        "parameters": list(parameters),
        "yields": rows._iterable_class.__name__,
    }


def raw_query_set(rows: Any) -> object:
    return {"database": rows.db, "sql": rows.raw_query, "parameters": rows.params}
