"""The rows and queries of ORMs, which are read without running a query."""

import pickle

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from flowfn._codec.identity.table import entry_of
from tests.libraries.table_views import in_new_process, is_cacheable, view


class Base(orm.DeclarativeBase):
    pass


class Bill(Base):
    __tablename__ = "bills"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    total: orm.Mapped[int]


class Note(orm.MappedAsDataclass, Base):
    __tablename__ = "notes"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    total: orm.Mapped[int]


@pytest.fixture
def session():
    engine = sa.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.ran = []
        sa.event.listen(engine, "before_cursor_execute", lambda *given: session.ran.append(given))
        yield session
    engine.dispose()


@pytest.mark.parametrize("cls", [Bill, Note])
def test_a_mapped_object_keeps_its_key_when_expired_or_detached(session, cls):
    row = cls(id=1, total=10)
    entry = entry_of(row)
    assert entry.key(row) is None and entry.columns(row) == {"id": 1, "total": 10}
    session.add(row)
    session.commit()
    session.ran.clear()
    key = {"database": None, "table": cls.__tablename__, "pk": (1,)}
    assert entry.key(row) == key and entry.columns(row) == {}
    assert entry.is_attached(row) and not entry.is_dirty(row)
    row.total = 11
    assert entry.is_dirty(row) and entry.columns(row) == {"total": 11}
    session.expunge(row)
    assert entry.key(row) == entry.key(pickle.loads(pickle.dumps(row))) == key
    assert not entry.is_attached(row) and not session.ran


def test_a_query_is_not_run_and_flushes_nothing(session):
    session.add(Bill(id=1, total=10))
    one, same, other = (session.query(Bill).filter(Bill.total > n) for n in (1, 1, 2))
    assert view(one) == view(same) != view(other)
    assert view(Bill.id) != view(Bill.total) and view(Bill.__table__) != view(Note.__table__)
    assert not session.ran and not is_cacheable(one) and not is_cacheable(sa.select(Bill))
    before = view(one)
    assert len(one.all()) == 1 and view(one) == before


def test_django():
    """Its settings hold for a whole process."""
    in_new_process("import tests.libraries.table_django")
