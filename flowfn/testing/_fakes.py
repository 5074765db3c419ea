"""Replace a task's body."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from flowfn._api.task import Task
from flowfn._lowlevel import call_function
from flowfn._lowlevel.decorated import is_async
from flowfn._model.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])


@contextmanager
def fake(task: Task[Any, Any, Any], body: F) -> Iterator[F]:
    """Inside the `with` block, the task runs `body` in place of its own, wherever it is called.

    Its name, retries and recording stay. `body` may be a mock, and may be sync for an async task.
    A method's fake gets `self` too.
    """
    if not isinstance(task, Task) or not callable(body):
        raise UsageError(f"fake() takes a task and a function, not {task!r} and {body!r}.")
    definition = task._definition
    real = definition.spec
    if is_async(body) and not real.is_async:
        raise UsageError(f"{real.label}() is sync, so its fake must be sync too.")

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        result = body(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    # A cache or an executor is passed by: the fake must run, and in this process.
    fn = awaited if real.is_async else body
    definition.spec = replace(real, fn=fn, body=call_function, width=None, around=())
    try:
        yield body
    finally:
        definition.spec = real
