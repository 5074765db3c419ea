"""The choices that users make about tasks and runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypedDict

from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._model.transient import is_transient, retry_after
from flowfn._model.typevars import R, S

Durability = Literal["sync", "async", "exit"]
OnMismatch = Literal["error", "run", "reuse"]
IfUnfinished = Literal["error", "cancel", "continue", "skip", "replace"]


def check_choice(option: str, value: object, choices: Any) -> None:
    allowed = choices.__args__
    if value not in allowed:
        listed = ", ".join(map(repr, allowed))
        raise UsageError(f"{option}={value!r} is not known. Choose one of {listed}.")


def check_on_mismatch(value: object) -> None:
    if value is not None:
        check_choice("on_mismatch", value, OnMismatch)


class MapOptions(TypedDict, total=False):
    shared: Mapping[str, Any] | None
    concurrency: int | None
    rate: float | None
    max_failures: int | None
    progress: bool | str


class RetryPolicy(NamedTuple):
    """When a failed task is tried again, and how long after.

    By default it retries dropped connections, timeouts, HTTP 408, 429 and 5xx responses and
    exceptions of the user's own, but not the built-in errors that point to a bug.
    """

    initial_interval: Duration = 0.5
    backoff_factor: float = 2.0
    max_interval: Duration = 128.0
    max_attempts: int = 3
    """The first try counts."""
    jitter: bool = True
    """Add a random part, of at most the interval or one second."""
    retry_on: type[Exception] | Sequence[type[Exception]] | Callable[[Exception], bool] = (
        is_transient
    )
    retry_after: bool | Callable[[Exception], Duration | None] | None = None
    """Retry an error that has an HTTP Retry-After header, and wait at least that long.

    A function of the error may give the wait instead. None: only if `retry_on` is the default.
    """


Retries = RetryPolicy | Sequence[RetryPolicy] | int | None


def retry_policies(given: Retries) -> tuple[RetryPolicy, ...]:
    if given is None:
        return ()
    if isinstance(given, int) and not isinstance(given, bool):
        # Whoever gives a bare number expects it to hold for any error.
        given = RetryPolicy(max_attempts=given, retry_on=Exception, retry_after=True)
    # A named tuple is one policy, be it ours or LangGraph's.
    is_list = isinstance(given, list | tuple) and not hasattr(given, "max_attempts")
    policies: list[Any] = list(given) if is_list else [given]  # type: ignore[arg-type]
    return tuple(map(_checked, policies))


def _checked(given: Any) -> RetryPolicy:
    if isinstance(given, type) or not hasattr(given, "max_attempts"):
        raise UsageError(
            f"retry_policy takes a RetryPolicy, a list of them or a number, not {given!r}."
        )
    policy = RetryPolicy(**{name: getattr(given, name) for name in given._fields})
    if policy.max_attempts < 1:
        raise UsageError("max_attempts counts the first try, so it must be at least 1.")
    if policy.retry_after is None:
        policy = policy._replace(retry_after=policy.retry_on is is_transient)
    if not (isinstance(policy.retry_after, bool) or callable(policy.retry_after)):
        raise UsageError(f"retry_after= takes a bool or a function, not {policy.retry_after!r}.")
    rule = policy.retry_on
    if not (
        all(isinstance(each, type) for each in rule)
        if isinstance(rule, Sequence)
        else callable(rule)
    ):
        raise UsageError(f"retry_on= takes exception classes or a function, not {rule!r}.")
    to_seconds(policy.initial_interval, "initial_interval")
    to_seconds(policy.max_interval, "max_interval")
    return policy


def retry_delay(policies: Sequence[RetryPolicy], error: Exception, tries: int) -> float | None:
    """The seconds until the next try, by the first policy that covers `error`. None: give up."""
    policy = next((policy for policy in policies if _covers(policy, error)), None)
    if policy is None or tries >= policy.max_attempts:
        return None
    longest = to_seconds(policy.max_interval, "max_interval")
    try:
        growth = float(policy.backoff_factor) ** (tries - 1)
        delay = min(longest, to_seconds(policy.initial_interval, "initial_interval") * growth)
    except OverflowError:
        delay = longest
    delay = max(delay, _asked_to_wait(policy, error) or 0)
    return delay + system_random() * min(delay, 1) if policy.jitter else delay


def system_random() -> float:
    """Not from the module's own generator, whose sequence belongs to users who seed it."""
    from random import SystemRandom

    return SystemRandom().random()


def _asked_to_wait(policy: RetryPolicy, error: Exception) -> float | None:
    if not policy.retry_after:
        return None
    wait = (retry_after if policy.retry_after is True else policy.retry_after)(error)
    return None if wait is None else to_seconds(wait, "retry_after=")


def _covers(policy: RetryPolicy, error: Exception) -> bool:
    if _asked_to_wait(policy, error) is not None:
        return True
    rule = policy.retry_on
    if isinstance(rule, type):
        return isinstance(error, rule)
    if isinstance(rule, Sequence):
        return isinstance(error, tuple(rule))
    return bool(rule(error))


@dataclass(frozen=True, kw_only=True)
class Final(Generic[R, S]):
    """Return `value` to the caller, and keep `save` as the next run's `previous`."""

    value: R
    save: S
