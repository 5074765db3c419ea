"""A flow, with LangGraph's methods."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Generator, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, overload

from flowfn._adapter import langchain, output_keys
from flowfn._adapter.chaining import Chainable
from flowfn._adapter.inputs import INTERRUPT, edits_state
from flowfn._adapter.invocation import Invocation, enclosing_node, is_nested
from flowfn._adapter.request import Config, Request, RunOptions, StreamMode, merged
from flowfn._api.flow import FlowOptions
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host, Settings
from flowfn._model.errors import UsageError
from flowfn._model.outcome import Interrupt
from flowfn._model.typevars import P, Q, R, S, T
from flowfn._runs.execution import Arguments

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from flowfn._adapter.channel import Channel
    from flowfn._adapter.chunks import Translator
    from flowfn._adapter.nested import InnerCall
    from flowfn._adapter.streams import AsyncStream
    from flowfn._children.future import ChildFuture
    from flowfn._drawing.diagram import Graph


Configs = Config | Sequence[Config] | None


class Flow(Chainable[P, T, R]):
    """A function under `@entrypoint`."""

    def __init__(
        self, fn: Callable[P, Any], remake: Callable[..., Any], options: FlowOptions
    ) -> None:
        super().__init__(fn, remake, options)
        if (modes := options.get("store_stream", False)) is not False:
            from flowfn._adapter.stored_stream import with_stored_stream

            self._program.spec = with_stored_stream(self._program.spec, modes)

    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> Flow[P, T, R]: ...
    @overload
    def __get__(
        self: Flow[Concatenate[S, Q], T, R], instance: S, owner: type | None = None, /
    ) -> Flow[Q, T, R]: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        return self._bind(instance, owner)

    def spawn(self, /, *args: P.args, **kwargs: P.kwargs) -> ChildFuture[T]:
        """In a flow, start a child run on a thread of its own, once. Any worker may execute it."""
        from flowfn._children.spawning import spawn

        return spawn(self, (args, kwargs))

    def invoke(
        self, input: Any, config: Config | None = None, **options: Unpack[RunOptions]
    ) -> Any:
        """Run with one input, on the thread `config["configurable"]["thread_id"]`.

        A `Command` answers the thread's interrupts, and None continues its run. Returns the
        flow's value, or `{"__interrupt__": [...]}` if it paused. With a `stream_mode`, returns
        the list of that stream's chunks.
        """
        request = self._request("invoke()", input, config, options, "values")
        if request.wants_chunks:
            return list(self._stream(request))
        return blocking(self._invoke, request)

    async def ainvoke(
        self, input: Any, config: Config | None = None, **options: Unpack[RunOptions]
    ) -> Any:
        request = self._request("ainvoke()", input, config, options, "values")
        if request.wants_chunks:
            return [chunk async for chunk in self._astream(request)]
        return await awaiting(self._invoke, request)

    def stream(
        self, input: Any, config: Config | None = None, **options: Unpack[RunOptions]
    ) -> Generator[Any, None, None]:
        """Like `invoke`, but yield chunks while the run goes on. Leaving early keeps it resumable.

        Args:
            stream_mode: "updates" (the default), "values", "custom", "messages", "tools",
                "tasks", "checkpoints" or "debug". With a list, each chunk is `(mode, data)`.
            subgraphs: Also yield the chunks of inner flows. Each begins with its namespace.
        """
        request = self._request("stream()", input, config, options, "updates")
        return self._stream(request)

    def astream(
        self, input: Any, config: Config | None = None, **options: Unpack[RunOptions]
    ) -> AsyncStream:
        request = self._request("astream()", input, config, options, "updates")
        return self._astream(request)

    def astream_events(
        self,
        input: Any,
        config: Config | None = None,
        *,
        version: str = "v2",
        **options: Any,
    ) -> AsyncIterator[Any]:
        """Like `astream`, but yield LangChain's events: of the flow, its steps, models and tools.

        It takes the options of `astream`, and LangChain's filters, such as `include_names=`.
        """
        langchain.require("astream_events() yields LangChain's events.")
        from flowfn._adapter.stream_events import FILTERS, events_of

        filters = {name: options.pop(name) for name in FILTERS if name in options}
        given: Any = options
        whole = self._request("astream_events()", input, config, given, "updates").config
        return events_of(partial(self.astream, **options), input, whole, version, filters)

    def batch(
        self,
        inputs: Iterable[Any],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **options: Unpack[RunOptions],
    ) -> list[Any]:
        """`invoke` for each input, concurrently. Give one config, or one for each input."""
        from flowfn._adapter.background import batch

        calls = self._calls(inputs, config, options)
        return blocking(batch, calls, self._output, return_exceptions)

    async def abatch(
        self,
        inputs: Iterable[Any],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **options: Unpack[RunOptions],
    ) -> list[Any]:
        from flowfn._adapter.background import batch

        calls = self._calls(inputs, config, options)
        return await awaiting(batch, calls, self._output, return_exceptions)

    def with_config(self, config: Config | None = None, **more: Any) -> Self:
        """The same flow, with defaults for the config of `invoke`, `stream` and `batch`."""
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), config=merged(self.config, config, more))
        return bound

    def get_graph(self, config: Config | None = None, *, xray: int | bool = False) -> Graph:
        """The flow as one node. `thread.graph()` draws what a run really did."""
        from flowfn._drawing.diagram import flow_graph

        return flow_graph(self._program.spec.label)

    async def aget_graph(self, config: Config | None = None, *, xray: int | bool = False) -> Graph:
        return self.get_graph(config, xray=xray)

    # What a subclass with other outputs overrides

    _invocation: type[Invocation] = Invocation

    input_channels = "__start__"

    @property
    def output_channels(self) -> str | list[str]:
        """What `output_keys=` may name: the keys of its output, or one name for the whole."""
        return "__end__"

    def _output(
        self, request: Request, value: Any, interrupts: Sequence[Interrupt] | None = None
    ) -> Any:
        """What `invoke` returns. `interrupts` is None unless the run waits."""
        value = output_keys.of_state(request.output_keys, value)
        if request.is_v2:
            from flowfn._adapter.state.shapes import GraphOutput

            return GraphOutput(value, tuple(interrupts or ()))
        if interrupts is None:
            return value
        return {**(value if isinstance(value, dict) else {}), INTERRUPT: list(interrupts)}

    def _check(self, request: Request) -> None:
        """Refuse a bad request, before it can supersede a run that waits."""
        if any(request.breakpoints):
            raise UsageError(
                f"{self.__name__} is a function, with no nodes to stop before or after. Call "
                "interrupt() in it, where it is to wait."
            )
        if edits_state(request.input):
            raise UsageError(
                f"{self.__name__} is a function, with no state to update and no nodes to go to. "
                "Pass Command(resume=...) alone."
            )

    # The rest

    def _request(
        self, taker: str, input: Any, config: Config | None, options: RunOptions, mode: StreamMode
    ) -> Request:
        request = Request(taker, input, merged(self.config, config), options, mode)
        if (keys := request.output_keys) is not None:
            request.output_keys = output_keys.checked(keys, self.output_channels, self.name)
        self._check(request)
        return request

    def _calls(
        self, inputs: Iterable[Any], config: Configs, options: RunOptions
    ) -> list[Invocation | InnerCall]:
        inputs = list(inputs)
        configs = config if isinstance(config, Sequence) else [config] * len(inputs)
        if len(configs) != len(inputs):
            raise UsageError(f"batch() has {len(inputs)} inputs, but {len(configs)} configs.")
        pairs = zip(inputs, configs, strict=True)
        requests = [self._request("batch()", *pair, options, "values") for pair in pairs]
        if any(request.wants_chunks for request in requests):
            raise UsageError("batch() does not stream. Call stream() for each input.")
        return [self._call_for(request, None) for request in requests]

    def _call_for(self, request: Request, translator: Translator | None) -> Invocation | InnerCall:
        if not is_nested(self, request):
            return self._invocation(self, request, translator)
        from flowfn._adapter.nested import InnerCall

        return InnerCall(self, request, translator)

    def _stream(self, request: Request) -> Generator[Any, None, None]:
        from flowfn._adapter.streams import sync_stream

        return sync_stream(partial(self._connect, request))

    def _astream(self, request: Request) -> AsyncStream:
        from flowfn._adapter.streams import AsyncStream

        return AsyncStream(partial(self._connect, request))

    def _connect(self, request: Request, channel: Channel | None) -> Invocation | InnerCall:
        from flowfn._adapter.chunks import Translator

        return self._call_for(request, Translator(self._program.spec, request, channel))

    async def _invoke(self, host: Host, request: Request) -> Any:
        prints = request.printed and not is_nested(self, request)
        call = self._connect(request, None) if prints else self._call_for(request, None)
        return self._output(request, *await call.result(host))

    async def _run_directly(self, host: Host, arguments: Arguments) -> Any:
        if (node := enclosing_node(self, {})) is None:
            return await super()._run_directly(host, arguments)
        from flowfn._adapter.embedding import run_in_node

        return (await run_in_node(host, node, self, arguments, Settings())).value
