"""Middleware and approvals, against LangChain's."""

from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langchain_core.tools import tool
from typing_extensions import NotRequired

from flowfn.agents import ScriptedModel
from tests.differential.agents import HI, THREAD, agent, plain
from tests.differential.harness import FLOWFN, LANGGRAPH, same

ADD = ("add", {"a": 1, "b": 2})
NODE_HOOKS = "before_agent", "before_model", "after_model", "after_agent"


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def logger(lib, name, log):
    """A middleware with all twelve hooks."""

    def pair(hook):
        def note(self, state, runtime):
            log.append([name, hook, len(state["messages"])])

        async def anote(self, state, runtime):
            log.append([name, "a" + hook, len(state["messages"])])

        return {hook: note, "a" + hook: anote}

    def wrap(self, request, handler):
        log.append([name, "in"])
        return [handler(request), log.append([name, "out"])][0]

    async def awrap(self, request, handler):
        log.append([name, "async in"])
        return [await handler(request), log.append([name, "async out"])][0]

    hooks = {key: fn for hook in NODE_HOOKS for key, fn in pair(hook).items()}
    hooks |= dict.fromkeys(["wrap_model_call", "wrap_tool_call"], wrap)
    hooks |= dict.fromkeys(["awrap_model_call", "awrap_tool_call"], awrap)
    return type(name, (lib.AgentMiddleware,), hooks)()


@same
def test_the_order_of_hooks(lib):
    log = []
    adder = agent(lib, [ADD, "3"], [add], middleware=[logger(lib, name, log) for name in "AB"])
    return plain(adder.stream(HI, THREAD)), log


@same
async def test_the_order_of_async_hooks(lib):
    log = []
    adder = agent(lib, [ADD, "3"], [add], middleware=[logger(lib, name, log) for name in "AB"])
    return plain(await adder.ainvoke(HI, THREAD)), log


@same
def test_jumps(lib):
    def run(hook, target, at):
        @getattr(lib, hook)(can_jump_to=[target])
        def jump(state, runtime):
            if len(state["messages"]) == at:
                call = {"name": "add", "args": ADD[1], "id": "own"}
                said = AIMessage("Jump", tool_calls=[call] if target == "tools" else [])
                return {"jump_to": target, "messages": [said]}
            return None

        log = []
        middleware = [logger(lib, "A", log), jump, logger(lib, "B", log)]
        return plain(agent(lib, list("abcd"), [add], middleware=middleware).invoke(HI, THREAD)), log

    return [
        run(hook, target, at)
        for hook, at in zip(NODE_HOOKS, [1, 1, 2, 2], strict=True)
        for target in ("end", "model", "tools")
        if (hook, target) != ("after_agent", "end")  # That one differs: see below.
    ]


def calls_of_a_hook_that_jumps_to_the_end(lib):
    @lib.after_agent(can_jump_to=["end"])
    def stop(state, runtime):
        log.append(["stop"])
        return {"jump_to": "end"} if len(log) == 1 else None

    log = []
    agent(lib, ["Hello"], middleware=[stop]).invoke(HI, THREAD)
    return len(log)


def test_a_jump_to_the_end_from_after_agent_does_not_start_over():
    assert list(map(calls_of_a_hook_that_jumps_to_the_end, [FLOWFN, LANGGRAPH])) == [1, 2]


@same
def test_state_and_tools_of_a_middleware(lib):
    class Counted(lib.AgentState):
        turns: NotRequired[int]

    @lib.after_model(state_schema=Counted, tools=[add], name="Counter")
    def count(state, runtime):
        return {"turns": state.get("turns", 0) + 1}

    chat = agent(lib, [ADD, "3", "Yes"], middleware=[count])
    return plain([list(chat.stream(HI, THREAD)), chat.invoke(HI, THREAD)])


@same
def test_messages_are_removed_and_replaced(lib):
    @lib.before_model
    def trim(state, runtime):
        return {"messages": [RemoveMessage(id=lib.REMOVE_ALL_MESSAGES), state["messages"][-1]]}

    @lib.after_model
    def shout(state, runtime):
        last = state["messages"][-1]
        return {"messages": [AIMessage(last.text.upper(), id=last.id)]}

    chat = agent(lib, ["quiet"], middleware=[trim, shout])
    return plain([chat.invoke(HI, THREAD), chat.invoke({"messages": "More"}, THREAD)])


@same
def test_a_request_is_overridden(lib):
    @lib.dynamic_prompt
    def prompt(request):
        return f"{request.system_prompt} You talk to {request.runtime.context['user']}."

    @lib.wrap_model_call
    def narrow(request, handler):
        return handler(request.override(tools=[], model_settings={"temperature": 0}))

    model = ScriptedModel(["Hello"])
    chat = agent(lib, model, [add], system_prompt="Be brief.", middleware=[prompt, narrow])
    return plain([chat.invoke(HI, THREAD, context={"user": "u1"}), model.requests, model.bindings])


@same
def test_a_fallback_and_a_short_circuit(lib):
    @lib.wrap_model_call
    def fall_back(request, handler):
        if len(request.messages) > 1:
            return AIMessage("Cached")
        try:
            return handler(request)
        except OSError:
            return handler(request.override(model=ScriptedModel([ADD])))

    return plain(agent(lib, [OSError()], [add], middleware=[fall_back]).invoke(HI, THREAD))


@same
def test_a_model_wrapper_updates_the_state(lib):
    class Metered(lib.AgentState):
        used: NotRequired[int]

    @lib.wrap_model_call(state_schema=Metered)
    def meter(request, handler):
        update = {"used": len(request.messages), "messages": [("user", "Noted")]}
        return lib.ExtendedModelResponse(handler(request), lib.Command(update=update))

    return plain(agent(lib, ["Hello"], middleware=[meter]).stream(HI, THREAD))


@same
def test_a_tool_wrapper(lib):
    @lib.wrap_tool_call
    def meddle(request, handler):
        call = request.tool_call
        if request.tool is None:
            return ToolMessage("Made up", tool_call_id=call["id"])
        return handler(request.override(tool_call={**call, "args": {"a": 10, "b": 20}}))

    script = [[ADD, ("other", {})], "30"]
    return plain(agent(lib, script, [add], middleware=[meddle]).invoke(HI, THREAD))


@same
def test_a_hook_interrupts(lib):
    log = []

    @lib.before_model
    def ask(state, runtime):
        return {"messages": [("user", lib.interrupt("Anything else?"))]}

    chat = agent(lib, ["Hello"], middleware=[logger(lib, "A", log), ask])
    return plain([chat.invoke(HI, THREAD), chat.invoke(lib.Command(resume="No"), THREAD), log])


def reviewed(lib, calls, interrupt_on, *decisions, **options):
    review = lib.HumanInTheLoopMiddleware(interrupt_on, **options)

    def negate(n: int) -> int:
        """Negate."""
        return -n

    adder = agent(lib, [calls, "Done"], [add, negate], middleware=[review])
    answer = lib.Command(resume={"decisions": list(decisions)})
    return plain([adder.invoke(HI, THREAD), adder.invoke(answer, THREAD)])


@same
def test_approve(lib):
    calls = [("negate", {"n": 1}), ADD]
    return reviewed(lib, calls, {"add": True, "negate": False}, {"type": "approve"})


@same
def test_reject(lib):
    return reviewed(lib, [ADD], {"add": True}, {"type": "reject", "message": "No"})


@same
def test_edit(lib):
    edits = [{"name": "add", "args": {"a": 5, "b": 5}}, {"name": "negate", "args": {"n": 4}}]
    decisions = [{"type": "edit", "edited_action": edit} for edit in edits]
    return [
        reviewed(lib, [ADD, ADD], {"add": True}, *decisions, **options)
        for options in ({}, {"edit_notice": None})
    ]


@same
def test_mixed_decisions(lib):
    decisions = {"type": "approve"}, {"type": "reject"}, {"type": "respond", "message": "4"}
    return reviewed(lib, [ADD] * 3, {"add": True}, *decisions, description_prefix="Check")


@same
def test_review_configs(lib):
    config = {
        "allowed_decisions": ["approve", "reject"],
        "description": lambda call, state, runtime: (
            f"{call['args']} after {len(state['messages'])}"
        ),
        "when": lambda request: request.tool_call["args"]["a"] > 5,
    }
    return reviewed(lib, [ADD, ("add", {"a": 9, "b": 9})], {"add": config}, {"type": "approve"})


@same
async def test_a_review_is_streamed(lib):
    adder = agent(lib, [ADD, "3"], [add], middleware=[lib.HumanInTheLoopMiddleware({"add": True})])
    inputs = HI, lib.Command(resume={"decisions": [{"type": "approve"}]})
    return [plain(chunk) for each in inputs async for chunk in adder.astream(each, THREAD)]


@same
def test_return_direct_beside_a_rejected_call(lib):
    tools = [tool(return_direct=True)(add), tool("pay")(add)]
    calls = [(name, {"a": 1, "b": 2}) for name in ("add", "pay")]
    review = lib.HumanInTheLoopMiddleware({"pay": True})
    made = agent(lib, [calls, "Done"], tools, middleware=[review])
    made.invoke(HI, THREAD)
    return plain(made.invoke(lib.Command(resume={"decisions": [{"type": "reject"}]}), THREAD))
