"""A feature whose extra is missing names a command that installs it."""

import json
from importlib import metadata

import pytest

from flowfn._model.extras import how_to_install
from tests.hosts.support import output_of

GIT = {"vcs": "git", "commit_id": "abc"}


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        (None, '".[otel]"'),
        ({"url": "file:///src", "dir_info": {"editable": True}}, '-e ".[otel]"'),
        ({"url": "file:///src", "dir_info": {}}, '"flowfn[otel] @ file:///src"'),
        ({"url": "file:///f.whl", "archive_info": {}}, '"flowfn[otel] @ file:///f.whl"'),
        ({"url": "file:///src", "vcs_info": GIT}, '"flowfn[otel] @ git+file:///src@abc"'),
        (
            {"url": "file:///src", "vcs_info": GIT, "subdirectory": "lib"},
            '"flowfn[otel] @ git+file:///src@abc#subdirectory=lib"',
        ),
    ],
)
def test_the_command_names_where_flowfn_came_from(origin, requirement, tmp_path, monkeypatch):
    if origin is not None:
        (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", lambda name: metadata.PathDistribution(tmp_path))
    assert how_to_install("otel").endswith(f": pip install {requirement}")


@pytest.mark.slow
def test_streaming_tokens_names_the_command(tmp_path):
    source = """
        import sys
        sys.modules["langchain_core"] = None
        from flowfn import UsageError, entrypoint

        try:
            list(entrypoint(abs).stream(1, stream_mode="messages"))
        except UsageError as error:
            print(error)
    """
    assert output_of(tmp_path, source).endswith(how_to_install("agents") + "\n")
