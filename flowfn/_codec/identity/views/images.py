"""The view of a Pillow image."""

from __future__ import annotations

import hashlib
import io
import sys
from typing import Any

from flowfn._codec.identity.entries import Data, Entry, UnreadableError
from flowfn._codec.identity.views import files, targets

_MOST_REMEMBERED = 256

# The views of images that were opened and not yet loaded, by their files' content.
_decoded: dict[object, dict[str, Any]] = {}


def entry(image: Any) -> Entry:
    """The entry of an image, of which only the present frame counts."""
    # Asking a GIF whether it has other frames would seek in it.
    may_have_frames = image.format == "GIF" or vars(image).get("is_animated")
    return Data(_view, is_cacheable=not may_have_frames)


def _view(image: Any) -> object:
    view = _unloaded(image) if getattr(image, "tile", None) else _loaded(image)
    name = targets.path(getattr(image, "filename", None))
    return {**view, "_info": {**view["_info"], **_info(image)}, "_name": name}


def _loaded(image: Any) -> dict[str, Any]:
    pixels = hashlib.sha256(image.tobytes()).hexdigest()
    return {
        "mode": image.mode,
        "size": image.size,
        "pixels": pixels,
        "palette": bytes(image.getpalette("RGBA") or ()) if image.mode in ("P", "PA") else None,
        "transparency": image.info.get("transparency"),
        "_info": _info(image),
    }


def _info(image: Any) -> dict[str, object]:
    plain = (str, bytes, int, float, tuple)
    return {str(name): held for name, held in image.info.items() if isinstance(held, plain)}


def _unloaded(image: Any) -> dict[str, Any]:
    """Decode a copy. Loading the image would close its file, and change what `thumbnail` gives."""
    source = files.stored_bytes(image.fp)
    if source is None:
        raise UnreadableError("it is not loaded, and its file is closed or cannot be read twice")
    content, read = source
    key = content, image.tell(), image.mode, image.size
    if found := _decoded.get(key):
        return found
    with sys.modules["PIL.Image"].open(io.BytesIO(read())) as copy:
        copy.seek(image.tell())
        if (copy.mode, copy.size) != (image.mode, image.size):
            copy.draft(image.mode, image.size)
        found = _loaded(copy)
    if len(_decoded) >= _MOST_REMEMBERED:
        _decoded.clear()
    _decoded[key] = found
    return found
