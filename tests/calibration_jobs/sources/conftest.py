import numpy as np
import pytest
import torch

from laplace_serve.models.engines import open_engine


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def plain():
    """Preprocessing for a source that declares none."""
    return {"size": 32, "mean": 0, "std": 1}


@pytest.fixture
def saved(tmp_path):
    """Write a checkpoint, and return its path."""

    def save(content, name="weights.pt"):
        torch.save(content, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def assert_reproduces():
    """Check that a loaded network gives a module's logits on every engine that it offers."""

    def check(network, module):
        shape = (3, *network.preprocessing.shape)
        pixels = np.random.default_rng(5).normal(size=shape).astype(np.float32)
        with torch.no_grad():
            expected = module.eval()(torch.tensor(pixels)).numpy()
        stages = []
        for name in ["onnxruntime", "torch"][: 2 if network.backbone.torch_recipe else 1]:
            engine = open_engine(network.backbone, engine=name, device="cpu", threads=1)
            activations = engine.run(pixels)
            logits = network.last_layer.logits(activations.features)
            np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())
            stages.append(activations.stages)
        np.testing.assert_allclose(stages[0], stages[-1], rtol=1e-3, atol=1e-4)

    return check
