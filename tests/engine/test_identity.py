import asyncio
import os
import threading
import time
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from uuid import UUID

import pytest
import trio
from sqlalchemy import create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import flowfn
from flowfn import FlowWarning, ReplayMismatch, current_step, interrupt, task
from tests.engine.support import Crash, together


@pytest.fixture
def upper(ran):
    @task
    def upper(text, suffix=""):
        ran.append(text)
        return text.upper() + suffix

    return upper


@pytest.fixture
def replayed(flow):
    """Call a function in a flow, pause, and return what it gives in replay."""

    def replayed(body):
        @flow
        def main():
            result = body()
            interrupt("go?")
            return result

        assert main.thread("t").run().status == "paused"
        return main.thread("t").resume(1).value

    return replayed


def test_branches_that_call_in_another_order_get_their_own_results(flow, upper, ran, on_loop):
    names = list("abc")

    async def branch(name):
        return name, await upper(await upper(name) + "x")

    @flow
    async def main():
        results = await together(*(partial(branch, name) for name in names))
        interrupt("go?")
        return dict(results)

    on_loop(main.thread("t").arun)
    names.reverse()
    assert on_loop(main.thread("t").aresume, 1).value == {"a": "AX", "b": "BX", "c": "CX"}
    assert len(ran) == 6


async def test_threads_of_ones_own_get_their_own_results(flow, upper, ran):
    @flow
    async def main():
        calls = [asyncio.to_thread(lambda name=name: upper(name).result()) for name in "abcd"]
        return await asyncio.gather(*calls), interrupt("go?")

    await main.thread("t").arun()
    assert (await main.thread("t").aresume(1)).value == (list("ABCD"), 1)
    assert len(ran) == 4


def test_steps_may_be_added_removed_and_moved(flow, upper, ran, caplog):
    @task
    def added():
        return "added"

    @flow
    def before():
        return [upper(name).result() for name in "abc"], interrupt("go?")

    @flow
    def after():
        return [added().result(), upper("c").result(), upper("a").result()], interrupt("go?")

    before.thread("t").run()
    assert after.thread("t").resume(1).value == (["added", "C", "A"], 1)
    assert ran == ["a", "b", "c"]
    (logged,) = caplog.messages
    assert "upper(text='b')" in logged


def test_equal_calls_are_separate_steps(replayed):
    tickets = iter(range(100))
    draw = task(lambda: next(tickets))
    assert replayed(lambda: [draw().result() for _ in range(3)]) == [0, 1, 2]


def test_equal_values_of_other_types_are_other_calls(replayed):
    values, show = [1, 1.0, True, "1", b"1", [1], (1,), {1}], task(lambda value: repr(value))

    def body():
        values.reverse()
        return [show(value).result() for value in values]

    assert replayed(body) == list(map(repr, values))


def test_the_way_an_argument_is_passed_does_not_matter(replayed, upper, ran):
    calls = [lambda: upper("a"), lambda: upper(suffix="", text="a")]
    assert replayed(lambda: calls.pop()().result()) == "A"
    assert ran == ["a"]


def test_a_partials_arguments_count(replayed):
    names = ["a", "b"]

    def body():
        names.reverse()
        return {name: task(partial(str.upper, name))().result() for name in names}

    assert replayed(body) == {"a": "A", "b": "B"}


@pytest.mark.parametrize("option", [{"key": lambda name, at: name}, {"ignore": ["at"]}])
def test_an_argument_can_be_left_out_of_the_identity(replayed, ran, option):
    @task(**option)
    def send(name, at):
        ran.append(name)
        return name

    assert replayed(lambda: send("a", time.perf_counter()).result()) == "a"
    assert ran == ["a"]


@dataclass
class Order:
    id: int
    loaded_at: float

    def __flowfn_key__(self):
        return self.id


def test_an_objects_own_key_identifies_it(replayed, ran):
    ids = [1, 2]

    @task
    def ship(orders):
        ran.append(orders[0].id)
        return orders[0].id

    def body():
        ids.reverse()
        return [ship([Order(id, time.perf_counter())]).result() for id in ids]

    assert replayed(body) == [1, 2]
    assert ran == [2, 1]


@pytest.mark.parametrize(
    ("draw", "kind"), [(flowfn.now, datetime), (flowfn.uuid, UUID), (flowfn.random, float)]
)
def test_the_clock_and_chance_are_recorded(replayed, ran, draw, kind):
    replayed(lambda: ran.append((draw(), draw())))
    first, second = ran[0]
    assert ran[1] == ran[0]
    assert type(first) is kind
    assert first != second


async def draw_id():
    return flowfn.uuid()


async def draw_id_in_a_task(branch):
    return await task(draw_id, name=f"branch {branch}")()


@pytest.mark.parametrize(
    ("run", "branches"),
    [
        (lambda main: asyncio.run(main()), [draw_id] * 4),
        (trio.run, [partial(draw_id_in_a_task, number) for number in range(4)]),
    ],
    ids=["asyncio", "trio"],
)
def test_branches_keep_the_uuids_that_they_begin_with(flow, ran, run, branches):
    @flow
    async def main():
        ran.append(await together(*branches))
        interrupt("go?")

    for _ in range(8):
        run(main.thread("t").arun)
    assert ran == [ran[0]] * 8


def test_equal_calls_at_the_start_of_trio_branches_warn(flow):
    """trio starts the branches of a group in a random order."""

    @flow
    async def main():
        await together(draw_id, draw_id)

    with pytest.warns(FlowWarning, match="two branches make this same call"):
        trio.run(main.thread("t").arun)


def test_a_steps_id_survives_a_crash_and_differs_between_threads(flow, ran):
    @task
    def charge():
        ran.append(current_step().id)
        if len(ran) == 1:
            raise Crash

    @flow
    def main():
        charge().result()

    with pytest.raises(Crash):
        main.thread("t").run()
    main.thread("t").run()
    main.thread("other").run()
    assert ran[0] == ran[1] != ran[2]


def test_scandir_entries_count_by_their_path(replayed, ran, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)

    @task
    def read(entry):
        ran.append(entry.stat().st_size)
        return (tmp_path / entry.name).read_text()

    def body():
        entries = sorted(os.scandir(tmp_path), key=lambda entry: entry.name, reverse=bool(ran))
        return [read(entry).result() for entry in entries]

    assert replayed(body) == ["c", "b", "a"]
    assert len(ran) == 3


def test_open_files_count_by_their_path(replayed, tmp_path):
    names, read = ["a", "b"], task(lambda file: file.read())
    for name in names:
        (tmp_path / name).write_text(name)

    def text_of(name):
        with open(tmp_path / name) as file:
            return read(file).result()

    def body():
        names.reverse()
        return list(map(text_of, names))

    assert replayed(body) == ["a", "b"]


class Row:
    def __init__(self, id):
        self.id, self._session = id, threading.Lock()


def test_rows_count_by_their_state(replayed, ran):
    @task
    def mail(row):
        ran.append(row.id)
        return row.id

    assert replayed(lambda: [mail(Row(id)).result() for id in ran[::-1] or [1, 2, 3]]) == [3, 2, 1]
    assert ran == [1, 2, 3]


def test_another_row_among_several_is_a_mismatch(replayed):
    batches, mail = [[1, 9], [1, 2]], task(lambda row: row.id)
    with pytest.raises(ReplayMismatch, match=r"`row\.id`"):
        replayed(lambda: [mail(Row(id)).result() for id in batches.pop()])


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    mailed: Mapped[bool] = mapped_column(default=False)


def test_sqlalchemy_rows_that_a_task_updates_replay(replayed, ran):
    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        session.add_all([User(id=id) for id in (1, 2, 3)])

    @task(inline=True)
    def mail(session, user):
        ran.append(user.id)
        user.mailed = True
        session.commit()
        return user.id

    def body():
        with Session(engine) as session:
            query = select(User).order_by(User.id.desc() if ran else User.id)
            return [mail(session, user) for user in session.scalars(query).all()]

    assert replayed(body) == [3, 2, 1]
    assert ran == [1, 2, 3]
    engine.dispose()


class Client:
    def __init__(self):
        self.calls = 0

    def get(self, path):
        self.calls += 1
        return path


@pytest.mark.parametrize("is_fresh", [True, False])
def test_a_client_that_counts_its_calls_is_the_same_client(replayed, ran, is_fresh):
    kept = Client()

    @task
    def get(client, path):
        ran.append(path)
        return client.get(path)

    def body():
        client = Client() if is_fresh else kept
        return [get(client, path).result() for path in "ab"]

    with pytest.warns(FlowWarning, match=r"`client.calls`.*ignore=\['calls'\]") as caught:
        assert replayed(body) == ran == ["a", "b"]
    assert ["the task changed" in str(each.message) for each in caught] == (
        [True] if is_fresh else [True, False]
    )


def test_a_drifting_client_is_still_known_after_a_redo(flow, ran):
    client, both = Client(), threading.Barrier(2)

    @task
    def get(client, path):
        ran.append(path)
        if len(ran) <= 2:
            both.wait(10)
        return client.get(path)

    @flow
    def main():
        return [future.result() for future in (get(client, "a"), get(client, "b"))]

    thread = main.thread("t")
    with pytest.warns(FlowWarning, match="the task changed `client.calls`"):
        thread.run()
    thread.redo(thread.steps()[0])
    with pytest.warns(FlowWarning, match="`client.calls` is not what the run recorded"):
        assert thread.resume().value == ["a", "b"]
    assert ran[2:] == ["a"]


@pytest.mark.parametrize("decorate", [dataclass, lambda cls: cls], ids=["dataclass", "plain"])
def test_a_services_self_may_drift(flow, ran, decorate):
    @decorate
    class Service:
        sent: int = 0

        @task
        def send(self, text):
            self.sent += 1
            ran.append(text)
            return text

        @flow
        def main(self):
            return [self.send(text).result() for text in "ab"], interrupt("go?")

    service = Service()
    with pytest.warns(FlowWarning, match="the task changed `self.sent`"):
        service.main.thread("t").run()
    with pytest.warns(FlowWarning, match="`self.sent` is not what the run recorded"):
        assert service.main.thread("t").resume(1).value == (["a", "b"], 1)
    assert ran == ["a", "b"]


def test_a_flow_that_is_a_method_continues_with_run(flow, ran):
    class Service:
        def __init__(self):
            self.tries = 0

        @flow
        def main(self):
            self.tries += 1
            if self.tries == 1:
                raise ConnectionError
            return "done"

    service = Service()
    with pytest.raises(ConnectionError):
        service.main.thread("t").run()
    assert service.main.thread("t").run().value == "done"


def test_two_services_keep_their_own_results(replayed):
    class Shop:
        def __init__(self, region):
            self.region = region

        @task
        def price(self):
            return self.region

    shops = [Shop("eu"), Shop("us")]

    def body():
        shops.reverse()
        return [shop.price().result() for shop in shops]

    assert replayed(body) == ["eu", "us"]


def test_an_argument_changed_in_place_warns_and_does_not_replay(flow):
    @task
    def fill(basket):
        basket.append("egg")

    @flow
    def main():
        fill(basket := []).result()
        interrupt("go?")
        return basket

    with pytest.warns(FlowWarning, match="changed `basket` in place") as caught:
        main.thread("t").run()
    assert caught[0].filename == __file__
    with pytest.raises(ReplayMismatch, match="changed `basket` in place"):
        main.thread("t").resume(1)
    assert main.thread("t", on_mismatch="reuse").resume().value == []


def test_an_argument_that_is_changed_and_returned_replays(replayed):
    @task
    def fill(basket):
        basket.append(len(basket))
        return basket

    assert replayed(lambda: fill(fill([]).result()).result()) == [0, 1]


@dataclass
class Page:
    text: str
    links: list = field(default_factory=list)

    @cached_property
    def words(self):
        return self.text.split()


def test_a_cached_property_is_no_change_in_place(replayed):
    count = task(lambda page: len(page.words))
    assert replayed(lambda: count(Page("a b")).result()) == 2


def test_a_list_that_grows_between_calls_replays(replayed, ran):
    @task
    def reply(history):
        ran.append(len(history))
        return len(history)

    def body():
        history = []
        for _ in range(3):
            history.append(reply(history).result())
        return history

    assert replayed(body) == ran == [0, 1, 2]


def test_two_tasks_of_one_name_warn(flow):
    double, square = task(lambda n: n + n), task(lambda n: n * n)

    @flow
    def main():
        return double(3).result(), square(3).result()

    with pytest.warns(FlowWarning, match="name="):
        assert main.thread("t").run().value == (6, 9)


def test_tasks_that_close_over_a_loop_variable_warn(flow):
    @flow
    def main():
        for name in "ab":
            task(lambda: name)().result()  # noqa: B023

    with pytest.warns(FlowWarning, match="name="):
        main.thread("t").run()


def test_a_task_that_is_defined_anew_for_each_call_does_not_warn(replayed):
    def call():
        @task
        def one():
            return 1

        return one().result()

    assert replayed(lambda: [call(), call()]) == [1, 1]
