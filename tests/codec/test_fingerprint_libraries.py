import numpy as np
import pandas as pd
import pydantic
import pytest
import sqlalchemy as sa
from langchain_core.messages import AIMessage, HumanMessage
from sqlalchemy import orm

from flowfn._codec.codec import Codec
from flowfn._codec.format1.fingerprint import fingerprint

PADDED = np.dtype([("a", "i1"), ("b", "f8")], align=True)
DAYS = pd.date_range("2026-01-01", periods=2)
SAMPLES = [
    np.arange(6),
    np.arange(6).reshape(2, 3),
    np.arange(6).reshape(3, 2).T,
    np.arange(6.0),
    np.arange(7, dtype=">i4"),
    np.zeros((0, 2)),
    np.array(1),
    np.int64(1),
    np.float64(1),
    np.array([1], np.longdouble),
    np.array(["a", "bc"]),
    np.array([{"a": 1}, None]),
    np.array(["2026-01-01"], "datetime64[D]"),
    np.array([(1, 2.0)], PADDED),
    np.array([(1, 2.0)], PADDED).view(np.recarray),
    np.ma.array([1, 2], mask=[0, 1]),
    np.ma.array([1, 2], mask=[1, 0]),
    pd.DataFrame({"a": [1, 2], "b": ["x", None]}),
    pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}),
    pd.DataFrame({"a": [1, 2], "c": ["x", "y"]}),
    pd.DataFrame({"a": [[1], {"b": 2}]}, index=DAYS),
    pd.Series([1, 2]),
    pd.Series([1, 2], name="n"),
    pd.Series([1, 2], index=[1, 0]),
    pd.Series([1, 2], index=[0.0, 1.0]),
    pd.Series([1, 2], index=pd.RangeIndex(2, name="n")),
    pd.Series(["a", None], dtype="string"),
    pd.Series(["a", "<NA>"], dtype="string"),
    pd.Series([1, 2], index=pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])),
    pd.Series([1, None], dtype="Int64"),
    pd.Series(["a", "b"], dtype="category"),
    pd.Series(["b", "a"], dtype="category"),
    pd.Series(DAYS),
    pd.Series(DAYS.tz_localize("UTC")),
    pd.Series(DAYS.to_period("D")),
    pd.cut([1, 5], 2),
    pd.CategoricalIndex(["a"]),
    DAYS.tz_localize("UTC"),
    pd.Timestamp(1),
    pd.Timestamp(2),
    pd.Timedelta(1),
    pd.Timedelta(2),
    pd.NaT,
    pd.NA,
    pydantic.AnyUrl("https://example.com/a"),
    pydantic.AnyUrl("https://example.com/b"),
    pydantic.RootModel[int](1),
    HumanMessage("hi"),
    AIMessage("hi"),
    AIMessage("hi", tool_calls=[{"name": "f", "args": {}, "id": "1"}]),
]


class Base(orm.DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    name = orm.mapped_column(sa.String)
    boss_id = orm.mapped_column(sa.ForeignKey("users.id"))
    staff = orm.relationship("User")


@pytest.fixture
def database():
    engine = sa.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as database:
        database.add_all([User(id=1, name="a"), User(id=2, name="a", boss_id=1)])
        database.commit()
        yield database
    engine.dispose()


def refuse(obj, type_name, state):
    raise AssertionError(f"{type_name} was not taken for data")


def test_all_are_data_and_all_differ():
    assert len({fingerprint(sample, refuse) for sample in SAMPLES}) == len(SAMPLES)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: type(sample).__name__)
def test_a_loaded_copy_has_the_same_fingerprint(sample):
    codec = Codec()
    assert fingerprint(codec.load(codec.dump(sample))) == fingerprint(sample)


def test_layout_in_memory_does_not_count():
    grid = np.arange(12).reshape(3, 4)
    assert fingerprint(np.asfortranarray(grid)) == fingerprint(grid)
    assert fingerprint(grid[:, ::2]) == fingerprint(grid[:, ::2].copy())
    grown = pd.DataFrame({"a": [1]})
    grown["b"] = [2]
    assert fingerprint(grown) == fingerprint(pd.DataFrame({"a": [1], "b": [2]}, index=[0]))


def test_a_message_counts_without_its_id():
    assert fingerprint(AIMessage("hi", id="1")) == fingerprint(AIMessage("hi", id="2"))


def test_a_saved_row_is_the_same_whether_loaded_or_expired(database):
    first, second = database.get(User, 1), database.get(User, 2)
    before = fingerprint(first)
    assert first.staff == [second]
    assert fingerprint(first) == before
    database.commit()
    assert fingerprint(first) == before != fingerprint(second)
    assert "name" not in vars(first)  # no query was made


def test_an_unsaved_row_counts_by_its_columns():
    used = User(name="a")
    assert (used.id, used.staff) == (None, [])
    assert fingerprint(used) == fingerprint(User(name="a")) != fingerprint(User(name="b"))


def test_result_rows_count_by_content(database):
    query = sa.select(User.id, User.name)
    rows, again = database.execute(query).all(), database.execute(query).all()
    assert fingerprint(rows, refuse) == fingerprint(again)
    assert fingerprint(rows[0]) != fingerprint(rows[1])
    assert fingerprint(rows[0]._mapping, refuse) != fingerprint(rows[1]._mapping)
