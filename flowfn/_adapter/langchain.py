"""What flowfn knows of LangChain, which it imports only for a program that uses it."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import Any, cast

from flowfn._adapter.request import Config, joined_callbacks
from flowfn._model.errors import UsageError


def reaching_models(config: Config, modes: Collection[str]) -> AbstractContextManager[None]:
    """Have models and tools that are called in here get the config, and feed these modes."""
    is_loaded = "langchain_core.runnables.config" in sys.modules
    shares_config = bool(config and (config.get("callbacks") or is_loaded))
    return _reaching(config, modes, shares_config) if modes or shares_config else nullcontext()


@contextmanager
def _reaching(config: Config, modes: Collection[str], shares_config: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if modes:
            from flowfn._adapter.tokens import listen

            listen(stack, modes)
        if shares_config:
            from langchain_core.runnables.config import var_child_runnable_config as ambient

            from flowfn._api.places import langchain_config

            outer = langchain_config()
            own = {key: config[key] for key in config.keys() - {"run_id", "run_name"}}
            own["callbacks"] = joined_callbacks(outer.get("callbacks"), config.get("callbacks"))
            stack.callback(ambient.reset, ambient.set(cast(Any, {**outer, **own})))
        yield


def heard_callbacks() -> ModuleType | None:
    """The module that makes the tree of callbacks, if a handler would hear them here."""
    if "langchain_core" not in sys.modules:
        return None
    from flowfn._api import callbacks

    return callbacks if callbacks.are_heard() else None


def require(why: str) -> None:
    try:
        import langchain_core  # noqa: F401
    except ImportError:
        from flowfn._model.extras import how_to_install

        raise UsageError(f"{why} LangChain is missing. {how_to_install('agents')}") from None
