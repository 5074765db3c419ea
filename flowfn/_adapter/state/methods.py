"""A flow's state methods: reading a thread's checkpoints and editing them.

Each imports what it needs when it is called, as most programs call none.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flowfn._adapter.request import Config, merged
from flowfn._adapter.state.configs import configurable, flow_labels, wanted_checkpoint
from flowfn._api.flow import BaseFlow, FlowOptions
from flowfn._api.operations import Operations, Records
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host
from flowfn._model.errors import UsageError
from flowfn._model.records import Run
from flowfn._model.typevars import P, R, T
from flowfn._runs.execution import Arguments
from flowfn._savers.tables import Tables

if TYPE_CHECKING:
    from flowfn._adapter.state.checkpoints import Checkpoint
    from flowfn._adapter.state.shapes import StateSnapshot, StateUpdate
    from flowfn._adapter.state.snapshots import Pages

Supersteps = Sequence[Sequence["StateUpdate"]]


class StateMethods(BaseFlow[P, T, R]):
    """`get_state`, `get_state_history` and `update_state`. None of them runs the flow."""

    config: Config | None = None
    """What `with_config` has bound."""
    _has_subgraphs = False
    """Whether the flows inside it may have checkpoints."""

    def __init__(
        self, fn: Callable[P, Any], remake: Callable[..., Any], options: FlowOptions
    ) -> None:
        super().__init__(fn, remake, options)
        flow_labels[self.name] = self._program.spec.label

    def get_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        """The thread at its newest checkpoint, or at the config's `checkpoint_id`.

        Where there is no such thread or checkpoint, the snapshot is empty.
        """
        return blocking(self._get_state, config, subgraphs)

    async def aget_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        return await awaiting(self._get_state, config, subgraphs)

    def get_state_history(
        self,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Iterator[StateSnapshot]:
        """The thread's checkpoints on all branches, newest first, read as they are asked for.

        Args:
            filter: Only those whose metadata has these items.
            before: Only those older than this config's checkpoint.
            limit: At most this many.
        """
        from flowfn._adapter.state.snapshots import present

        pages = self._pages(config, filter, before, limit)
        while page := blocking(pages.next):
            yield from (present(pages.operations, each) for each in page)

    async def aget_state_history(
        self,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[StateSnapshot]:
        from flowfn._adapter.state.snapshots import present

        pages = self._pages(config, filter, before, limit)
        while page := await awaiting(pages.next):
            for each in page:
                yield present(pages.operations, each)

    def update_state(
        self, config: Config, values: Any, as_node: str | None = None, task_id: str | None = None
    ) -> dict[str, Any]:
        """Add a checkpoint as if the flow had returned `values`, and return its config.

        The next run gets them as `previous`. An unfinished run is cancelled.
        """
        from flowfn._adapter.state.shapes import StateUpdate

        return self.bulk_update_state(config, [[StateUpdate(values, as_node)]])

    async def aupdate_state(
        self, config: Config, values: Any, as_node: str | None = None, task_id: str | None = None
    ) -> dict[str, Any]:
        from flowfn._adapter.state.shapes import StateUpdate

        return await self.abulk_update_state(config, [[StateUpdate(values, as_node)]])

    def bulk_update_state(self, config: Config, supersteps: Supersteps) -> dict[str, Any]:
        """Add a checkpoint for each list of updates, and return the config of the last."""
        return blocking(self._edit, config, _checked(supersteps))

    async def abulk_update_state(self, config: Config, supersteps: Supersteps) -> dict[str, Any]:
        return await awaiting(self._edit, config, _checked(supersteps))

    def _arguments(self, input: Any) -> Arguments:
        """The arguments of a run that begins with this input."""
        return (input,), {}

    async def _checkpoints(self, tables: Tables, do: Records, run: Run) -> list[Checkpoint]:
        """A run's checkpoints. A subclass that has others overrides this and `_edit`."""
        from flowfn._adapter.state import checkpoints

        return await checkpoints.of_flow(tables, do, run)

    async def _get_state(self, host: Host, config: Config, subgraphs: bool) -> StateSnapshot:
        from flowfn._adapter.state import checkpoints
        from flowfn._adapter.state.shapes import StateSnapshot
        from flowfn._adapter.state.snapshots import Pages, inner_state, present

        do, settings = self._on_thread(config), configurable(config)
        wanted = wanted_checkpoint(config)
        if namespace := checkpoints.namespace_of(config):
            caller = settings.get("checkpoint_map", {}).get("")
            for found in await Pages(do, self._checkpoints, caller, limit=1).next(host):
                if of_inner_flow := inner_state(present(do, found, subgraphs=True), namespace):
                    return of_inner_flow
        for found in await Pages.at(do, self._checkpoints, config, limit=1).next(host):
            whole, is_newest = present(do, found, subgraphs=subgraphs), not wanted
            return found.amended(whole, subgraphs=subgraphs, is_newest=is_newest)
        asked = {**config, "configurable": {**settings, "thread_id": do.address.thread}}
        return StateSnapshot({}, (), asked, None, None, None, (), ())

    async def _edit(self, host: Host, config: Config, supersteps: Supersteps) -> dict[str, Any]:
        if any(len(updates) > 1 for updates in supersteps):
            raise UsageError("A flow has one node, so each superstep takes one update.")
        for ((values, as_node, _),) in supersteps:
            added = await self._update_state(host, config, values, as_node)
            config = merged(config, added)
        return added

    async def _update_state(
        self, host: Host, config: Config, values: Any, as_node: str | None
    ) -> dict[str, Any]:
        from flowfn._adapter.state import branches, checkpoints
        from flowfn._adapter.state.snapshots import config_of

        do, name = self._on_thread(config), self._program.spec.label
        if as_node not in (None, name):
            raise UsageError(f"A flow has one node, {name!r}, so leave out as_node={as_node!r}.")
        run = await branches.update(host, do, config, values, self._checkpoints)
        return config_of(run.thread, checkpoints.checkpoint_id(run, checkpoints.END))

    def _pages(
        self,
        config: Config,
        filter: Mapping[str, Any] | None,
        before: Config | None,
        limit: int | None,
    ) -> Pages:
        from flowfn._adapter.state import checkpoints
        from flowfn._adapter.state.snapshots import Pages

        do = self._on_thread(config)
        if checkpoints.namespace_of(config) and not self._has_subgraphs:
            raise UsageError("An inner flow has no history of its own. See the thread's steps().")
        return Pages.at(do, self._checkpoints, config, before=before, filter=filter, limit=limit)

    @property
    def _call_name(self) -> str:
        """The name of the root of a call's events, and of its schemas. Programs filter by it."""
        return self.name if self._is_named() else "LangGraph"

    def _is_named(self) -> bool:
        return self._options.get("name") is not None

    def _on_thread(self, config: Config) -> Operations:
        config = merged(self.config, config)
        if self.checkpointer is None:
            raise UsageError(
                f"{self.__name__} has no checkpointer, so it keeps no state. Give it one, as in "
                "@entrypoint(checkpointer='runs.db')."
            )
        if (thread_id := configurable(config).get("thread_id")) is None:
            raise UsageError(
                "State belongs to a thread: pass {'configurable': {'thread_id': ...}}."
            )
        return self._operations(thread_id)


def _checked(supersteps: Supersteps) -> Supersteps:
    from flowfn._adapter.state.shapes import to_state_update

    if not supersteps or not all(supersteps):
        raise ValueError(
            f"No {'updates' if supersteps else 'supersteps'} provided. Pass a list of supersteps, "
            "each a list of StateUpdate(values, as_node)."
        )
    return [list(map(to_state_update, updates)) for updates in supersteps]


AnyFlow = StateMethods[..., Any, Any]
"""All that an invocation needs of a flow."""
