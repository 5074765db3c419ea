from tests.compatibility.public_api import PINNED, public_lines


def test_public_names_and_signatures_are_the_pinned_ones():
    """Programs rely on each line. Pin a change only if all that worked before still works."""
    assert list(public_lines()) == PINNED.read_text().splitlines()
