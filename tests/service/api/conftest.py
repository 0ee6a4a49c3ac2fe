import pytest

from support.toy import fit_toy


@pytest.fixture(scope="session")
def deciding_bundle(tmp_path_factory):
    return fit_toy(tmp_path_factory.mktemp("deciding"), max_error=0.1, val_count=400)
