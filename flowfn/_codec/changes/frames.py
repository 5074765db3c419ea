"""pandas data frames and series."""

from __future__ import annotations

from typing import Any

from flowfn._codec import pickling
from flowfn._codec.changes.holders import differences
from flowfn._codec.changes.kind import Content, Edit, MisfitError, is_hashed_by_value
from flowfn._model.errors import SerializationError


class Frame(Content):
    """A frame or a series. Cells that were set, and added rows and columns, are stored alone.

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
