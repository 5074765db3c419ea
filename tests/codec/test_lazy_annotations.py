"""From Python 3.14, an annotation without quotes may name what is defined later, or never."""

import dataclasses
import inspect
import operator
import sys
import typing
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict

import pytest

from flowfn import Command, InMemorySaver, PickleSerializer, entrypoint, interrupt, task
from flowfn._cli.values import read_arguments
from flowfn.graph import START, StateGraph

if TYPE_CHECKING:
    from decimal import Decimal as Never

pytestmark = pytest.mark.only_if(sys.version_info >= (3, 14))
# ruff: noqa: F821, F841 (it reads this file as Python 3.10 would)


def test_tasks_and_flows():
    @task(changes=["log"])
    def add(log: list[Never], order: Later) -> Never:
        log.append(order.n)

    @task
    async def double(n: Never) -> Later:
        return Later(2 * n)

    @entrypoint(checkpointer=InMemorySaver())
    async def flow(n: Never, *, previous: Never | None = None) -> Later:
        log = []
        await add(log, await double(n))
        return log, interrupt("which?", response_schema=Later).rest.n

    @dataclasses.dataclass
    class Later:
        n: int
        rest: Later | None = None

    flow.thread("t").run(1)
    assert flow.thread("t").resume({"n": 1, "rest": {"n": 3}}).value == ([2], 3)
    assert inspect.iscoroutinefunction(flow)


def test_a_task_shows_its_functions_annotations():
    @task
    def size(order: Later) -> int: ...

    class Later: ...

    assert typing.get_type_hints(size) == {"order": Later, "return": int}


def test_the_command_line():
    def flow(a: Never, b: list[Later], c: str) -> Never: ...

    Later = float
    assert repr(read_arguments(flow, 0, ["1", "[2]", "3"])) == "((1, [2.0], '3'), {})"


def test_graphs():
    def merge(left: Never, right: Never):
        return operator.add(left, right)

    class State(TypedDict):
        log: Annotated[list[Later], merge]

    def first(state: State, config: Never) -> Command[Literal["second"]]:
        return Command(update={"log": [1]}, goto="second")

    def second(state: Narrow) -> Never:
        return {"log": [type(state).__name__]}

    @dataclasses.dataclass
    class Narrow:
        log: list[Later]

    Later = int
    graph = StateGraph(State).add_node(first).add_node(second).add_edge(START, "first").compile()
    assert graph.invoke({"log": [0]}) == {"log": [0, 1, "Narrow"]}


def test_code_that_is_stored(python, tmp_path):
    @dataclasses.dataclass
    class Local:
        n: Never

    class Form(TypedDict):
        n: int
        more: list[Never]

    def make(n: Never = 1, *, again: bool = True) -> list[Never]:
        return make(n + 1, again=False) if again else Local(n)

    (tmp_path / "value").write_bytes(PickleSerializer().dumps((make, Form)))
    program = (
        "import pickle; make, Form = pickle.load(open('value', 'rb'));"
        "print(make().n, *Form.__annotations__)"
    )
    assert python("-c", program) == "2 n more"


def test_code_that_goes_to_an_executor():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:

        @task(executor=pool)
        def double(n: Never) -> Never:
            return 2 * n

        assert entrypoint()(lambda n: double(n).result()).invoke(2) == 4
