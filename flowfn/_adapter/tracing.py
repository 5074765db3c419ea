"""One call of `invoke` or `stream` as the root of LangChain's tree, over all its attempts."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flowfn._api.callbacks import ChainRun
from flowfn._api.places import kind_of
from flowfn._hosts.calling import Raised
from flowfn._lowlevel import Host
from flowfn._model.outcome import Interrupt, Outcome

if TYPE_CHECKING:
    from uuid import UUID

    from flowfn._adapter.chunks import Translator
    from flowfn._adapter.request import Request
    from flowfn._adapter.state.methods import AnyFlow


@dataclass(frozen=True)
class GraphResumeEvent:
    """What a handler's `on_resume` is told. `run_id` is that of the root of the call's tree."""

    run_id: UUID
    status: str
    checkpoint_id: str
    checkpoint_ns: tuple[str, ...]


@dataclass(frozen=True)
class GraphInterruptEvent:
    """What a handler's `on_interrupt` is told."""

    run_id: UUID
    status: str
    checkpoint_id: str
    checkpoint_ns: tuple[str, ...]
    interrupts: tuple[Interrupt, ...]


async def run_traced(
    host: Host,
    flow: AnyFlow,
    request: Request,
    translator: Translator | None,
    run: Callable[[Host], Awaitable[Outcome[Any]]],
) -> Outcome[Any]:
    thread = {} if request.thread_id is None else {"thread_id": request.thread_id}
    metadata = {**thread, **kind_of(flow._program.spec.tag).metadata}
    root = ChainRun(host, {"metadata": metadata}, request.config)
    await root.start(flow._call_name, request.input)
    if translator is not None:
        translator.tap = root.send

    async def tell(method: str, event: type, *more: Any) -> None:
        if handlers := root.handlers_with(method):
            checkpoint = ""
            if flow.checkpointer is not None and thread:
                snapshot = await flow._get_state(host, request.config, subgraphs=False)
                checkpoint = snapshot.config["configurable"].get("checkpoint_id", "")
            await root.tell(handlers, method, event(root.id, "pending", checkpoint, (), *more))

    try:
        if not request.has_new_input:
            await tell("on_resume", GraphResumeEvent)
        with root.as_parent(is_root=True):
            outcome = await run(host)
        if outcome.interrupts:
            await tell("on_interrupt", GraphInterruptEvent, tuple(outcome.interrupts))
    except BaseException as error:
        await root.fail(error.error if isinstance(error, Raised) else error)
        raise
    await root.end(outcome.value if outcome.status == "done" else request.so_far())
    return outcome
