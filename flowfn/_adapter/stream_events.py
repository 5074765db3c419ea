"""`astream_events`, which LangChain makes from a stream and the callbacks of its run."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing
from typing import Any

from langchain_core.runnables import Runnable

from flowfn._adapter.request import Config
from flowfn._model.errors import UsageError

FILTERS = [f"{way}_{by}" for way in ("include", "exclude") for by in ("names", "types", "tags")]

Stream = Callable[[Any, Config], Any]


def events_of(
    stream: Stream, input: Any, config: Config, version: str, filters: Mapping[str, Any]
) -> AsyncIterator[Any]:
    if version != "v2":
        raise UsageError(f'astream_events() has only version="v2", and not {version!r}.')
    for name, given in filters.items():
        if isinstance(given, str):
            raise UsageError(f"{name}= takes a list, as in [{given!r}].")
    callbacks: Any = {"callbacks": config.get("callbacks")}
    return _Streamer(stream, config).astream_events(input, callbacks, version="v2", **filters)


class _Streamer(Runnable[Any, Any]):
    """Takes only the callbacks from LangChain, whose other defaults are not a flow's."""

    def __init__(self, stream: Stream, config: Config) -> None:
        self._stream, self._config = stream, config

    def invoke(self, input: Any, config: Any = None, **options: Any) -> Any:
        raise NotImplementedError

    async def astream(self, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
        """The run shows the handler its chunks itself, so that they keep their place in time."""
        stream = self._stream(input, {**self._config, "callbacks": config["callbacks"]})
        async with aclosing(stream):
            async for _ in stream:
                pass
        yield None
