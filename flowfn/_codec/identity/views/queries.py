"""Views of queries: their text and their parameters. None of them runs the query."""

from __future__ import annotations

import sys
from typing import Any

from flowfn._codec.identity.entries import Data


def _sqlalchemy(statement: Any) -> object:
    compiled = statement.compile()
    return {"sql": str(compiled), "parameters": dict(compiled.params or {})}


def _django(rows: Any) -> object:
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


def _django_raw(rows: Any) -> object:
    return {"database": rows.db, "sql": rows.raw_query, "parameters": rows.params}


SQLALCHEMY = Data(_sqlalchemy, is_cacheable=False)
SQLALCHEMY_QUERY = Data(lambda query: _sqlalchemy(query.statement), is_cacheable=False)
DJANGO = Data(_django, is_cacheable=False)
DJANGO_MANAGER = Data(lambda manager: _django(manager.get_queryset()), is_cacheable=False)
DJANGO_RAW = Data(_django_raw, is_cacheable=False)
