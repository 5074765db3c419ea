"""How the table is searched, and what `identify` adds to it."""

import gc
import pickle
import threading
import weakref

import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier

from flowfn import UsageError, identify
from flowfn._codec.identity.entries import Ignoring
from flowfn._codec.identity.table import entry_of, is_handle
from tests.libraries.table_views import in_new_process, view


def test_a_key_holds_for_subclasses_that_were_already_seen():
    class Account:
        number = 7

    class Savings(Account):
        pass

    assert entry_of(Savings()) is None
    identify(Account, lambda account: account.number)
    assert view(Savings()) == 7
    identify(Savings, lambda account: "nearer")
    assert (view(Account()), view(Savings())) == (7, "nearer")


def test_what_the_user_says_overrides_the_table():
    class Job(threading.Thread):
        pass

    class Keyed(threading.Thread):
        def __flowfn_key__(self):
            return 1

    assert is_handle(Job()) and entry_of(Keyed()) is None
    identify(Job, lambda job: job.name)
    assert view(Job(name="a")) == "a" and is_handle(threading.Thread())


def test_ignored_names_add_up_and_one_needs_no_list():
    class Words(TfidfVectorizer):
        pass

    identify(Words, ignore="started_at")
    assert entry_of(Words()) == Ignoring(entry_of(TfidfVectorizer()).names | {"started_at"})


@pytest.mark.parametrize(
    "make",
    [
        lambda: KNeighborsClassifier(1, algorithm="kd_tree"),
        lambda: GridSearchCV(Ridge(), {"alpha": [1, 2]}, cv=2),
    ],
)
def test_what_counts_of_an_estimator_is_the_same_for_equal_fits_and_after_use(make):
    def counted(model):
        ignored = entry_of(model).names
        return {
            name: pickle.dumps(held) for name, held in vars(model).items() if name not in ignored
        }

    rows, labels = [[0], [1], [2], [3]], [0, 1, 0, 1]
    used, fresh = (make().fit(rows, labels) for _ in range(2))
    used.predict(rows)
    assert counted(used) == counted(fresh) != counted(make().fit(rows, labels[::-1]))


class Plain:
    pass


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((Plain,), {}, "either a key"),
        ((Plain, id), {"ignore": ["a"]}, "either a key"),
        ((Plain(), id), {}, "takes a class"),
        ((dict, len), {}, "every dict"),
        ((Plain, "id"), {}, "must be a function"),
        ((Plain,), {"ignore": [1]}, "names of attributes"),
        ((Plain,), {"ignore": 1}, "names of attributes"),
    ],
)
def test_bad_use_is_refused(arguments, options, message):
    with pytest.raises(UsageError, match=message):
        identify(*arguments, **options)
    assert entry_of(Plain()) is None


def test_no_class_is_kept_alive():
    class Job(threading.Thread):
        def __init__(self, region):
            super().__init__()
            self.region = region

    class Account:
        pass

    identify(Account, ignore=["a"])
    assert is_handle(Job("east")) and entry_of(Account())
    classes = [weakref.ref(Job), weakref.ref(Account)]
    del Job, Account
    gc.collect()
    assert [cls() for cls in classes] == [None, None]


def test_the_table_imports_no_library():
    code = """
import sys
from flowfn._codec.identity.table import entry_of
before = set(sys.modules)
entry_of(object())
print({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert in_new_process(code) in ("set()", "{'flowfn'}")
