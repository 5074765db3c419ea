"""The dicts of a step's config, which say where it runs without changing what they count as."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_OWN_NAMESPACE = "__flowfn_ns"
_WITHHELD = "__flowfn_withheld"
_PLACE = {"checkpoint_ns", "langgraph_checkpoint_ns", "langgraph_triggers"}


class StepConfig(dict[str, Any]):
    """A config, or a part of one, with entries that hold only for one try of one step.

    Programs pass their config to tasks. So fingerprints and pickles see `lasting()`, which is the
    same in each attempt, whoever traces it.
    """

    def __init__(self, shown: Mapping[str, Any] = {}, lasting: Mapping[str, Any] = {}) -> None:
        super().__init__(shown)
        self._shown, self._lasting = shown, dict(lasting)

    def lasting(self) -> dict[str, Any]:
        """What it was made from, with the changes that it has had since."""
        shown = self._shown
        kept = {k: v for k, v in self._lasting.items() if k in self or k not in shown}
        return kept | {k: v for k, v in self.items() if k not in shown or shown[k] is not v}

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(changes := dict(*args, **kwargs))
        self._lasting.update(changes)

    def __copy__(self) -> StepConfig:
        return StepConfig(dict(self), self.lasting())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.lasting(),)


def lasting(value: dict[Any, Any]) -> dict[Any, Any]:
    """What a dict counts as. A plain copy of a config, as LangChain makes, counts as the config."""
    if type(value) is StepConfig:
        return value.lasting()
    if _OWN_NAMESPACE in value:
        return dict(without_namespace(value))
    if "configurable" not in value or type(metadata := value.get("metadata")) is not dict:
        return value
    if not isinstance(part := value["configurable"], dict) or _OWN_NAMESPACE not in part:
        return value
    # Only a graph's node has always been told its superstep.
    place = _PLACE if "langgraph_path" in metadata else {*_PLACE, "langgraph_step"}
    metadata = {key: metadata[key] for key in metadata if key not in place}
    return {**part.get(_WITHHELD, {}), **value, "metadata": metadata}


def with_namespace(
    configurable: Mapping[str, Any], namespace: str, withheld: Mapping[str, Any] = {}
) -> StepConfig:
    """`withheld` has the caller's entries that a step is not shown. Its copies count them."""
    own: dict[str, Any] = {"checkpoint_ns": namespace, _OWN_NAMESPACE: namespace}
    if withheld:
        own[_WITHHELD] = withheld
    return StepConfig({**configurable, **own}, configurable)


def without_namespace(configurable: Mapping[str, Any]) -> Mapping[str, Any]:
    """A step that passes its config on does not mean to address its own namespace."""
    if _OWN_NAMESPACE not in configurable:
        return configurable
    rest = dict(configurable)
    rest.pop(_WITHHELD, None)
    if rest.pop(_OWN_NAMESPACE) == rest.get("checkpoint_ns"):
        del rest["checkpoint_ns"]
    return rest
