import pytest

from laplace_serve.calibration_jobs import fit
from support.toy import write_toy


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    toy = write_toy(tmp_path_factory.mktemp("stripes"))
    return {"data": toy["data"], "val": toy["val"]}


@pytest.fixture
def fitted(stripes, tmp_path):
    """Fit a trained folder as it is, and check that the bundle is of the validated network."""

    def fitted(folder, history, **data):
        manifest = fit(folder, **stripes | data, out=tmp_path / "bundle")
        before, last = manifest.validation.before, history[-1]
        assert before.accuracy == pytest.approx(last["val_accuracy"], abs=0.006)
        assert before.nll == pytest.approx(last["val_nll"], rel=1e-3)
        return manifest

    return fitted
