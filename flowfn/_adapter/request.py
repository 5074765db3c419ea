"""The arguments of `invoke` and `stream`, checked."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

from flowfn._adapter.inputs import is_command
from flowfn._api.control import RunControl
from flowfn._lowlevel import RunningStep
from flowfn._model.errors import UsageError
from flowfn._model.options import check_options
from flowfn._model.policies import Durability, check_choice
from flowfn._model.resources import Resources
from flowfn._model.step_config import StepConfig, without_namespace
from flowfn._model.structs import struct

Config = Mapping[str, Any]
StreamMode = Literal[
    "values", "updates", "custom", "messages", "tools", "tasks", "checkpoints", "debug"
]
Modes = StreamMode | Sequence[StreamMode]
Version = Literal["v1", "v2"]


class RunOptions(TypedDict, total=False):
    context: Any
    control: RunControl | None
    durability: Durability | None
    output_keys: str | Sequence[str] | None
    stream_mode: Modes | None
    subgraphs: bool
    version: Version
    print_mode: Modes
    debug: bool | None
    checkpoint_during: bool | None
    interrupt_before: str | Sequence[str] | None
    interrupt_after: str | Sequence[str] | None


class Progress(Protocol):
    """The state of a graph or an agent while it runs."""

    def so_far(self) -> Any:
        """Its output as it stands, with the steps that have finished but are not merged yet."""


class Request:
    """One call of `invoke` or `stream`, checked. `taker` names the method in errors."""

    progress: Progress | None = None
    """The body leaves its state here, as `invoke` returns that even if the run pauses."""

    def __init__(
        self, taker: str, input: Any, config: Config, options: RunOptions, default_mode: StreamMode
    ) -> None:
        check_options(taker, options, RunOptions)
        check_choice("version", options.get("version", "v1"), Version)
        self.input, self.config = input, config
        self.has_new_input = input is not None and not is_command(input)
        """Whether it begins a run. Otherwise it continues one."""
        self.thread_id = thread_of(config)
        self.context = options.get("context")
        self.control = options.get("control")
        if not (self.control is None or hasattr(self.control, "drain_reason")):
            raise UsageError(f"control= takes a RunControl, not {self.control!r}.")
        self.output_keys = options.get("output_keys")
        self.is_v2 = options.get("version") == "v2"
        self.subgraphs = options.get("subgraphs")
        self.breakpoints = options.get("interrupt_before"), options.get("interrupt_after")

        durability = options.get("durability")
        if (during := options.get("checkpoint_during")) is not None:
            message = "checkpoint_during= is deprecated. Write durability=."
            warnings.warn(message, DeprecationWarning, stacklevel=4)
            durability = durability or ("async" if during else "exit")
        self.durability: Durability = durability or "sync"
        check_choice("durability", self.durability, Durability)

        mode = options.get("stream_mode")
        self.modes = _modes("stream_mode", default_mode if mode is None else mode)
        self.names_modes = isinstance(mode, list | tuple)
        """Whether each chunk says which mode it is of."""
        self.wants_chunks = self.names_modes or self.modes != ("values",)
        """Whether even `invoke` is to return a stream's chunks."""
        self.printed = _modes("print_mode", options.get("print_mode", ()))
        if options.get("debug"):
            self.printed += ("updates", "values")

    def so_far(self) -> Any:
        return self.progress.so_far() if self.progress else {}


@struct(kw_only=True)
class RequestResources(Resources):
    """How a request reaches the body of its flow."""

    request: Request


def request_of(step: RunningStep) -> Request | None:
    """The request that a flow's body serves, if it is the run's own flow."""
    given = step.resources
    return given.request if step.is_root and isinstance(given, RequestResources) else None


def _modes(option: str, given: Any) -> tuple[StreamMode, ...]:
    modes = tuple(given) if isinstance(given, list | tuple) else (given,)
    for mode in modes:
        check_choice(option, mode, StreamMode)
    return modes


def thread_of(config: Config) -> Any:
    return (config.get("configurable") or {}).get("thread_id")


_SETTINGS = ("callbacks", "max_concurrency", "recursion_limit", "run_id", "run_name")


def merged(*configs: Config | None) -> Config:
    """Later ones win. As in LangChain, a key that is not known belongs in `configurable`."""
    whole: dict[str, Any] = {}
    for config in configs:
        if config is None:
            continue
        if not isinstance(config, Mapping):
            raise UsageError(
                f"A config is a dict, as in {{'configurable': {{'thread_id': '1'}}}}, not "
                f"{config!r}. A flow takes one input here, so put several values in a dict."
            )
        for key, value in config.items():
            if value is not None:
                _merge(whole, key, value)
    limit = whole.get("max_concurrency", 1)
    if not isinstance(limit, int) or limit < 1:
        raise UsageError(f"max_concurrency takes a whole number of at least 1, not {limit!r}.")
    return whole


def joined_callbacks(first: Any, second: Any) -> Any:
    """Each is a list of handlers, a manager or None. A later manager has an earlier one's."""
    if not (first and second):
        return second or first
    if isinstance(first, list) and isinstance(second, list):
        return first + [each for each in second if each not in first]
    if not (isinstance(first, list) or isinstance(second, list)):
        return second
    handlers, manager = (
        (first, second.copy()) if isinstance(first, list) else (second, first.copy())
    )
    for handler in handlers:
        manager.add_handler(handler, inherit=True)
    return manager


def _as_given(part: Mapping[str, Any]) -> Mapping[str, Any]:
    """A part of a config, without what it says of the step that has passed it on."""
    return part.lasting() if isinstance(part, StepConfig) else without_namespace(part)


def _merge(whole: dict[str, Any], key: str, value: Any) -> None:
    if key == "callbacks" and not (isinstance(value, list) or hasattr(value, "add_handler")):
        raise UsageError(f"config['callbacks'] takes a list of handlers, as in [{value!r}].")
    if key in ("configurable", "metadata"):
        if not isinstance(value, Mapping):
            raise UsageError(f"config[{key!r}] takes a dict, not {value!r}.")
        whole[key] = {**whole.get(key, {}), **_as_given(value)}
    elif key == "tags":
        whole[key] = list(dict.fromkeys([*whole.get(key, ()), *value]))
    elif key == "callbacks":
        whole[key] = joined_callbacks(whole.get(key), value)
    elif key in _SETTINGS:
        whole[key] = value
    else:
        _merge(whole, "configurable", {key: value})
