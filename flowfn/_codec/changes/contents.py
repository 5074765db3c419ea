"""Objects whose state lies outside any attribute: buffers, random generators, rows and frames."""

from __future__ import annotations

import random
import struct
import sys
from typing import Any
from zlib import crc32

from flowfn._codec import pickling
from flowfn._codec.changes.holders import differences
from flowfn._codec.changes.kind import (
    Content,
    Edit,
    MisfitError,
    UnrecordableError,
    is_hashed_by_value,
)
from flowfn._codec.classes import name_of
from flowfn._codec.format1.fingerprint import fingerprint
from flowfn._codec.identity.entries import Data
from flowfn._codec.identity.table import entry_of
from flowfn._codec.identity.views import tensors
from flowfn._model.errors import SerializationError

_BLOCK = 64
_FAN = 64
_TABLE = struct.Struct("<625I")  # A Mersenne Twister's words, and its position among them.


def changed_spans(old: bytes, new: bytes) -> list[list[Any]]:
    """The offsets and bytes that make `old` into `new`, once it is cut to that length."""
    spans: list[list[int]] = []
    shared = min(len(old), len(new))
    _add_spans(spans, old, new, 0, shared)
    _add_spans(spans, old, new, shared, len(new))
    return [[start, new[start:end]] for start, end in spans]


def _add_spans(spans: list[list[int]], old: bytes, new: bytes, start: int, end: int) -> None:
    if old[start:end] == new[start:end]:
        return
    if end - start > _BLOCK and start < len(old):
        step = max((end - start) // _FAN, _BLOCK)
        for at in range(start, end, step):
            _add_spans(spans, old, new, at, min(at + step, end))
    elif spans and spans[-1][1] == start:
        spans[-1][1] = end
    else:
        spans.append([start, end])


class Bytes(Content):
    """Content that can be read as bytes, of which only the blocks that differ are stored."""

    def save(self, node: Any) -> tuple[Any, bytes]:
        """The form, which for an array is a list of its dtype and its shape, and the bytes."""
        raise NotImplementedError

    def write(self, node: Any, form: Any, data: bytearray) -> None:
        raise NotImplementedError

    def edit(self, saved: Any, node: Any) -> Edit | None:
        (old_form, old), (form, new) = saved, self.save(node)
        if form == old_form and new == old:
            return None
        before = _describe(old_form, len(old))
        return Edit([before, crc32(old), form, len(new), changed_spans(old, new)])

    def check(self, node: Any, edit: Edit) -> bool:
        form, data = self.save(node)
        if (found := _describe(form, len(data))) != edit.how[0]:
            raise MisfitError(f"has {found}, where it had {edit.how[0]}")
        return bool(crc32(data) == edit.how[1])

    def apply(self, node: Any, edit: Edit) -> None:
        _, _, form, size, spans = edit.how
        data = bytearray(self.save(node)[1][:size])
        for start, block in spans:
            data[start : start + len(block)] = block
        self.write(node, form, data)


def _describe(form: Any, size: int) -> str:
    """What must be the same on replay, for the blocks to land in their places."""
    return f"shape {tuple(form[1])} of {form[0]}" if type(form) is list else f"{size} bytes"


class Buffer(Bytes):
    """A `bytearray` or an `array.array`."""

    def save(self, node: Any) -> tuple[Any, bytes]:
        return None, bytes(node)

    def write(self, node: Any, form: Any, data: bytearray) -> None:
        node[:] = data if isinstance(node, bytearray) else type(node)(node.typecode, data)


class MemoryFile(Bytes):
    """A `StringIO` or a `BytesIO`."""

    def save(self, node: Any) -> tuple[Any, bytes]:
        if node.closed:
            return None, b""
        held = node.getvalue()
        return node.tell(), held.encode("utf-8", "surrogatepass") if type(held) is str else held

    def write(self, node: Any, form: Any, data: bytearray) -> None:
        if form is None:
            node.close()
        elif isinstance(node.getvalue(), str):  # Writing would translate its newlines again.
            _, newline, _, attributes = node.__getstate__()
            text = data.decode("utf-8", "surrogatepass")
            node.__setstate__((text, newline, form, attributes))
        else:
            node.seek(0)
            node.write(data)
            node.truncate()
            node.seek(form)


class Array(Bytes):
    """A numpy array of anything but objects."""

    def save(self, node: Any) -> tuple[Any, bytes]:
        plain = _plain_array(node)
        return [str(plain.dtype), list(plain.shape)], plain.tobytes()

    def edit(self, saved: Any, node: Any) -> Edit | None:
        if saved[0][0] != str(_plain_array(node).dtype):
            raise UnrecordableError("its dtype was changed in place")
        return super().edit(saved, node)

    def check(self, node: Any, edit: Edit) -> bool:
        if not node.flags.writeable:
            raise MisfitError("is read-only")
        return super().check(node, edit)

    def write(self, node: Any, form: Any, data: bytearray) -> None:
        if list(node.shape) != form[1]:
            node.resize(form[1], refcheck=False)
        plain = _plain_array(node)
        plain[...] = sys.modules["numpy"].frombuffer(data, plain.dtype).reshape(form[1])


def _plain_array(node: Any) -> Any:
    return sys.modules["numpy"].asarray(node)


class Tensor(Bytes):
    """A PyTorch tensor. It is filled in place, so its model and its optimizer both see that."""

    def save(self, node: Any) -> tuple[Any, bytes]:
        return [str(node.dtype).removeprefix("torch."), list(node.shape)], bytes(tensors.raw(node))

    def write(self, node: Any, form: Any, data: bytearray) -> None:
        torch = sys.modules["torch"]
        dtype = getattr(torch, form[0])
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        if (node.dtype, list(node.shape)) == (dtype, form[1]):
            node.data.copy_(flat.reshape(form[1]))
        else:
            node.data = flat.reshape(form[1]).to(node.device, copy=True)


class RandomState(Content):
    """A `random.Random`. Its whole state is stored, as an unseeded one has another on replay."""

    def save(self, node: Any) -> Any:
        return random.Random.getstate(node)[1]

    def edit(self, saved: Any, node: Any) -> Edit | None:
        words = self.save(node)
        return None if words == saved else Edit([hash(saved), _TABLE.pack(*words)])

    def check(self, node: Any, edit: Edit) -> bool:
        return bool(hash(self.save(node)) == edit.how[0])

    def apply(self, node: Any, edit: Edit) -> None:
        random.Random.setstate(node, (node.VERSION, _TABLE.unpack(edit.how[1]), node.gauss_next))


class NumpyRandomState(Content):
    """A numpy `Generator`, `RandomState` or bit generator."""

    def save(self, node: Any) -> Any:
        if hasattr(node, "get_state"):
            return _without_arrays(node.get_state(legacy=False))
        return _without_arrays(getattr(node, "bit_generator", node).state)

    def edit(self, saved: Any, node: Any) -> Edit | None:
        state = self.save(node)
        return None if state == saved else Edit([crc32(repr(saved).encode()), state])

    def check(self, node: Any, edit: Edit) -> bool:
        state, wanted = self.save(node), edit.how[1]["bit_generator"]
        if state["bit_generator"] != wanted:
            raise MisfitError(f"draws from {state['bit_generator']}, where it drew from {wanted}")
        return bool(crc32(repr(state).encode()) == edit.how[0])

    def apply(self, node: Any, edit: Edit) -> None:
        if hasattr(node, "set_state"):
            node.set_state(edit.how[1])
        else:
            getattr(node, "bit_generator", node).state = edit.how[1]


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


class Columns(Content):
    """A SQLAlchemy row. Its columns are assigned, so that its session hears of them."""

    def save(self, node: Any) -> Any:
        loaded = vars(node)
        names = node._sa_instance_state.mapper.column_attrs.keys()
        return {name: (loaded[name], _digest(loaded[name])) for name in names if name in loaded}

    def edit(self, saved: Any, node: Any) -> Edit | None:
        # A column that was only loaded, or has expired, is read from the database again.
        assigned = node._sa_instance_state.committed_state
        changed = {
            name: value
            for name, (value, mark) in self.save(node).items()
            if (saved[name][1] != mark if name in saved else name in assigned)
        }
        return Edit(changed) if changed else None

    def apply(self, node: Any, edit: Edit) -> None:
        for name, value in edit.how.items():
            setattr(node, name, value)


class Opaque(Content):
    """Any other object with state in C. If pickle sets that with `__setstate__`, so does replay."""

    def save(self, node: Any) -> Any:
        return _digest(node)

    def edit(self, saved: Any, node: Any) -> Edit | None:
        if _digest(node) == saved:
            return None
        try:
            _, _, state, *rest = node.__reduce_ex__(4)
        except Exception:
            state, rest = None, []
        if state is None or any(rest) or not hasattr(node, "__setstate__"):
            raise UnrecordableError(f"a {name_of(type(node))} cannot be set to a recorded state")
        return Edit([saved, state])

    def check(self, node: Any, edit: Edit) -> bool:
        return bool(_digest(node) == edit.how[0])

    def apply(self, node: Any, edit: Edit) -> None:
        node.__setstate__(edit.how[1])


def _digest(node: Any) -> Any:
    """A digest of whatever can be read of an object's state, or None."""
    try:
        if isinstance(entry := entry_of(node), Data):
            return fingerprint(entry.view(node))
        return node.digest() if hasattr(node, "hexdigest") else crc32(pickling.dumps(node))
    except Exception:
        return None


class QueueItems(Content):
    """A queue's items. Other threads may put and get too, so a change is noticed but not kept."""

    def save(self, node: Any) -> Any:
        puts = getattr(node, "unfinished_tasks", None) or getattr(node, "_unfinished_tasks", None)
        return node.qsize(), puts

    def edit(self, saved: Any, node: Any) -> Edit | None:
        if self.save(node) != saved:
            raise UnrecordableError("a queue's items are not put back; keep them in a deque")
        return None


class Frame(Content):
    """A pandas frame or series. Cells that were set, and added rows and columns, are stored alone.

    After any other change, such as a sort, the whole frame is.
    """

    def save(self, node: Any) -> Any:
        return node.copy(deep=True), _labels(node), _nested(node)

    def edit(self, saved: Any, node: Any) -> Edit | None:
        old, labels, nested = saved
        rows = len(old)
        is_extended = (
            _labels(node) == labels
            and _nested(node.iloc[:rows]) == nested
            and _begins_with(node.index, old.index)
            and (node.ndim == 1 or _begins_with(node.columns, old.columns))
        )
        if not is_extended:
            return Edit([list(old.shape), node.copy(), None])
        before, after = _columns(old), _columns(node)
        cells = []
        for place, column in enumerate(after):
            if place >= len(before) or column.dtype != before[place].dtype:
                cells.append([place, None, column.array.copy()])
            elif changed := _changed_rows(before[place], column):
                cells.append([place, changed, column.array.take(changed)])
        if not cells and node.shape == old.shape:
            return None
        names = node.columns if len(after) > len(before) else None
        return Edit([list(old.shape), None, [node.index[rows:].copy(deep=True), names, cells]])

    def check(self, node: Any, edit: Edit) -> bool:
        if list(node.shape) != edit.how[0]:
            raise MisfitError(f"has shape {node.shape}, where it had {tuple(edit.how[0])}")
        return self._edited(node, edit).equals(node) is False

    def apply(self, node: Any, edit: Edit) -> None:
        new = self._edited(node, edit)
        node._update_inplace(new)  # What `inplace=True` does. pandas has no public name for it.
        node.attrs = new.attrs
        if node.ndim == 1:
            node.name = new.name

    def _edited(self, node: Any, edit: Edit) -> Any:
        import pandas as pd  # type: ignore[import-untyped]

        _, whole, parts = edit.how
        if parts is None:
            return whole
        added, names, cells = parts
        index = node.index.append(added) if len(added) else node.index
        arrays = dict(enumerate(column.array.copy() for column in _columns(node)))
        for place, rows, values in cells:
            if rows is None:
                arrays[place] = values
            else:
                old = arrays[place]
                picks = [*range(len(old)), *[0] * len(added)]
                for at, row in enumerate(rows, len(old)):
                    picks[row] = at
                arrays[place] = old._concat_same_type([old, values]).take(picks)
        series = {at: pd.Series(each, dtype=each.dtype) for at, each in arrays.items()}
        if node.ndim == 1:
            new = series[0].set_axis(index).rename(node.name)
        else:
            new = pd.DataFrame(series, index=range(len(index))).set_axis(index)
            new.columns = node.columns if names is None else names
        new.attrs = node.attrs
        return new


def _columns(node: Any) -> list[Any]:
    return [node] if node.ndim == 1 else [column for _, column in node.items()]


def _labels(node: Any) -> str:
    names = node.name if node.ndim == 1 else node.columns.names
    return repr((names, node.index.names, node.attrs))


def _begins_with(new: Any, old: Any) -> bool:
    return bool(new.dtype == old.dtype and new[: len(old)].equals(old))


def _nested(node: Any) -> bytes | None:
    """The cells that hold a list or the like. A copy of the frame shares those."""
    cells = [
        [cell for cell in column if cell is not None and not is_hashed_by_value(cell)]
        for column in _columns(node)
        if column.dtype == object
    ]
    try:
        return pickling.dumps(list(filter(None, cells)))
    except SerializationError:
        return None


def _changed_rows(old: Any, new: Any) -> list[int]:
    added = list(range(len(old), len(new)))
    ours, theirs = old.reset_index(drop=True), new.iloc[: len(old)].reset_index(drop=True)
    if old.dtype == object:
        return [*differences(ours, theirs), *added]
    same = (ours == theirs).fillna(False).astype(bool) | (ours.isna() & theirs.isna())
    return [*(~same).to_numpy().nonzero()[0].tolist(), *added]
