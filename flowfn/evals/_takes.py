"""How the inputs of a case, and the columns of a file, meet a flow's parameters."""

from __future__ import annotations

import re
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from flowfn._api.flow import AnyFlow
from flowfn._api.parameters import Misfit, Parameter, Parameters
from flowfn._api.places import StepKind
from flowfn._codec.annotations import resolved, signature
from flowfn._codec.answers.schema import conform
from flowfn._codec.answers.type_schema import Member, Shape, members_of, shape_of
from flowfn._model.errors import InvalidAnswer, UsageError


class Takes:
    """What a flow takes, and what it says that it returns."""

    def __init__(self, flow: AnyFlow) -> None:
        spec = flow._program.spec
        declared, skipped = signature(spec.fn), len(flow._receiver)
        parameters = Parameters(spec.fn, skipped)
        self.is_state = isinstance(spec.tag, StepKind)
        """Whether it is a graph or an agent, which takes its inputs whole, whatever their keys."""
        own = list(declared.parameters.values())[skipped:]
        own = [each for each in own if each.name not in parameters.injected]
        self._signature = declared.replace(parameters=own)
        self.takes_any_name = any(each.kind is each.VAR_KEYWORD for each in own)
        self.parameters = {
            each.name: Member(parameters.named(each.name).hint, each.default is each.empty)
            for each in own
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }
        self.first = next((each.hint for each in self.parameters.values()), Any)
        is_declared = declared.return_annotation is not declared.empty
        self.returns = resolved(declared.return_annotation, flow.fn, Any) if is_declared else Any
        needs_one = not any(each.required for each in list(self.parameters.values())[1:])
        state = getattr(getattr(flow, "builder", None), "input_schema", None)
        self.fields = _fields(self.first, state) if self.parameters and needs_one else None
        """If one dict or record is all that it needs, its fields. Empty if they are not known."""

    def are_named(self, inputs: Any) -> bool:
        """Whether `inputs` holds the arguments by name. If not, it is the first argument."""
        if self.is_state or not isinstance(inputs, Mapping):
            return False
        if self.takes_any_name or self.fields is None:
            return True
        return next(iter(self.parameters)) in inputs and inputs.keys() <= self.parameters.keys()

    def arguments(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call that a case stands for. It raises `Misfit` if the flow cannot take it."""
        args: tuple[Any, ...]
        if self.are_named(inputs):
            args, kwargs = (), dict(inputs)
        else:
            is_spread = type(inputs) is tuple and len(self.parameters) != 1
            args, kwargs = inputs if is_spread else (inputs,), {}
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self.parameters) or "nothing"
            raise Misfit(f"The inputs do not fit the flow, which takes {names}: {error}.") from None
        return args, kwargs

    def inputs_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The inputs that stand for a call: the reverse of `arguments`."""
        inputs: Any
        if len(args) == 1 and not (kwargs or self.are_named(args[0]) or type(args[0]) is tuple):
            inputs = args[0]
        elif len(args) > len(self.parameters) and not kwargs:
            inputs = tuple(args)
        else:
            inputs = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        if sum(map(len, self.arguments(inputs))) != len(args) + len(kwargs):
            raise Misfit("Its arguments can be given neither all by name nor all in order.")
        return inputs

    def converted(self, inputs: Any) -> Any:
        """Inputs that were read from a file, as the types that the annotations name."""
        if not self.are_named(inputs):
            return convert(inputs, self.first, "inputs")
        hints = {name: each.hint for name, each in self.parameters.items()}
        return {name: convert(x, hints.get(name, Any), name) for name, x in inputs.items()}


def convert(value: Any, hint: Any, name: str) -> Any:
    """A value from JSON as the type that a hint names, or `Misfit`."""
    if hint is Any or type(value) is hint:
        return value
    if hint is int and type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)  # A data frame writes 2.0 once a column has a gap.

    def read_as(schema: Any) -> Any:
        try:
            return value if schema is None else conform(value, schema)
        except InvalidAnswer as refusal:
            raise Misfit(re.sub("^answer", lambda _: f"`{name}`", f"{refusal}.")) from None

    return Parameter(f"`{name}`", hint).read(value, read_as)


def bare_shape(hint: Any) -> tuple[Shape, bool]:
    """The shape of a hint, less its aliases and its None, and whether it may be None."""
    try:
        shape = shape_of(hint)
    except UsageError:
        return Shape("other"), False
    if shape.sort == "alias":
        return bare_shape(shape.cls)
    if shape.sort == "union" and type(None) in shape.args:
        others = [each for each in shape.args if each is not type(None)]
        return bare_shape(others[0])[0] if len(others) == 1 else shape, True
    return shape, False


def _fields(hint: Any, state: Any) -> dict[str, Member] | None:
    shape, _ = bare_shape(hint)
    with suppress(UsageError, NameError, TypeError):
        if state is not None:  # A graph's state may be partial, and text will do for `messages`.
            hints = typing.get_type_hints(state).items()
            return {name: Member(Any if name == "messages" else x, False) for name, x in hints}
        if shape.sort == "record":
            return members_of(shape)
        if shape.sort == "model":
            fields = shape.cls.model_fields.items()
            return {x.alias or name: Member(x.annotation, x.is_required()) for name, x in fields}
    return None if shape.sort in ("scalar", "format", "literal", "list", "tuple") else {}
