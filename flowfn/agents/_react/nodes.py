"""The nodes that call the model."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_core.runnables import Runnable, run_in_executor

from flowfn._api.runtime import get_runtime
from flowfn._concurrency.signal import run_now
from flowfn._lowlevel import Entry, running_step, step_in_flow
from flowfn._lowlevel.decorated import is_async
from flowfn._lowlevel.positions import offer_name
from flowfn.agents import _steps
from flowfn.agents._cut_off import reply_of
from flowfn.agents._react.models import chat_model_in
from flowfn.agents._setup import SETUP, setup_of
from flowfn.agents._state import INVALID, STRUCTURED, Update, new_id
from flowfn.graph._actions import Action
from flowfn.graph._messages import to_messages

MODEL_INPUT = "llm_input_messages"
_MOST_INVALID_TURNS = 3
_NO_VALID_CALL = "Sorry, I could not write a valid tool call."


def read(state: Any, key: str) -> Any:
    return state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)


@dataclass(frozen=True)
class Speaker:
    """The model, or a function that chooses one, and what it is told."""

    model: Any
    prompt: SystemMessage | Action | None
    name: str | None

    def node(self, work: Callable[[Any], Any]) -> Any:
        """A node that does the work in the way of the run's caller, if its parts allow both."""
        offer_name("model", "model")
        awaits = isinstance(self.prompt, Action) and self.prompt.is_async
        return work if awaits or (self._is_chosen and is_async(self.model)) else _EitherWay(work)

    def _setup(self) -> str:
        return setup_of(getattr(self.prompt, "given", self.prompt), self.model, ())

    def _note_setup(self) -> None:
        if (step := running_step()) is not None and step.attempt.stores:
            step.note(SETUP, self._setup())

    def _objection_to(self, trial: Any, entry: Entry) -> str | None:
        """For a backtest: why this record does not answer the same input today."""
        from flowfn.agents._backtest import objection_to

        return objection_to(trial, entry, self._setup())

    async def reply(self, state: Any) -> Update:
        self._note_setup()
        model, update = await self._model_for(state), dict[str, Any]()
        is_stuck = _is_stuck(read(state, "messages") or ())
        if shown := read(state, MODEL_INPUT):
            state = _with_messages(state, shown)
            update[MODEL_INPUT] = []  # Or a hook that gives none next time would repeat this turn.
        if is_stuck:
            return {"messages": [AIMessage(_NO_VALID_CALL, name=self.name)], **update}
        history = to_messages(list(read(state, "messages") or ()))
        _check_is_answered(history)
        message = await reply_of(model, await self._prompted(state, history))
        if isinstance(message, AIMessage):
            if apology := _why_to_stop(message, history, read(state, "remaining_steps")):
                message = AIMessage(apology, id=message.id)
            for call in (*message.tool_calls, *message.invalid_tool_calls):
                call["id"] = call["id"] or new_id()
            message.name = self.name or message.name
        return {"messages": [message], **update}

    async def structured(self, prompt: str | None, schema: Any, state: Any) -> Update:
        self._note_setup()
        model = chat_model_in(await self._model_for(state)).with_structured_output(schema)
        messages = [*([SystemMessage(prompt)] if prompt else []), *read(state, "messages")]
        return {STRUCTURED: await _steps.invoke(model, messages)}

    @property
    def _is_chosen(self) -> bool:
        return not hasattr(self.model, "ainvoke")

    async def _model_for(self, state: Any) -> Any:
        if not self._is_chosen:
            return self.model
        return await _call(partial(self.model, state, get_runtime()), is_async(self.model))

    async def _prompted(self, state: Any, history: list[Any]) -> Any:
        prompt = self.prompt
        if not isinstance(prompt, Action):
            return [prompt, *history] if prompt else history
        if prompt.has_twin:
            return await _steps.invoke(prompt.given, state)
        work = partial(prompt.call, step_in_flow("A prompt"), state, dict)
        made = await _call(work, prompt.is_async)
        # A message plus a list of them is a template, for one.
        return await _steps.invoke(made, state) if isinstance(made, Runnable) else made


class _EitherWay:
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self._work = work

    def invoke(self, state: Any, config: Any = None) -> Any:
        return run_now(self._work(state))

    async def ainvoke(self, state: Any, config: Any = None) -> Any:
        return await self._work(state)


async def _call(fn: Callable[[], Any], awaits: bool) -> Any:
    """A user's sync function may block, so it stays off the event loop."""
    if not _steps.on_loop():
        return fn()
    value = fn() if awaits else await run_in_executor(None, fn)
    return await value if inspect.isawaitable(value) else value


def _with_messages(state: Any, messages: Any) -> Any:
    if isinstance(state, Mapping):
        return {**state, "messages": messages}
    state = copy.copy(state)
    object.__setattr__(state, "messages", messages)
    return state


def _check_is_answered(messages: Sequence[Any]) -> None:
    answered = {each.tool_call_id for each in messages if isinstance(each, ToolMessage)}
    calls = (call for each in messages if isinstance(each, AIMessage) for call in each.tool_calls)
    if missing := [
        f"{each['name']} ({each['id']})" for each in calls if each["id"] not in answered
    ]:
        raise ValueError(
            f"These tool calls have no ToolMessage, which providers refuse: {', '.join(missing)}. "
            "Add one for each, or take out the message that has the calls."
        )


def _why_to_stop(message: AIMessage, history: Sequence[Any], remaining: int | None) -> str | None:
    if not (message.tool_calls or message.invalid_tool_calls):
        return None
    if remaining is not None and remaining < 2:
        return "Sorry, I ran out of steps before I could finish."
    earlier = (each for each in reversed(history) if not isinstance(each, ToolMessage))
    turns = [message, *islice(earlier, _MOST_INVALID_TURNS - 1)]
    if sum(map(_is_unreadable, turns)) == _MOST_INVALID_TURNS:
        return _NO_VALID_CALL
    return None


def _is_stuck(messages: Sequence[Any]) -> bool:
    """Whether the last turns had only calls that made no sense, such as of an unknown tool."""
    turns = 0
    for message in reversed(messages):
        if isinstance(message, AIMessage) and (message.tool_calls or message.invalid_tool_calls):
            if (turns := turns + 1) == _MOST_INVALID_TURNS:
                return True
        elif not (isinstance(message, ToolMessage) and INVALID in message.response_metadata):
            break
    return False


def _is_unreadable(message: Any) -> bool:
    return bool(getattr(message, "invalid_tool_calls", None)) and not message.tool_calls
