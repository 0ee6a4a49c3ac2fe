import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.calibration_jobs.sources.network import resolve_preprocessing
from laplace_serve.models.base.errors import ModelError, SettingsError
from laplace_serve.models.engines import open_engine

UNIT = {"mean": 0, "std": 1}


@pytest.fixture
def write_model(tmp_path):
    def write(shape=(3, 8, 12), names=None, scale=1, pixels=TensorProto.FLOAT, **saving):
        weight = scale * np.arange(2 * shape[0], dtype=np.float32).reshape(2, -1)
        graph = helper.make_graph(
            [
                helper.make_node("Cast", ["images"], ["floats"], to=TensorProto.FLOAT),
                helper.make_node("GlobalAveragePool", ["floats"], ["pooled"]),
                helper.make_node("Flatten", ["pooled"], ["flat"]),
                helper.make_node("Gemm", ["flat", "weight"], ["logits"], transB=1),
            ],
            "tiny",
            [helper.make_tensor_value_info("images", pixels, ["n", *shape])],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["n", 2])],
            [numpy_helper.from_array(weight, "weight")],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        if names:
            helper.set_model_props(model, {"names": repr(dict(enumerate(names)))})
        onnx.save(model, tmp_path / "shop v2.onnx", **saving)
        return str(tmp_path / "shop v2.onnx")

    return write


def test_size_channels_and_classes_come_from_the_graph(write_model):
    network = load_network(write_model((1, 8, 12), names=["ok", "cracked"]), preprocessing=UNIT)
    assert network.preprocessing.shape == (1, 8, 12)
    assert network.classes.names == ("ok", "cracked")
    assert (network.name, network.provenance["source"]) == ("shop-v2", "shop v2.onnx")
    assert "size, channels from shop v2.onnx; mean, std from your settings" in network.notes[0]
    assert "stretched" in network.notes[1]
    assert "bilinear" in network.notes[1]


def test_a_graph_that_takes_bytes_gets_them_unchanged(write_model):
    path = write_model(pixels=TensorProto.UINT8)
    network = load_network(path)
    pixels = network.preprocessing.prepare(np.full((8, 12, 3), (7, 128, 250), np.uint8))
    features = open_engine(network.backbone, device="cpu").run(pixels[None]).features
    np.testing.assert_allclose(features, [[7, 128, 250]])
    with pytest.raises(SettingsError, match="Leave out --mean and --std"):
        load_network(path, preprocessing={"mean": 0, "std": 1 / 255})


def test_names_of_another_number_of_classes_are_not_used(write_model):
    network = load_network(write_model(names="abc"), preprocessing=UNIT)
    assert network.classes is None
    assert "names 3 classes but has 2" in network.notes[-1]


def test_the_recorded_hash_covers_weights_in_a_side_file(write_model, tmp_path):
    hashes = set()
    for scale in (1, 2):
        (tmp_path / "side").unlink(missing_ok=True)
        path = write_model(
            scale=scale, save_as_external_data=True, location="side", size_threshold=0
        )
        hashes.add(load_network(path, preprocessing=UNIT).provenance["weights_sha256"])
    assert len(hashes) == 2


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((3, 8, 12), {}, r"Pass --mean and --std .*--mean 0 --std 1.*0–255"),
        ((3, "h", "w"), UNIT, r"Pass --size as in training"),
        ((3, 8, 12), UNIT | {"size": 16}, "only 8×12 images.*16×16"),
        ((3, 8, 12), UNIT | {"channels": "gray"}, "rgb or bgr"),
    ],
)
def test_preprocessing_is_never_guessed(write_model, shape, settings, message):
    with pytest.raises(SettingsError, match=message):
        load_network(write_model(shape), preprocessing=settings)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"filter": "box"}, ((224, 224), "crop", 256)),
        ({"size": 160}, ((160, 160), "stretch", None)),
        ({"size": 160, "resize": "crop"}, ((160, 160), "crop", None)),
        ({"resize": "letterbox"}, ((224, 224), "letterbox", None)),
        ({"resize_to": 232}, ((224, 224), "crop", 232)),
    ],
)
def test_the_users_settings_overrule_the_sources(given, expected):
    declared = {"size": 224, "resize": "crop", "resize_to": 256, "mean": 0.5, "std": 0.25}
    settled, _ = resolve_preprocessing("net", declared=declared, given=given, channels=3)
    assert (settled.size, settled.resize, settled.resize_to) == expected
    assert settled.std == (0.25,)


def test_a_folder_points_to_the_file_that_is_there(write_model, tmp_path):
    write_model()
    with pytest.raises(ModelError, match=r"Did you mean .*shop v2.onnx"):
        load_network(str(tmp_path))


def test_an_onnx_file_takes_no_weights(write_model, tmp_path):
    with pytest.raises(SettingsError, match="Leave out --weights"):
        load_network(write_model(), weights=tmp_path / "weights.pt")


def test_an_onnx_file_needs_no_torch_and_other_sources_say_how_to_get_it(write_model):
    script = f"""
import sys
from laplace_serve.calibration_jobs.sources.load import load_network
load_network({write_model()!r}, preprocessing={UNIT})
assert "torch" not in sys.modules
sys.modules["torch"] = None
load_network("timm:resnet18")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.strip().endswith('pip install ".[torch]"')


def described(path, **entries):
    model = onnx.load(path)
    helper.set_model_props(model, {f"Image.{key}": value for key, value in entries.items()})
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("form", "span", "pixels", "settings", "fed"),
    [
        ("Bgr8", "NominalRange_0_255", TensorProto.FLOAT, {}, [255, 51, 0]),
        ("Bgr8", "NominalRange_0_255", TensorProto.FLOAT, {"std": 0.00392156862}, [255, 51, 0]),
        ("Bgr8", "NominalRange_0_255", TensorProto.FLOAT, {"mean": 0.2}, [204, 0, -51]),
        ("Bgr8", "NominalRange_0_255", TensorProto.UINT8, {}, [255, 51, 0]),
        ("RGB8", "normalized_0_1", TensorProto.FLOAT, {}, [0, 0.2, 1]),
        ("Rgb8", "Normalized_0_1", TensorProto.FLOAT, {"mean": 0.5, "std": 0.25}, [-2, -1.2, 2]),
        ("Rgb8", "Normalized_1_1", TensorProto.FLOAT, {}, [-1, -0.6, 1]),
        ("Bgra8", "NominalRange_16_235", TensorProto.FLOAT, {}, [235, 59.8, 16]),
    ],
)
def test_pixels_are_fed_as_the_metadata_says(write_model, form, span, pixels, settings, fed):
    path = described(write_model(pixels=pixels), BitmapPixelFormat=form, NominalPixelRange=span)
    network = load_network(path, preprocessing=settings)
    image = network.preprocessing.prepare(np.full((8, 12, 3), (0, 51, 255), np.uint8))
    features = open_engine(network.backbone, device="cpu").run(image[None]).features
    np.testing.assert_allclose(features, [fed], atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"channels": "rgb"}, "Bgr8, but channels is rgb. Set channels to bgr"),
        (UNIT, "0_255, but --mean and --std give pixels from 0 to 1. Leave out"),
        ({"mean": 0.45, "std": 0.22}, "0_255, but"),
    ],
)
def test_settings_that_contradict_the_metadata_are_refused(write_model, settings, message):
    entries = {"BitmapPixelFormat": "Bgr8", "NominalPixelRange": "NominalRange_0_255"}
    with pytest.raises(SettingsError, match=message):
        load_network(described(write_model(), **entries), preprocessing=settings)


def test_metadata_that_cannot_be_followed_is_named(write_model):
    entries = {"BitmapPixelFormat": "Gray8", "NominalPixelRange": "8", "ColorSpaceGamma": "Linear"}
    notes = " ".join(load_network(described(write_model(), **entries), preprocessing=UNIT).notes)
    for key, value in entries.items():
        assert f"{key}={value}, which is not used" in notes
