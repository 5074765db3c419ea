"""A flow, with LangGraph's methods."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from flowfn._adapter.command import Command, answers_in
from flowfn._api.flow import BaseFlow
from flowfn._engine.host import Host
from flowfn._engine.spec import Settings
from flowfn._hosts.calling import awaiting, blocking
from flowfn._model.errors import UsageError
from flowfn._model.outcome import Outcome
from flowfn._model.policies import Durability, check_choice

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S")

Config = Mapping[str, Any]


class Flow(BaseFlow[P, T, R]):
    """A function under `@entrypoint`."""

    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> Flow[P, T, R]: ...
    @overload
    def __get__(
        self: Flow[Concatenate[S, Q], T, R], instance: S, owner: type | None = None, /
    ) -> Flow[Q, T, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> Flow[P, T, R]: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        return self._bind(instance)

    def invoke(
        self, input: Any, config: Config | None = None, *, durability: Durability | None = None
    ) -> Any:
        """Run with one input, or resume with a `Command`, on `config["configurable"]["thread_id"]`.

        Returns the flow's value, or `{"__interrupt__": [...]}` if it paused.
        """
        return blocking(self._invoke, input, config or {}, durability)

    async def ainvoke(
        self, input: Any, config: Config | None = None, *, durability: Durability | None = None
    ) -> Any:
        return await awaiting(self._invoke, input, config or {}, durability)

    async def _invoke(
        self, host: Host, input: Any, config: Config, durability: Durability | None
    ) -> Any:
        check_choice("durability", durability or "sync", Durability)
        settings = Settings(durability or "sync")
        thread_id = config.get("configurable", {}).get("thread_id")
        outcome: Outcome[Any]
        if self.checkpointer is None:
            if isinstance(input, Command):
                raise UsageError(
                    f"{self.__name__} has no checkpointer, so there is no run to resume. Give it "
                    "one, as in @entrypoint(checkpointer='runs.db')."
                )
            outcome = await self._run_unstored(host, ((input,), {}), settings)
        elif thread_id is None:
            raise UsageError(
                f"{self.__name__} has a checkpointer, so invoke() needs a thread: pass "
                "config={'configurable': {'thread_id': ...}}."
            )
        else:
            do = self._operations(thread_id, settings=settings, if_unfinished="cancel")
            if isinstance(input, Command):
                outcome = await do.resume(host, answers_in(input))
            else:
                outcome = await do.start(host, ((input,), {}))
        if outcome.status in ("paused", "sleeping"):
            return {"__interrupt__": list(outcome.interrupts)}
        return outcome.value
