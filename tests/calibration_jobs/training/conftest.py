import numpy as np
import pytest

from laplace_serve.calibration_jobs import fit
from laplace_serve.calibration_jobs.data.labels import class_indices
from laplace_serve.calibration_jobs.data.load import open_dataset
from support.self_labelled import self_labelled
from support.toy import write_toy


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    toy = write_toy(tmp_path_factory.mktemp("stripes"))
    return {"data": toy["data"], "val": toy["val"]}


@pytest.fixture
def fitted(stripes, tmp_path):
    """Fit a trained folder as it is, and check that the bundle is of the validated network."""

    def fitted(folder, history, **data):
        data, last = stripes | data, history[-1]
        accuracy, nll = last["val_accuracy"], last["val_nll"]
        if accuracy <= 0.6:
            own, classes, chances = self_labelled(folder, data["val"])
            truth = class_indices(open_dataset(data["val"]), classes)
            assert np.mean(chances.argmax(axis=1) == truth) == pytest.approx(accuracy, abs=0.006)
            losses = -np.log(chances[np.arange(len(truth)), truth])
            assert losses.mean() == pytest.approx(nll, rel=1e-3)
            data["val"], accuracy, nll = own, 1, -np.log(chances.max(axis=1)).mean()
        manifest = fit(folder, **data, out=tmp_path / "bundle")
        assert manifest.validation.before.accuracy == pytest.approx(accuracy, abs=0.006)
        assert manifest.validation.before.nll == pytest.approx(nll, rel=1e-3)
        return manifest

    return fitted
