import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

# Some tests start ONNX Runtime before they import our code.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # Its import would ask the network.
# Test processes share the cores, and the idle threads of torch and BLAS would spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# They start first, so that no core idles at the end while another runs one of them.
SLOW_FILES = {
    f"test_{name}"
    for name in (
        *("ray", "papers", "cifar", "install", "demo", "train", "pretrained", "tutorial"),
        *("packaging", "example_notebook", "store_pages", "object_store", "recovery"),
    )
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES)
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker("real_data")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data that benchmarks/README.md#real-data describes."""
    beside_checkout = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("LAPLACE_TEST_DATA", beside_checkout))
    if not folder.is_dir():
        lack = pytest.fail if os.environ.get("CI") else pytest.skip
        lack("needs the real data: set LAPLACE_TEST_DATA (see benchmarks/README.md#real-data)")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_feature_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        # Downloaded models stay where they are.
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
        yield


@pytest.fixture(autouse=True)
def logger_as_found():
    """A command that is run in this process sets the logger up for good."""
    logger = logging.getLogger("laplace_serve")
    handlers, propagate, level = logger.handlers[:], logger.propagate, logger.level
    yield
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)


@pytest.fixture(scope="session")
def tiny_bundle(tmp_path_factory, private_feature_cache):
    """A fitted bundle of the three-class toy model. Tests must not change it."""
    from support.toy import fit_toy

    return fit_toy(tmp_path_factory.mktemp("tiny"))
