"""What identifies a call: its arguments, bound to the signature and fingerprinted."""

from __future__ import annotations

import copy
import functools
import inspect
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any
from zlib import crc32

from flowfn._codec.classes import MISSING, Receiver, attributes_of, fields_of, is_wrapper, name_of
from flowfn._codec.encoding import LARGE, SCALARS, text
from flowfn._codec.preview import clip, preview
from flowfn._codec.signatures import Parameters
from flowfn._model.errors import UsageError
from flowfn._model.hashes import blake2b

if TYPE_CHECKING:
    from flowfn._codec.format1.arguments import Watched

_PREVIEW_LIMIT = 120
_HINT = struct.Struct("<BH")  # a hash of the parameter's name, and one of its argument
_pack_hint = _HINT.pack
# Copying a hasher is quicker than making one.
_new_hasher = blake2b(digest_size=16).copy


@functools.lru_cache(maxsize=4096)
def _label(name: str) -> tuple[bytes, int]:
    encoded = text(name)
    return encoded, crc32(encoded) & 0xFF


class Reader:
    """A reader of those arguments of one call that are not short scalars."""

    def __init__(self) -> None:
        self.watched: list[Watched] = []
        self.found_object = False
        self.parts: dict[str, bytes] = {}
        """Some parts of the arguments, encoded, by a path such as `order.total`."""

    def encode(self, name: str, value: Any, *, watch: bool) -> bytes:
        """Encode an argument. With `watch`, also note how it is now, if a task could change it."""
        raise NotImplementedError


class Rules:
    """How calls are told apart. `caller` is what `Binder.call` was given.

    These are the rules of format 1, which also give names that must last, as of a schedule's
    threads. Format 2 and the cache override them.
    """

    def is_default(self, caller: Any, name: str, value: Any, default: Any) -> bool:
        return is_default(value, default)

    def reader(self, caller: Any) -> Reader:
        from flowfn._codec.format1.arguments import Format1Reader

        return Format1Reader(None)


FORMAT_1_RULES = Rules()


class Call:
    """One call. `digest` identifies it, and `hints` lets a later call say how it differs."""

    __slots__ = ("_binder", "_shown", "counted", "digest", "hints", "reader", "watches")

    def __init__(
        self,
        binder: Binder,
        shown: dict[str, Any],
        counted: dict[str, Any],
        rules: Rules,
        caller: Any,
    ) -> None:
        self._binder = binder
        self._shown = shown
        self.counted = counted
        reader = None
        hasher = _new_hasher()
        hints = b""
        for name in sorted(counted) if len(counted) > 1 else counted:
            value = counted[name]
            cls = type(value)
            if cls in SCALARS and not ((cls is str or cls is bytes) and len(value) > LARGE):
                encoded = SCALARS[cls](value)
            else:
                reader = reader or rules.reader(caller)
                encoded = reader.encode(name, value, watch=counted is shown)
            label, mark = _label(name)
            hasher.update(label + encoded)
            hints += _pack_hint(mark, crc32(encoded) & 0xFFFF)
        self.reader: Reader | None = reader
        self.watches = False
        if reader is not None:
            self.watches = bool(reader.watched)
            for path, encoded in reader.parts.items():
                hints += _pack_hint(_label(path)[1], crc32(encoded) & 0xFFFF)
        self.digest: bytes = hasher.digest()
        self.hints: bytes = hints

    def preview(self) -> str:
        """The arguments as they might be written, such as `day='2026-03-01', n=3`."""
        shown = self._shown
        limit = _PREVIEW_LIMIT if len(shown) < 2 else max(_PREVIEW_LIMIT // len(shown), 40)
        line = ""
        for name, value in shown.items():
            if type(value) is Receiver:
                continue
            if type(value) is tuple and _is_rest(name):
                part = ", ".join([preview(item, limit) for item in value[:40]])
            else:
                part = f"{name}={preview(value, limit)}"
            line = f"{line}, {part}" if line else part
            if len(line) > _PREVIEW_LIMIT:
                break
        return clip(line, _PREVIEW_LIMIT)

    def differing(self, stored_hints: bytes) -> list[str]:
        """The parameters whose arguments differ from those of the call that left these hints."""
        stored, own = _unpacked(stored_hints), self._own_hints()
        names = [name for name in self.counted if own[name] not in stored]
        # These were given then, and are left out or at their default now.
        gone = {mark for mark, _ in stored} - {mark for mark, _ in own.values()}
        names += [name for name in self._binder.names if _label(name)[1] in gone]
        return [name.lstrip("*") for name in names]

    def differing_parts(self, stored_hints: bytes) -> list[str]:
        """The names of `differing`, each replaced by its innermost parts known to differ."""
        stored, own = _unpacked(stored_hints), self._own_hints()
        paths = [path for path in list(own)[len(self.counted) :] if own[path] not in stored]

        def inside(outer: str) -> list[str]:
            return [path for path in paths if path.startswith((outer + ".", outer + "["))]

        names = self.differing(stored_hints)
        return [path for name in names for path in inside(name) or [name] if not inside(path)]

    def _own_hints(self) -> dict[str, tuple[int, int]]:
        names = [*sorted(self.counted), *(self.reader.parts if self.reader else ())]
        return dict(zip(names, _HINT.iter_unpack(self.hints), strict=True))

    def changed(self, result: object) -> list[str]:
        """The data arguments that the task changed in place and did not return."""
        return [
            each.name.lstrip("*")
            for each in (self.reader.watched if self.reader else ())
            if each.value is not result
            and each.has_changed()
            and not _is_returned(each.name, each.value, result)
        ]


def _unpacked(hints: bytes) -> list[tuple[int, int]]:
    return list(_HINT.iter_unpack(hints[: len(hints) - len(hints) % _HINT.size]))


def _is_rest(name: str) -> bool:
    return name[:1] == "*" and name[:2] != "**"


def _is_returned(name: str, value: Any, result: object) -> bool:
    members: Iterable[object] = ()
    if isinstance(result, dict):
        members = result.values()
    elif isinstance(result, list | tuple | set | frozenset):
        members = result
    elif fields_of(type(result)):
        members = attributes_of(result).values()
    returned = {id(result), *map(id, members)}
    if _is_rest(name):
        from flowfn._codec.format1.arguments import is_mutable

        return all(id(item) in returned for item in value if is_mutable(item))
    return id(value) in returned


class Binder:
    """The signature of one function, which makes a `Call` of each call of it."""

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        key: Callable[..., object] | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        self._key = key
        self.has_key = key is not None
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        while isinstance(fn, functools.partial):
            self._args = (*fn.args, *self._args)
            self._kwargs = {**fn.keywords, **self._kwargs}
            fn = fn.func
        self._name = name_of(fn) or name_of(type(fn))
        self._parameters = parameters = Parameters(fn)
        # A decorator may supply arguments itself, or take more than the function under it.
        is_decorated = hasattr(fn, "__wrapped__")
        self._outer = Parameters(fn, follow_wrapped=False) if is_decorated else parameters
        self._receiver = _receiver_of(fn)
        self._has_self = self._receiver is not MISSING or parameters.positional[:1] == ["self"]
        self._ignored = self._check_ignored([ignore] if isinstance(ignore, str) else list(ignore))
        self.counts_self = not self.has_key and "self" not in self._ignored
        self.defaults = parameters.defaults
        self._watches = True
        self.names = [*parameters.names, "*" + parameters.rest]
        # The commonest call has one argument, which needs no binding: this is its name.
        is_plain = not (self.has_key or self._args or self._kwargs or self._ignored)
        self._sole = parameters.sole if is_plain and not self._has_self else ""

    @functools.cached_property
    def unwatched(self) -> Binder:
        """One for calls that copy their arguments at once, so that later changes do not matter."""
        twin = copy.copy(self)
        twin._watches, twin._sole = False, ""
        return twin

    def _check_ignored(self, names: list[str]) -> frozenset[str]:
        parameters = self._parameters
        known = parameters.names + ["self"] * (self._receiver is not MISSING)
        unknown = [name for name in names if name not in known]
        if unknown and not parameters.rest_keywords:
            raise UsageError(
                f"ignore= names {', '.join(map(repr, unknown))}, which {self._name}() does not "
                f"take. Its parameters are: {', '.join(known) or 'none'}."
            )
        return frozenset("*" + name if name == parameters.rest else name for name in names)

    def call(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        rules: Rules = FORMAT_1_RULES,
        caller: Any = None,
    ) -> Call:
        """Fingerprint a call, or raise the `TypeError` that making it would raise."""
        if len(args) == 1 and (sole := self._sole) and not kwargs:
            only = {sole: args[0]}
            return Call(self, only, only, rules, caller)
        all_args = (*self._args, *args) if self._args else args
        all_kwargs = {**self._kwargs, **kwargs} if self._kwargs else kwargs
        parameters = self._parameters
        bound = parameters.bind(all_args, all_kwargs)
        if bound is None:
            parameters = self._outer
            bound = parameters.bind(all_args, all_kwargs)
            if bound is None:
                raise parameters.misfit(self._name, all_args, all_kwargs)
        if self._has_self:
            receiver = bound.get("self", self._receiver)
            if receiver is not MISSING:
                bound["self"] = Receiver(receiver)
        if self._ignored:
            bound = {name: value for name, value in bound.items() if not self._ignores(name)}
        if self._key is not None:
            return Call(self, bound, {"key": self._key(*args, **kwargs)}, rules, caller)
        if defaults := parameters.defaults:
            for name in defaults.keys() & bound.keys():
                if rules.is_default(caller, name, bound[name], defaults[name]):
                    del bound[name]
        return Call(self, bound, bound if self._watches else dict(bound), rules, caller)

    def _ignores(self, name: str) -> bool:
        if name in self._ignored:
            return True
        parameters = self._parameters
        is_extra = name not in self.names and name != "self"
        return is_extra and parameters.rest_keywords in self._ignored


def _receiver_of(fn: Any) -> object:
    """The object whose state a callable works on: a method's `self`, or the callable itself."""
    while not inspect.ismethod(fn) and not inspect.isclass(fn) and is_wrapper(fn):
        fn = fn.__wrapped__
    if inspect.ismethod(fn) or inspect.isbuiltin(fn):
        owner = fn.__self__
        return MISSING if owner is None or inspect.ismodule(owner) else owner
    return MISSING if inspect.isroutine(fn) or inspect.isclass(fn) else fn


def is_default(value: object, default: object) -> bool:
    if value is default:
        return True
    if type(value) is not type(default):
        return False
    if scalar := SCALARS.get(type(value)):
        return scalar(value) == scalar(default)
    from flowfn._codec.format1.arguments import is_same_data

    return is_same_data(value, default)
