import asyncio
import threading

import pytest

from flowfn import Command, RunPaused, entrypoint, interrupt, task
from tests.hosts.support import CALLERS, LOOPS, call, on_loop


def config(thread_id="t"):
    return {"configurable": {"thread_id": thread_id}}


def test_a_flow_has_any_signature(saver):
    @entrypoint(checkpointer=saver)
    def flow(a, /, b, *rest, self=3, **more):
        interrupt("Go on?")
        return a, b, rest, self, more

    flow.thread("t").run(1, 2, 9, self=4, a=5, id=6)
    assert flow.thread("t").resume(True).value == (1, 2, (9,), 4, {"a": 5, "id": 6})


def test_a_resumed_flow_gets_its_arguments_as_they_were(saver):
    @entrypoint(checkpointer=saver)
    def flow(items):
        items.append("seen")
        interrupt("Go on?")
        return items

    flow.thread("t").run([])
    assert flow.thread("t").resume(True).value == ["seen"]


def test_a_methods_self_is_never_stored(saver):
    class Shop:
        def __init__(self, name):
            self.name, self.lock = name, threading.Lock()

        @entrypoint(checkpointer=saver)
        def sell(self, item):
            return self.name, item, interrupt("Sure?")

    Shop("old").sell.thread("t").start("book")
    assert Shop("new").sell.thread("t").run("book").status == "paused"
    assert Shop("new").sell.thread("t").resume(True).value == ("new", "book", True)


@pytest.mark.parametrize("form", ["bound", "class", "static", "object"])
def test_other_callables_can_be_flows(saver, form):
    decorate = entrypoint(checkpointer=saver)

    class Shop:
        def __call__(this, item):
            return item, interrupt("Sure?")

        @decorate
        @classmethod
        def of_class(cls, item):
            return item, interrupt("Sure?")

        @staticmethod
        @decorate
        def static(item):
            return item, interrupt("Sure?")

    flow = {
        "bound": decorate(Shop().__call__),
        "class": Shop.of_class,
        "static": Shop.static,
        "object": decorate(Shop()),
    }[form]
    flow.thread("t").run("book")
    assert flow.thread("t").resume(True).value == ("book", True)


def test_each_direct_call_has_a_new_thread(saver):
    flow = entrypoint(lambda x: x + 1, checkpointer=saver)
    assert [flow(1), flow(1)] == [2, 2]
    assert [outcome.value for outcome in flow.threads()] == [2, 2]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_direct_call_that_pauses_says_how_to_resume(saver, loop):
    @entrypoint(checkpointer=saver)
    async def flow():
        return interrupt("Sure?")

    with pytest.raises(RunPaused, match=r"Sure\?.*resume") as caught:
        on_loop(loop, flow)
    assert flow.thread(caught.value.outcome.thread_id).resume("yes").value == "yes"


def test_without_a_checkpointer_nothing_is_stored_or_serialized(tmp_path):
    touched = []

    class Touchy:
        def __reduce_ex__(self, protocol):
            touched.append(self)
            raise TypeError

    flow = entrypoint(lambda x: task(lambda y: y)(x).result())
    value = Touchy()
    assert flow(value) is flow.invoke(value) is value
    assert touched == list(tmp_path.iterdir()) == []


def test_a_flow_inside_a_flow_is_one_step_whose_interrupts_pause_the_outer(saver, tmp_path):
    ran = []

    @entrypoint(checkpointer=tmp_path / "inner.db")
    def inner(x):
        task(lambda: ran.append(x), name="note")().result()
        return interrupt(f"Take {x}?")

    thread = entrypoint(lambda: [inner(1), inner(2)], checkpointer=saver).thread("t")
    assert thread.run().interrupts[0].value == "Take 1?"
    assert thread.resume("a").interrupts[0].value == "Take 2?"
    assert thread.resume("b").value == ["a", "b"]
    assert ran == [1, 2]
    assert [step.args for step in thread.steps() if step.parent_id is None] == ["x=1", "x=2"]
    assert not (tmp_path / "inner.db").exists()


def test_async_flows_inside_a_flow_pause_side_by_side(saver):
    @entrypoint
    async def inner(key):
        return interrupt("Sure?", key=key)

    @entrypoint(checkpointer=saver)
    async def outer():
        return await asyncio.gather(inner("a"), inner("b"))

    thread = outer.thread("t")
    assert [each.key for each in thread.run().interrupts] == ["a", "b"]
    thread.answer(2, to="b")
    assert thread.resume(1, to="a").value == [1, 2]


def test_a_flow_can_call_itself(saver):
    @entrypoint(checkpointer=saver)
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    assert factorial(5) == 120
    assert len(factorial.threads()) == 1


def test_a_task_can_run_another_thread_whose_pause_is_its_own(saver):
    child = entrypoint(lambda: interrupt("Sure?"), checkpointer=saver, name="child")
    spawn = task(lambda: child.thread("child").run().status)
    assert entrypoint(lambda: spawn().result(), checkpointer=saver)() == "paused"
    assert child.thread("child").resume(1).value == 1


def test_previous_is_the_last_runs_saved_value(saver):
    @entrypoint(checkpointer=saver)
    def total(x, *, previous=0):
        return entrypoint.final(value=previous, save=previous + x)

    assert [total.thread("t").start(x).value for x in (1, 2, 3)] == [0, 1, 3]
    assert total.thread("t").start(1, previous=100).value == 100


@pytest.mark.parametrize("caller", CALLERS)
def test_invoke_and_the_thread_see_the_same_run(saver, caller):
    flow = entrypoint(lambda x: (x, interrupt("Sure?")), checkpointer=saver)
    asked = call(caller, flow, "invoke", "old", config())["__interrupt__"]
    assert tuple(asked) == flow.thread("t").outcome().interrupts
    call(caller, flow, "invoke", "new", config())
    assert call(caller, flow, "invoke", Command(resume=None), config()) == ("new", None)
    assert [run.status for run in flow.thread("t").runs()] == ["cancelled", "done"]


@pytest.mark.parametrize("answer", [{}, {"ok": True}, False, 0, ""])
def test_a_commands_answer_arrives_as_it_is(saver, answer):
    flow = entrypoint(lambda x: [interrupt("Sure?")], checkpointer=saver)
    flow.invoke(1, config())
    assert flow.invoke(Command(resume=answer), config()) == [answer]


def test_a_command_answers_several_interrupts_by_id(saver):
    ask = task(lambda x: interrupt(x))
    flow = entrypoint(lambda xs: [f.result() for f in list(map(ask, xs))], checkpointer=saver)
    answers = {each.id: -each.value for each in flow.invoke([1, 2], config())["__interrupt__"]}
    assert flow.invoke(Command(resume=answers), config()) == [-1, -2]


def test_invoke_with_none_continues_a_failed_run(saver):
    divisors = [1, 0]
    divide = task(lambda x: x / divisors.pop())
    flow = entrypoint(lambda x: divide(x).result(), checkpointer=saver)
    with pytest.raises(ZeroDivisionError):
        flow.invoke(6, config())
    assert flow.invoke(None, config()) == 6
