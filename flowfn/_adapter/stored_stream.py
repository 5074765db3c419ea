"""`store_stream=`: a flow listens to its own run as `stream()` would, and stores the chunks."""

from __future__ import annotations

import sys
import threading
from dataclasses import replace
from typing import Any

from flowfn._adapter import langchain
from flowfn._adapter.chunks import Translator
from flowfn._adapter.inputs import INTERRUPT
from flowfn._adapter.request import Request, RunOptions, StreamMode
from flowfn._lowlevel import Ending, Proceed, RunningStep, Spec, as_wrapper
from flowfn._model.errors import UsageError
from flowfn._model.events import Event
from flowfn._streams.recording import Recorder

_MODES: tuple[StreamMode, ...] = ("custom", "updates", "messages")
_OF_A_MESSAGE = "tool_calls", "tool_call_chunks", "tool_call_id", "name"


def with_stored_stream(spec: Spec, option: Any) -> Spec:
    is_list = isinstance(option, list | tuple) and all(mode in _MODES for mode in option)
    if not (option is True or is_list):
        raise UsageError(
            f"store_stream= takes True, False or a list of some of {list(_MODES)}, not {option!r}."
        )

    async def record(step: RunningStep, proceed: Proceed) -> Ending:
        if not step.is_root or step.attempt.held_run is None:
            return await proceed()
        has_models = "langchain_core" in sys.modules
        modes = option if is_list else [m for m in _MODES if has_models or m != "messages"]
        with langchain.reaching_models({}, modes):
            sink = _Sink(step, modes)
            with step.attempt.listening(sink.hear), step.attempt.witnessing(sink.witness):
                return await proceed()

    return replace(spec, around=(as_wrapper(record), *spec.around))


class _Sink:
    """Stands where a stream's channel would. It never makes a writer wait."""

    def __init__(self, root: RunningStep, modes: list[StreamMode]) -> None:
        options = RunOptions(stream_mode=modes, subgraphs=True, version="v2")
        request = Request("store_stream=", None, {}, options, "updates")
        self._translate = Translator(root.spec, request, self)
        self._translate.is_witness = True
        self._translate.open(root.id)
        self._recorder = root.attempt.local(Recorder)
        self._recorder.mark("attempt")
        self._heard = threading.local()  # A chunk is put on the thread that its event came on.
        self.hear(Event("started", (), root.try_number, root.args, root.kwargs))

    def hear(self, event: Event) -> None:
        # It has witnessed each recorded result, so that no kill can part that from its chunks.
        if event.kind != "ended" or event.error is not None:
            self.translate(event)

    def witness(self, event: Event) -> None:
        if event.error is None:
            self.translate(event)

    def translate(self, event: Event) -> None:
        self._heard.step = (event.path[-1].id, event.attempt) if event.path else (None, None)
        self._translate(event)

    def put(self, item: Any) -> None:
        mode, data = item["type"], item["data"]
        if mode == "updates" and INTERRUPT in data:
            return  # The run's status tells of that, once the question is stored.
        step_id, tries = self._heard.step
        shown = _token(*data) if mode == "messages" else data
        self._recorder.add(mode, shown, step_id=step_id, attempts=tries, namespace=item["ns"])

    def wait_for_room(self) -> None:
        pass


def _token(message: Any, metadata: dict[str, Any]) -> dict[str, Any]:
    """The metadata is left out: it is larger than the token, and may hold the config's secrets."""
    return {
        "id": message.id,
        "type": message.type,
        "content": message.content,
        "node": metadata["langgraph_node"],
        **{name: value for name in _OF_A_MESSAGE if (value := getattr(message, name, None))},
        **({"agent": metadata["lc_agent_name"]} if "lc_agent_name" in metadata else {}),
        **({"retried": True} if metadata.get("retried") else {}),
    }
