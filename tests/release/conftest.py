import pytest

from support.release import unpack


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A copy of all that a user of the release has on disk."""
    return unpack(tmp_path_factory.mktemp("release"))
