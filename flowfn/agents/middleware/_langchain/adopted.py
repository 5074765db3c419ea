"""One of LangChain's middleware, as one of ours."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import langchain
from langchain.agents.middleware import AgentMiddleware as TheirMiddleware
from langchain.agents.middleware import PIIMiddleware

from flowfn._codec.classes import is_a
from flowfn._concurrency.signal import run_now
from flowfn._model.errors import UsageError
from flowfn.agents._steps import on_loop
from flowfn.agents._structured import without_retries
from flowfn.agents.middleware._base import (
    NODE_HOOKS,
    WRAP_HOOKS,
    AgentMiddleware,
    Handler,
    sync_twin,
)
from flowfn.agents.middleware._langchain import consulting, translation
from flowfn.agents.middleware._langchain.context import as_in_langgraph, runtime_in
from flowfn.agents.middleware._langchain.errors import Disguises

TheirHook = Callable[..., Any]

_BY_NAME = ("runtime", "config", "store", "writer")


class Adopted(AgentMiddleware):
    """It has the hooks that the original has, each in the kinds that the original has it in."""

    def __init__(self, original: Any) -> None:
        _refuse_a_leaky_guard(original)
        self.original = original
        self.state_schema = original.state_schema
        self.tools = getattr(original, "tools", ())
        for kind in (*NODE_HOOKS, *WRAP_HOOKS):
            hooks = _hooks_of(original, kind)
            if kind == "wrap_tool_call" and self.tools and not hooks:
                # Its tools may call LangGraph's functions, which need the config that this lends.
                hooks = dict.fromkeys([kind, "a" + kind], _pass_on)
            for name, hook in hooks.items():
                method: Any = partial(_call, kind, hook)
                method = sync_twin(method, wraps=kind in WRAP_HOOKS) if name == kind else method
                setattr(self, name, MethodType(method, self))

    @property
    def name(self) -> str:
        return str(self.original.name)

    def answer_schema(self, question: Any) -> Any:
        """What an answer must be, if the hook that asks does not say."""

    async def call_node(self, hook: TheirHook, state: Any) -> Any:
        with as_in_langgraph(self.answer_schema) as config:
            return await _result(hook(state, **_wanted_by(hook, config)))

    async def call_wrapper(self, hook: TheirHook, request: Any, handler: Handler) -> Any:
        disguises = Disguises()

        async def inner(given: Any) -> Any:
            with disguises.put_on():
                result = await handler(self._passed_on(translation.our_request(given, request)))
            return translation.their_result(result)

        with as_in_langgraph(self.answer_schema) as config, disguises.taken_off():
            shown = translation.their_request(request, runtime_in(config))
            return await _result(hook(shown, inner if on_loop() else lambda r: run_now(inner(r))))

    def _passed_on(self, request: Any) -> Any:
        """A refusal is no valid response, so asking again would hide it from its guard."""
        is_guard = is_a(self.original, "langchain.ModelRefusalMiddleware")
        if not (is_guard and getattr(request, "response_format", None)):
            return request
        return request.override(response_format=without_retries(request.response_format))


def _refuse_a_leaky_guard(original: Any) -> None:
    version = langchain.__version__
    if isinstance(original, PIIMiddleware) and tuple(map(int, version.split(".")[:2])) < (1, 7):
        raise UsageError(
            f"The PIIMiddleware of langchain {version} lets personal data into streams and "
            "summaries here. Import PIIMiddleware from flowfn.agents.middleware instead."
        )


async def _call(kind: str, hook: TheirHook, owner: Adopted, first: Any, second: Any) -> Any:
    if kind in NODE_HOOKS:
        return await owner.call_node(hook, first)
    wrapper = partial(owner.call_wrapper, hook)
    if consulting.asks_a_model(hook):
        return await consulting.recorded(owner.name, wrapper, first, second)
    return await wrapper(first, second)


def _hooks_of(original: Any, kind: str) -> dict[str, TheirHook]:
    hooks = {name: getattr(original, name) for name in (kind, "a" + kind)}
    return {
        name: hook
        for name, hook in hooks.items()
        if getattr(hook, "__func__", None) is not getattr(TheirMiddleware, name)
    }


def _pass_on(request: Any, handler: Callable[[Any], Any]) -> Any:
    return handler(request)


async def _result(given: Any) -> Any:
    return translation.our_result(await given if inspect.isawaitable(given) else given)


def _wanted_by(hook: TheirHook, config: Any) -> dict[str, Any]:
    """The arguments after the state, which LangGraph knows by their names."""
    run = runtime_in(config)
    at_hand = dict(zip(_BY_NAME, (run, config, run.store, run.stream_writer), strict=True))
    _, *rest = inspect.signature(hook).parameters.values()
    wanted = {each.name: at_hand[each.name] for each in rest if each.name in at_hand}
    if rest and "runtime" not in wanted and rest[0].kind is rest[0].POSITIONAL_OR_KEYWORD:
        wanted.setdefault(rest[0].name, run)
    return wanted
