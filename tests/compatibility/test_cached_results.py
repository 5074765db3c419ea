import pytest

from tests.compatibility.released import released
from tests.compatibility.upgraded_programs import cached_by


@pytest.mark.slow
def test_what_the_first_release_cached_for_plain_arguments_still_hits(tmp_path):
    path = str(tmp_path / "cache.db")
    with released(tmp_path) as release:
        assert release(f"cached_by('old', {path!r})") == ["old"] * 36
    assert cached_by("new", path) == ["old"] * 36
