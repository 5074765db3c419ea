"""One turn of the model, through the hooks that wrap it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool

from flowfn._adapter.inputs import answers_in
from flowfn._adapter.tokens import is_muted
from flowfn._lowlevel import warn
from flowfn._lowlevel.positions import name_of_part
from flowfn._model.errors import UsageError
from flowfn.agents import _steps
from flowfn.agents._cut_off import reply_of
from flowfn.agents._setup import REWRITTEN, SETUP, setup_of
from flowfn.agents._state import STRUCTURED, Update, new_id, with_ids
from flowfn.agents._structured import (
    ProviderStrategy,
    StructuredOutputError,
    ToolStrategy,
    error_text,
    strategy_for,
)
from flowfn.agents.middleware._base import Chain, Hook
from flowfn.agents.middleware._requests import ExtendedModelResponse, ModelRequest, ModelResponse

MODEL = "model"
_CALL = "model.call"


def to_model(given: Any) -> BaseChatModel:
    if isinstance(given, str):
        from langchain.chat_models import init_chat_model

        given = init_chat_model(given)
    if not hasattr(given, "ainvoke"):
        raise UsageError(f"A model is a LangChain chat model or 'provider:name', not {given!r}.")
    return cast(BaseChatModel, given)


def setup_of_request(request: ModelRequest[Any], wrappers: Chain | None = None) -> str:
    model = request.model, request.model_settings, request.response_format
    hooks = (
        [(hook.name, hook.awaitable or hook.sync) for hook in wrappers.hooks] if wrappers else ()
    )
    return setup_of(request.system_message, model, (request.tools, request.tool_choice), hooks)


class ModelCaller:
    """Calls the model, for one attempt of one run."""

    def __init__(
        self,
        wrappers: Chain,
        speaker: str | None,
        is_known: Callable[[Any], bool],
        can_run: Callable[[Any], bool],
    ) -> None:
        self._wrappers = wrappers
        self._speaker = speaker
        self._is_known = is_known
        self._can_run = can_run
        self._last_binding: tuple[list[Any], dict[str, Any], Any] = [], {}, None

    async def turn(self, request: ModelRequest[Any]) -> list[Update]:
        """The model's own update, and then those that wrappers have added."""
        added: list[Update] = []

        def tidy(hook: Hook, result: Any) -> ModelResponse[Any]:
            if isinstance(result, ExtendedModelResponse):
                added.extend({k: v} for k, v in _update_in(result.command, hook).items())
                result = result.model_response
            if not isinstance(result, AIMessage | ModelResponse):
                raise UsageError(f"{hook.name} returned {result!r}. Return the handler's response.")
            return ModelResponse([result]) if isinstance(result, AIMessage) else result

        async def innermost(request: ModelRequest[Any]) -> ModelResponse[Any]:
            added.clear()  # They came with a response that an outer wrapper has dropped.
            if self._wrappers.hooks:
                self._warn_of_unknown(request.tools)
            return await self._respond(request)

        response = await self._wrappers(request, innermost, tidy)
        update = {"messages": response.result}
        if request.response_format is not None or response.structured_response is not None:
            update[STRUCTURED] = response.structured_response
        return [with_ids(update), *added]

    def _warn_of_unknown(self, tools: list[Any]) -> None:
        """It is no error, as a hook may answer such calls, or only read their arguments."""
        for tool in tools:
            is_ours = isinstance(tool, BaseTool) or callable(tool)  # A provider runs the others.
            if is_ours and not self._can_run(name := name_of_part(tool)):
                warn(
                    f"A wrap_model_call hook offers the model the tool {name!r}, which the agent "
                    "cannot run. Add it to tools= of create_agent or to the middleware's tools, "
                    "or pass it on in a wrap_tool_call hook with request.override(tool=...)."
                )

    async def _respond(self, request: ModelRequest[Any]) -> ModelResponse[Any]:
        strategy = strategy_for(
            request.response_format, request.model, has_tools=bool(request.tools)
        )
        system = [] if request.system_message is None else [request.system_message]
        model, messages = self._bound(request, strategy), [*system, *request.messages]
        if strategy is None and not self._wrappers.hooks and _CALL not in _steps.unclaimed_names():
            return ModelResponse([await self._ask(model, messages)])
        retries = strategy.max_retries if isinstance(strategy, ProviderStrategy) else 0
        is_altered = list(map(id, request.messages)) != list(
            map(id, request.state.get("messages", ()))
        )
        about = _steps.ModelCall(request.model, setup_of_request(request), is_altered)
        while True:
            work = partial(self._ask_for, about, strategy, model, messages, may_retry=retries > 0)
            # With no effects, so that a resume tries again each model that has failed.
            reply = await _steps.run(_CALL, None, work, label=MODEL, has_effects=False, about=about)
            if isinstance(reply, ModelResponse):
                return reply
            messages, retries = [*messages, *reply], retries - 1

    async def _ask_for(
        self,
        about: _steps.ModelCall,
        strategy: Any,
        model: Any,
        messages: list[Any],
        *,
        may_retry: bool,
    ) -> ModelResponse[Any] | list[Any]:
        """A response, or the messages that ask for a better one."""
        _steps.note(SETUP, about.setup)
        _steps.note(REWRITTEN, about.is_altered)
        message = await self._ask(model, messages)
        try:
            return ModelResponse([message]) if strategy is None else strategy._read(message)
        except StructuredOutputError as error:
            if not may_retry:
                raise
            return [message, HumanMessage(error_text(True, error))]

    async def _ask(self, model: Any, messages: list[Any]) -> AIMessage:
        message: AIMessage = await reply_of(model, messages)
        message.name = self._speaker or message.name
        # A repeated id would replace an earlier message, or give two calls one decision.
        if self._is_known(message.id):
            message.id = new_id()
        taken: set[str | None] = {None, ""}
        for call in (*message.tool_calls, *message.invalid_tool_calls):
            call["id"] = new_id() if call["id"] in taken else call["id"]
            taken.add(call["id"])
        return message

    def _bound(self, request: ModelRequest[Any], strategy: Any) -> Any:
        tools, settings = list(request.tools), {"tool_choice": request.tool_choice}
        if isinstance(strategy, ToolStrategy):
            tools, settings = tools + strategy._tools, {"tool_choice": "any"}
        elif isinstance(strategy, ProviderStrategy):
            settings = dict(strategy._settings)
            # With a schema, OpenAI's chat completions take only strict tools. The attribute is
            # that of its classes, and shows through wrappers such as `bind` and `with_fallbacks`.
            if tools and not getattr(request.model, "use_responses_api", True):
                settings["strict"] = True
        elif not tools:
            plain = request.model_settings
            return request.model.bind(**plain) if plain else request.model
        settings |= request.model_settings
        # Binding works out each tool's schema anew, which costs more than the rest of a round.
        parts, (old_parts, old_settings, bound) = [request.model, *tools], self._last_binding
        if list(map(id, parts)) != list(map(id, old_parts)) or settings != old_settings:
            bound = request.model.bind_tools(tools, **settings)
            self._last_binding = parts, settings, bound
        return bound


def _update_in(command: Any, hook: Hook) -> Update:
    if command is None:
        return {}
    if command.goto or command.graph or answers_in(command):
        raise UsageError(
            f"{hook.name} returned a Command with goto, graph or resume, and may only update the "
            "state. To jump, return {'jump_to': ...} from before_model or after_model."
        )
    return with_ids(command.update or {})


@contextmanager
def unstreamed() -> Iterator[None]:
    """The tokens of models that are called in here reach no stream."""
    config = var_child_runnable_config.get() or {}
    token = var_child_runnable_config.set({**config, "tags": [*config.get("tags", ()), "nostream"]})
    muting = is_muted.set(True)
    try:
        yield
    finally:
        is_muted.reset(muting)
        var_child_runnable_config.reset(token)
