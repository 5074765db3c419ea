"""Answer a call of a task or a flow from the cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from flowfn._cache.keys import Uncacheable, key_of, namespace_of, version_of
from flowfn._cache.kinds import BaseCache, check_cache
from flowfn._lowlevel import Ending, Proceed, RunningStep, Spec, as_wrapper, only_replaying
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import SerializationError, StorageError, UsageError
from flowfn._model.log import log
from flowfn._model.records import IN_EVALUATION
from flowfn._savers.cache_entries import FullKey


@dataclass(frozen=True, kw_only=True)
class CachePolicy:
    """Reuse a result across runs and threads, if the flow has a `cache=`."""

    key_func: Callable[..., object] | None = None
    """Gets the arguments, and returns what identifies the result in their place."""
    ttl: Duration | None = None
    """How long a result is good for. None is for ever."""

    def __post_init__(self) -> None:
        if not (self.key_func is None or callable(self.key_func)):
            raise UsageError(f"key_func= takes a function of the arguments, not {self.key_func!r}.")
        if self.ttl is not None:
            to_seconds(self.ttl, "ttl=")


def cached(spec: Spec, policy: CachePolicy) -> Spec:
    """Add the wrapper that asks the cache. It goes after a flow has provided its own."""
    if isinstance(policy, type) or not (hasattr(policy, "key_func") and hasattr(policy, "ttl")):
        raise UsageError(
            f"cache_policy= takes a CachePolicy, such as CachePolicy(ttl=60), not {policy!r}."
        )
    checked = CachePolicy(key_func=policy.key_func, ttl=policy.ttl)  # It may be LangGraph's.
    return replace(spec, around=(*spec.around, as_wrapper(_Caching(spec, checked))))


class _Caching:
    """The wrapper that answers a try from the cache, or else stores its result there."""

    def __init__(self, spec: Spec, policy: CachePolicy) -> None:
        self._policy = policy
        self._namespace = namespace_of(spec)
        self._version = version_of(spec.fn)
        self._told: set[str] = set()

    async def __call__(self, step: RunningStep, proceed: Proceed) -> Ending:
        run = step.attempt.held_run
        # A case would be served what older code gave, and leave behind what undeployed code gives.
        is_case = run is not None and run.flow.endswith(IN_EVALUATION)
        cache = None if is_case else step.resources.cache
        # A step that is continued must use its own records and answers, and its result is its own.
        if cache is None or only_replaying.get() or step.attempt.journal.scopes.get(step.key):
            return await proceed()
        try:
            check_cache(cache)
            key = self._namespace, (self._version + key_of(step, self._policy.key_func)).hex()
        except Uncacheable as reason:
            if str(reason) not in self._told:
                self._told.add(str(reason))
                log.warning("%s is not cached, as %s.", step.about(), reason)
            return await proceed()
        except Exception as error:
            return Ending(error=error)
        is_redone = step.attempt.journal.was_voided(step.key)
        if not is_redone and (hit := await _look_up(step, cache, key)) is not None:
            step.mark_cached()
            return hit
        taken = step.attempt.messages_taken
        ending = await proceed()
        may_have_mail = taken != step.attempt.messages_taken
        if ending.error is not None or may_have_mail or step.has_changed_arguments(ending.value):
            return ending
        try:
            await cache._set(step.host, {key: (ending.value, self._policy.ttl)})
        except (SerializationError, StorageError) as error:
            log.warning("The result of %s is not cached: %s", step.about(), error)
        return ending


async def _look_up(step: RunningStep, cache: BaseCache, key: FullKey) -> Ending | None:
    try:
        found = await cache._get(step.host, [key])
    except StorageError as error:
        log.warning("%s runs without the cache: %s", step.about(), error)
        return None
    return Ending(found[key]) if key in found else None
