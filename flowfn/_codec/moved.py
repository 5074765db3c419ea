"""Where our own classes live now, for stored values that name the modules of an earlier release."""

# A package's entry holds for the modules in it too.
_MOVED = {
    "flowfn._api.cache": "flowfn._cache",
    "flowfn._api.checking": "flowfn._checking.runs",
    "flowfn._api.drawing": "flowfn._drawing",
    "flowfn._api.remote": "flowfn._remote.tasks",
    "flowfn._api.store": "flowfn._store",
    "flowfn._api.worker": "flowfn._worker",
}


def present_name(module: str) -> str:
    package, _, inner = module.rpartition(".")
    return _MOVED.get(module) or (f"{_MOVED[package]}.{inner}" if package in _MOVED else module)
