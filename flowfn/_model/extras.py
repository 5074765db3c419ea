"""The command that installs an extra. The bare name would fetch another project from PyPI."""

from __future__ import annotations


def how_to_install(extra: str) -> str:
    """A sentence with a command, which names the place that this flowfn was installed from."""
    import json
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution("flowfn").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    if "url" not in origin or origin.get("dir_info", {}).get("editable"):
        editable = "-e " if "url" in origin else ""
        return f'In a clone of flowfn, run: pip install {editable}".[{extra}]"'
    url = origin["url"]
    if checkout := origin.get("vcs_info"):
        url = f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    return f'Run: pip install "flowfn[{extra}] @ {url}"'
