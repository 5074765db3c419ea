"""State, history, edits and time travel, on both libraries."""

from tests.differential.harness import allows_late_task_result, differs, on, raised, same

THREAD = on("t")


def adder(lib, ran=None):
    @lib.task
    def double(x):
        if ran is not None:
            ran.append(x)
        return 2 * x

    @lib.entrypoint(checkpointer=lib.InMemorySaver())
    def add(x, *, previous=None):
        if x == "fail":
            raise ValueError("no")
        doubled = double(x).result()
        return [*(previous or []), lib.interrupt(doubled) if x == "ask" else doubled]

    return add


def after(lib, *inputs, ran=None):
    flow = adder(lib, ran)
    for each in inputs:
        flow.invoke(each, THREAD)
    return flow


def history(flow, **options):
    """Oldest first."""
    return list(flow.get_state_history(THREAD, **options))[::-1]


def steps(snapshots):
    return [each.metadata["step"] for each in snapshots]


@same
def test_an_unknown_thread_is_empty(lib):
    flow = adder(lib)
    return flow.get_state(THREAD), flow.get_state(on(7)), history(flow)


@same
def test_an_unknown_checkpoint_is_empty(lib):
    flow, config = after(lib, 1), on("t", checkpoint_id="nothing")
    return flow.get_state(config), list(flow.get_state_history(config))


@same
def test_state_and_history_of_turns(lib):
    flow = after(lib, 1, 2, 3)
    return flow.get_state(THREAD), history(flow)


@same
def test_each_checkpoint_by_its_id(lib):
    flow = after(lib, 1, 2)
    configs = [each.config for each in history(flow)]
    ids = [each["configurable"]["checkpoint_id"] for each in configs]
    own = [list(flow.get_state_history(each)) for each in configs]
    return [flow.get_state(each) for each in configs], own, ids == sorted(ids)


@same
def test_state_has_the_value_and_not_what_is_saved(lib):
    @lib.entrypoint(checkpointer=lib.InMemorySaver())
    def count(x, *, previous=None):
        return lib.entrypoint.final(value=x, save=(previous or 0) + 1)

    return [count.invoke(x, THREAD) for x in ("a", 0, "c")], history(count)


@same
def test_paused_then_resumed(lib):
    flow = after(lib, 1, "ask")
    paused = flow.get_state(THREAD)
    flow.invoke(lib.Command(resume="yes"), THREAD)
    return paused, history(flow)


@same
def test_only_the_last_question_shows(lib):
    @lib.entrypoint(checkpointer=lib.InMemorySaver())
    def form(_):
        return [lib.interrupt("name"), lib.interrupt("age")]

    shown = []
    for given in (1, lib.Command(resume="Ada"), lib.Command(resume=36)):
        form.invoke(given, THREAD)
        shown.append([each.value for each in history(form)[0].interrupts])
    return shown


@same
def test_failed_then_superseded(lib):
    flow = after(lib, 1)
    raised(flow.invoke, "fail", THREAD)
    failed = flow.get_state(THREAD)
    flow.invoke(2, THREAD)
    return failed, history(flow)


@same
def test_paused_then_superseded(lib):
    return history(after(lib, 1, "ask", 2))


@same
def test_limit_and_before(lib):
    flow = after(lib, *range(12))
    whole = history(flow)
    limits = [steps(history(flow, limit=limit)) for limit in (0, 1, 3, 19, 99)]
    pages = [steps(history(flow, before=each.config, limit=3)) for each in whole]
    return limits, pages, steps(history(flow, before=whole[21].config))


@same
def test_metadata_and_filters(lib):
    flow = adder(lib)
    for x, user in enumerate(["ann", "bob", "ann"]):
        extra = {"metadata": {"turn": x, "step": 99, "list": [1]}}
        flow.invoke(x, {**on("t", user=user, __hidden=1), **extra})
    filters = [{"user": "ann"}, {"source": "loop", "user": "bob"}, {"step": 1}, {"other": 1}]
    found = [steps(history(flow, filter=each)) for each in filters]
    return history(flow), found, steps(history(flow, filter={"source": "input"}, limit=2))


@same
def test_an_update_is_the_next_previous(lib):
    flow = after(lib, 1)
    config = flow.update_state({**THREAD, "metadata": {"by": "ann"}}, ["edited"])
    return config, flow.invoke(None, config), flow.invoke(2, THREAD), history(flow)


@same
def test_an_update_begins_a_thread(lib):
    flow = adder(lib)
    flow.update_state(THREAD, ["seed"], as_node="add")
    return flow.invoke(1, THREAD), history(flow)


@same
def test_an_update_with_final(lib):
    flow = after(lib, 1)
    flow.update_state(THREAD, lib.entrypoint.final(value="shown", save=["saved"]))
    return flow.get_state(THREAD), flow.invoke(2, THREAD)


@same
def test_an_update_of_earlier_checkpoints(lib):
    flow = after(lib, 1, 2)
    for each in history(flow)[1:3]:
        flow.update_state(each.config, ["edited"])
    return flow.invoke(3, THREAD), history(flow)


@same
def test_an_update_ends_a_pause(lib):
    flow = after(lib, "ask")
    flow.update_state(THREAD, ["edited"])
    return flow.get_state(THREAD), flow.invoke(1, THREAD)


@same
def test_replaying_a_start_runs_its_tasks_again(lib):
    ran = []
    flow = after(lib, 1, 2, 3, ran=ran)
    return flow.invoke(None, history(flow)[2].config), flow.invoke(4, THREAD), ran, history(flow)


@same
def test_replaying_an_end_goes_back_to_it(lib):
    ran = []
    flow = after(lib, 1, 2, ran=ran)
    return flow.invoke(None, history(flow)[1].config), flow.invoke(4, THREAD), ran, history(flow)


@same
def test_new_input_from_each_checkpoint(lib):
    flow = after(lib, 1, 2)
    return [flow.invoke(5, each.config) for each in history(flow)[::-1]], history(flow)


@same
def test_replaying_asks_again(lib):
    flow = after(lib, 1, "ask", lib.Command(resume="first"))
    asked = flow.invoke(None, history(flow)[2].config)
    return asked, flow.invoke(lib.Command(resume="second"), THREAD), history(flow)


@same
def test_resuming_by_the_newest_checkpoint(lib):
    flow = after(lib, "ask")
    return flow.invoke(lib.Command(resume="yes"), flow.get_state(THREAD).config), history(flow)


@same
def test_answering_a_superseded_question(lib):
    flow = after(lib, 1, "ask", 2)
    old = history(flow)[2]
    answer = lib.Command(resume={old.interrupts[0].id: "late"})
    return flow.invoke(answer, old.config), flow.invoke(3, THREAD)


@same
@allows_late_task_result
def test_streaming_from_a_checkpoint(lib):
    flow = after(lib, 1, 2)
    return list(flow.stream(5, history(flow)[1].config))


@same
def test_subgraphs(lib):
    @lib.entrypoint()
    def inner(x):
        return lib.interrupt(x)

    @lib.entrypoint(checkpointer=lib.InMemorySaver())
    def outer(x):
        return inner.invoke(x)

    outer.invoke("deep", THREAD)
    plain = outer.get_state(THREAD)
    expanded = outer.get_state(THREAD, subgraphs=True).tasks[0].state
    for each in (expanded, by_config := outer.get_state(plain.tasks[0].state)):
        each.config["configurable"].pop("checkpoint_map")  # Its keys sort by their random ids.
    return plain, expanded, by_config


@same
async def test_async(lib):
    @lib.entrypoint(checkpointer=lib.InMemorySaver())
    async def add(x, *, previous=None):
        return (previous or 0) + x

    await add.ainvoke(1, THREAD)
    config = await add.aupdate_state(THREAD, 10)
    results = [await add.ainvoke(2, THREAD), await add.ainvoke(3, config)]
    whole = [each async for each in add.aget_state_history(THREAD)]
    page = [each async for each in add.aget_state_history(THREAD, before=config, limit=1)]
    return results, whole, page, await add.aget_state(THREAD)


@differs(
    "Answering at an earlier checkpoint",
    flowfn=(["second"], ["ask"], ["input", "loop", "fork", "loop"]),
    langgraph=(["first"], ["ask", "ask"], ["input", "loop", "loop"]),
)
def test_another_answer_at_an_earlier_checkpoint(lib):
    ran = []
    flow = after(lib, "ask", lib.Command(resume="first"), ran=ran)
    result = flow.invoke(lib.Command(resume="second"), history(flow)[0].config)
    return result, ran, [each.metadata["source"] for each in history(flow)]


@differs("Metadata belongs to a run", flowfn=["ann", "ann"], langgraph=["ann", "bob"])
def test_metadata_of_a_resume(lib):
    flow = adder(lib)
    flow.invoke("ask", on("t", user="ann"))
    flow.invoke(lib.Command(resume="yes"), on("t", user="bob"))
    return [each.metadata["user"] for each in history(flow)]


@differs("Editing a paused run", flowfn=(None, "InterruptClosed"), langgraph=(["edited"],) * 2)
def test_an_answer_after_an_update(lib):
    flow = after(lib, "ask")
    old = flow.get_state(THREAD)
    flow.update_state(THREAD, ["edited"])
    try:
        result = flow.invoke(lib.Command(resume={old.interrupts[0].id: "yes"}), THREAD)
    except Exception as error:
        result = type(error).__name__
    return history(flow)[0].tasks[0].result, result
