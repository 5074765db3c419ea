"""`HumanInTheLoopMiddleware`."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from langchain_core.messages import ToolMessage
from typing_extensions import NotRequired, TypedDict

from flowfn._api.inside import interrupt
from flowfn._model.errors import UsageError
from flowfn._model.options import check_options
from flowfn._model.policies import check_choice
from flowfn._model.reviews import answer_schema, question_of
from flowfn.agents import _steps
from flowfn.agents._injection import tool_runtime
from flowfn.agents._state import AgentState, PrivateStateAttr, feedback, last_turn, open_calls
from flowfn.agents._tool_results import with_results_changed
from flowfn.agents.middleware._base import AsyncToolHandler, PortableMiddleware
from flowfn.agents.middleware._borrowed import from_langchain
from flowfn.agents.middleware._requests import ToolCallRequest

DecisionType = Literal["approve", "edit", "reject", "respond"]
InterruptMode = Literal["batched", "per_call"]

APPROVED = "approved_tool_calls"

_EDIT_NOTICE = "A reviewer changed this call on purpose, so do not make it again as you had it."
_REJECTED = "A reviewer rejected this call, so it did not run."


class InterruptOnConfig(TypedDict):
    allowed_decisions: list[DecisionType]
    description: NotRequired[str | Callable[..., str]]
    """Text, or a function of the tool call, the state and the runtime."""
    args_schema: NotRequired[dict[str, Any]]
    when: NotRequired[Callable[[ToolCallRequest], bool]]
    """Ask only about the calls for which this is true."""


class _ReviewState(AgentState):
    approved_tool_calls: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]
    """For the model's last message, by call id: the reviewer's own action, or None."""


class HumanInTheLoopMiddleware(PortableMiddleware):
    """Pause before certain tools run. Answer `{"decisions": [...]}`, with one for each call.

    A call that was approved runs at most once: if a crash cuts it off, the run asks again.

    Args:
        interrupt_on: By tool name: True for all decisions, False for no review, or a config.
        edit_notice: What the model is told with the result of an edited call. None for nothing.
        interrupt_mode: "per_call" asks one question for each call, which takes a single decision.
            The object is then LangChain's middleware of this name.
    """

    state_schema = _ReviewState

    def __new__(cls, *args: Any, **options: Any) -> Any:
        if options.get("interrupt_mode") == "per_call" and cls is HumanInTheLoopMiddleware:
            return from_langchain(cls.__name__)(*args, **options)
        return super().__new__(cls)

    def __init__(
        self,
        interrupt_on: Mapping[str, bool | InterruptOnConfig],
        *,
        description_prefix: str = "Tool execution requires approval",
        edit_notice: str | None = _EDIT_NOTICE,
        interrupt_mode: InterruptMode = "batched",
    ) -> None:
        check_choice("interrupt_mode", interrupt_mode, InterruptMode)
        if interrupt_mode != "batched":
            raise UsageError(
                "For interrupt_mode='per_call', subclass the HumanInTheLoopMiddleware of "
                "langchain.agents.middleware."
            )
        self.interrupt_mode = interrupt_mode
        self.interrupt_on = {
            name: _checked(name, config)
            for name, config in interrupt_on.items()
            if config is not False
        }
        self.description_prefix = description_prefix
        self.edit_notice = edit_notice

    async def aafter_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        calls = [call for call in open_calls(state["messages"]) if "error" not in call]
        if not calls:
            return None

        async def choose() -> list[Any]:
            return [self._review_of(call, state, runtime) for call in calls]

        # It is recorded, so that an answer is to what was asked, whatever is edited meanwhile.
        reviews = await _steps.run("review", None, choose)
        calls = [call for call, review in zip(calls, reviews, strict=True) if review]
        if not calls:
            return {APPROVED: {}} if state.get(APPROVED) else None
        decisions = ask(list(filter(None, reviews)))
        messages: list[Any] = [last_turn(state["messages"])[0]]
        approved = {}
        for call, decision in zip(calls, decisions, strict=True):
            if decision["type"] in ("approve", "edit"):
                approved[call["id"]] = decision.get("edited_action")
            else:
                messages.append(_instead_of(call, decision))
        return {"messages": messages, APPROVED: approved}

    def _review_of(
        self, call: Any, state: Any, runtime: Any, tool: Any = None
    ) -> list[dict[str, Any]] | None:
        name, args = call["name"], call["args"]
        config = self.interrupt_on.get(name)
        if config is None:
            return None
        request = ToolCallRequest(call, tool, state, tool_runtime(call, state, []))
        if "when" in config and not config["when"](request):
            return None
        text = config.get("description", f"{self.description_prefix}\n\nTool: {name}\nArgs: {args}")
        text = text(call, state, runtime) if callable(text) else text
        review = {"action_name": name, "allowed_decisions": list(config["allowed_decisions"])}
        schema = {"args_schema": config["args_schema"]} if "args_schema" in config else {}
        return [{"name": name, "args": args, "description": text}, {**review, **schema}]

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncToolHandler) -> Any:
        call_id, approved = request.tool_call["id"], request.state.get(APPROVED, {})
        if call_id not in approved:
            return await handler(request)
        if request.at_most_once and request.tool_call.items() >= (approved[call_id] or {}).items():
            return await handler(request)  # Another reviewer has seen to it.
        decision = {"type": "edit", "edited_action": approved[call_id]}
        return await self._carry_out(decision, request, handler)

    async def _carry_out(
        self, decision: Mapping[str, Any], request: ToolCallRequest, handler: AsyncToolHandler
    ) -> Any:
        call, request = request.tool_call, request.override(at_most_once=True)
        if decision["type"] not in ("approve", "edit"):
            return _instead_of(call, decision)
        if (action := decision.get("edited_action")) is None:
            return await handler(request)
        tool = next((each for each in request.runtime.tools if each.name == action["name"]), None)
        edited = {**call, "name": action["name"], "args": action["args"]}
        result = await handler(request.override(tool_call=edited, tool=tool))
        if self.edit_notice is None or getattr(result, "text", "").startswith(_REJECTED):
            return result
        what = f"{action['name']}({json.dumps(action['args'], default=str)})"
        text = f"{self.edit_notice} What ran was {what}. Its result:\n"
        return with_results_changed(result, lambda message: _prefaced(message, call["id"], text))


def ask(reviews: list[Any]) -> list[Any]:
    """A decision for each review, which is a pair of an action request and its config."""
    actions, configs = map(list, zip(*reviews, strict=True))
    question = question_of(actions, configs)
    return list(interrupt(question, response_schema=answer_schema(configs))["decisions"])


def _checked(name: str, config: bool | InterruptOnConfig) -> InterruptOnConfig:
    if config is True:
        return {"allowed_decisions": ["approve", "edit", "reject", "respond"]}
    if not isinstance(config, Mapping) or not config.get("allowed_decisions"):
        raise UsageError(
            f"interrupt_on[{name!r}] takes True, False, or a dict such as "
            f"{{'allowed_decisions': ['approve', 'reject']}}, not {config!r}."
        )
    check_options(f"interrupt_on[{name!r}]", config, InterruptOnConfig)
    for decision in config["allowed_decisions"]:
        check_choice("allowed_decisions", decision, DecisionType)
    return config


def _instead_of(call: Any, decision: Mapping[str, Any]) -> ToolMessage:
    said = decision.get("message")
    if decision["type"] == "respond":
        return ToolMessage(said, name=call["name"], tool_call_id=call["id"])
    why = f"They said: {said}" if said else "Make it again only if you are asked to."
    return feedback(call, f"{_REJECTED} {why}")


def _prefaced(message: ToolMessage, call_id: str | None, text: str) -> ToolMessage:
    if message.tool_call_id != call_id:
        return message
    old = message.content
    new = text + old if isinstance(old, str) else [{"type": "text", "text": text}, *old]
    return message.model_copy(update={"content": new})
