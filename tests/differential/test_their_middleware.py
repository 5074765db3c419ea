"""The very same middleware objects of LangChain, in its agent and in ours."""

import asyncio

import langchain.agents.middleware as lc
from langchain.agents.structured_output import StructuredOutputValidationError, ToolStrategy
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.config import get_config, get_stream_writer
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from flowfn.agents import ScriptedModel
from tests.differential.harness import on, same
from tests.differential.test_middleware import BAD, QUICK, A, B, agents, in_order, make, shown, talk


@same
def test_limits_count_by_run_and_by_thread(lib):
    limits = lc.ModelCallLimitMiddleware(run_limit=3), lc.ToolCallLimitMiddleware(thread_limit=3)
    return talk(make(lib, in_order(A, B, A, B, "Done"), *limits), "1", "2")


@same
def test_retries_and_errors(lib):
    stack = lc.ModelRetryMiddleware(**QUICK), lc.ToolRetryMiddleware(max_retries=1, **QUICK)
    return talk(make(lib, in_order(OSError(), BAD, OSError(), "Done"), *stack))


@same
def test_context_editing_changes_only_what_the_model_sees(lib):
    model, edit = in_order(A, B, "Done"), lc.ClearToolUsesEdit(trigger=1, keep=1)
    states = talk(make(lib, model, lc.ContextEditingMiddleware(edits=[edit])))
    return states, [message.text for message in model.requests[-1]]


@same
def test_summaries_and_todos(lib):
    writer = ScriptedModel(lambda messages: "Notes")
    summaries = lc.SummarizationMiddleware(writer, trigger=("messages", 4), keep=("messages", 2))
    plan = ("write_todos", {"todos": [{"content": "Go", "status": "pending"}]})
    return talk(make(lib, in_order(plan, A, "Done"), summaries, lc.TodoListMiddleware()))


@same
def test_a_review_under_an_async_caller(lib):
    agent = make(lib, in_order([A, B], "Done"), lc.HumanInTheLoopMiddleware({"a": True, "b": True}))
    edit = {"type": "edit", "edited_action": {"name": "b", "args": {}}}
    answer = Command(resume={"decisions": [{"type": "reject", "message": "No"}, edit]})

    async def converse():
        (question,) = (await agent.ainvoke({"messages": "Hi"}, on("1")))["__interrupt__"]
        return question.value, shown(await agent.ainvoke(answer, on("1")))

    return asyncio.run(converse())


@same
def test_langgraphs_functions_work_in_hooks_and_tools(lib):
    @tool
    def ask() -> str:
        """Ask."""
        return f"{interrupt('Who?')} {get_runtime().context}"

    class Curious(lc.AgentMiddleware):
        tools = (ask,)

        async def abefore_model(self, state, runtime, config):
            user = config["configurable"]["user"], get_config()["configurable"]["user"]
            get_stream_writer()([isinstance(runtime, Runtime), runtime.context, *user])

    agent, config = make(lib, in_order(("ask", {}), "Done"), Curious()), on("1")
    config["configurable"]["user"] = "ada"

    async def converse():
        first = agent.astream({"messages": "Hi"}, config, context="shop", stream_mode="custom")
        chunks = [chunk async for chunk in first]
        return chunks, shown(await agent.ainvoke(Command(resume="Bo"), config, context="shop"))

    return asyncio.run(converse())


class Weather(BaseModel):
    degrees: int


@same
def test_a_wrapper_sets_their_strategy_and_catches_their_error(lib):
    @lc.wrap_model_call
    def insist(request, handler):
        request = request.override(response_format=ToolStrategy(Weather, handle_errors=False))
        try:
            return handler(request)
        except StructuredOutputValidationError:
            update = {"messages": [HumanMessage("It took two tries.")]}
            return lc.ExtendedModelResponse(handler(request), Command(update=update))

    model = in_order(("Weather", {"degrees": "mild"}), ("Weather", {"degrees": 18}))
    agent = agents(lib).create_agent(model, middleware=[insist], response_format=Weather)
    return shown(agent.invoke({"messages": "Hi"}))
