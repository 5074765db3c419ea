"""The objects of libraries are changed in place on replay."""

import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest
import sqlalchemy as sa
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import SGDClassifier
from sklearn.neural_network import MLPClassifier
from sqlalchemy import orm

from tests.codec.test_changes import JSON, PICKLE, Plain, put_back, record, replayed


@pytest.mark.parametrize("codec", [PICKLE, JSON])
def test_an_array_and_its_views(codec):
    def change(x):
        x[3, 5] = np.nan

    first, fresh = np.zeros((100, 100), order="F"), np.zeros((100, 100), order="F")
    view = fresh[3]
    put_back(delta := record(first, change, codec), fresh, codec)
    assert np.isnan(view[5]) and np.isnan(fresh).sum() == 1 and len(delta.data) < 400


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: np.arange(6), lambda x: x.resize((3, 3), refcheck=False)),
        (lambda: np.zeros(2, "i4,U3"), lambda x: x.__setitem__(1, (1, "abc"))),
        (lambda: np.array([[], None], object), lambda x: (x[0].append(1), x.put(1, "a"))),
        (lambda: np.ma.array([1, 2]), lambda x: x.__setitem__(0, np.ma.masked)),
    ],
)
def test_other_arrays(make, change):
    first, fresh = replayed(make, change)
    assert first.tolist() == fresh.tolist() != make().tolist()


@pytest.mark.parametrize("codec", [PICKLE, JSON])
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_generators(make, codec):
    first, fresh = replayed(lambda: make(1), lambda x: float(x.normal()), codec)
    assert first.normal() == fresh.normal() != make(1).normal()


def frame():
    return pd.DataFrame({"n": range(2000), "x": np.nan, "name": "a", "tags": None})


@pytest.mark.parametrize(
    ("change", "limit"),
    [
        (lambda x: x.loc.__setitem__((5, "x"), 1.5), 1500),
        (lambda x: x.loc.__setitem__((5, "name"), "b"), 1500),
        (lambda x: x.at.__setitem__((5, "tags"), "b"), 1500),
        (lambda x: x.loc.__setitem__(2000, [1, 2.0, "b", "c"]), 2500),
        (lambda x: x.__setitem__("even", x.n % 2 == 0), 4000),
        (lambda x: x.pop("x").size, 10**6),
        (lambda x: setattr(x, "index", x.index[::-1]), 10**6),
        (lambda x: x.attrs.update(unit="m"), 10**6),
    ],
)
def test_a_frame(change, limit):
    first, fresh = frame(), frame()
    put_back(delta := record(first, change), fresh)
    pd.testing.assert_frame_equal(first, fresh)
    assert first.attrs == fresh.attrs and len(delta.data) < limit
    assert record(fresh, len).data is None


def test_other_frames():
    first, fresh = replayed(lambda: pd.Series([1, 2], name="n"), lambda x: x.__setitem__(2, 3))
    pd.testing.assert_series_equal(first, fresh)
    _, fresh = replayed(lambda: pd.DataFrame({"a": [[]]}), lambda x: x.a[0].append(1))
    assert fresh.a[0] == [1]
    _, fresh = replayed(pd.DataFrame, lambda x: x.__setitem__("a", [1, 2]))
    assert fresh.a.tolist() == [1, 2]
    _, fresh = replayed(lambda: pl.DataFrame({"a": [1]}), lambda x: x.extend(x.clone()))
    assert fresh["a"].to_list() == [1, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: SGDClassifier("log_loss", random_state=0),
        lambda: MLPClassifier((3,), random_state=0),
        lambda: RandomForestClassifier(2, random_state=0),
    ],
)
def test_an_estimator_goes_on_learning_as_if_undisturbed(make):
    def learn(model, seed):
        x = np.random.default_rng(seed).normal(size=(20, 3))
        if hasattr(model, "partial_fit"):
            return model.partial_fit(x, x[:, 0] > 0, classes=[False, True])
        return model.fit(x, x[:, 0] > 0)

    first, fresh = make(), make()
    for seed in range(3):
        assert put_back(record(first, lambda x, seed=seed: learn(x, seed)), fresh).result is fresh
    assert (
        learn(first, 9).predict_proba(np.eye(3)) == learn(fresh, 9).predict_proba(np.eye(3))
    ).all()


class Order(pydantic.BaseModel, validate_assignment=True, extra="allow"):
    total: int = 0
    lines: list[str] = []
    _seen: int = 0


def test_a_pydantic_model():
    def change(x):
        x.total, x.note, x._seen = 3, "rush", 1
        x.lines.append("tea")

    first, fresh = replayed(Order, change)
    assert first == fresh and fresh.model_fields_set == {"total", "note"} and fresh._seen == 1


class Base(orm.DeclarativeBase):
    pass


class Bill(Base):
    __tablename__ = "bill"
    id = sa.Column(sa.Integer, primary_key=True)
    paid = sa.Column(sa.Integer, default=0)


def test_a_row_is_changed_so_that_its_session_saves_it():
    Base.metadata.create_all(engine := sa.create_engine("sqlite://"))
    with orm.Session(engine) as db:
        db.add(Bill(id=1))
        db.commit()
        delta = record(Plain(db=db, bill=db.get(Bill, 1)), lambda x: setattr(x.bill, "paid", 1))
    with orm.Session(engine) as db:
        put_back(delta, fresh := Plain(db=db, bill=db.get(Bill, 1)))
        fresh.db.commit()
        assert db.scalar(sa.select(Bill.paid)) == 1
    engine.dispose()
