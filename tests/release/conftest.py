import pytest

from support.release import RELEASES, unpack


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """By release, a copy of all that a user of it has on disk."""
    return {release: unpack(tmp_path_factory.mktemp("release"), release) for release in RELEASES}
