"""A Predictor among open files, tensors and other processes."""

import enum
import io
import json
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageSequence

from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.models.base.arguments import checked_source
from support.toy import fit_toy, png, toy_images

IMAGES = toy_images(5)[0]
TENSORS = torch.tensor(IMAGES).permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def predictor(tiny_bundle):
    return Predictor.load(tiny_bundle)


def confidences(results):
    return pytest.approx([result["confidence"] for result in results], abs=1e-5)


def pages(frames, **options):
    file, (first, *others) = io.BytesIO(), map(Image.fromarray, frames)
    first.save(file, "TIFF", save_all=True, append_images=others, **options)
    return ImageSequence.Iterator(Image.open(file))


def refilled(wrap):
    buffer = np.empty_like(IMAGES[0])
    for buffer[:] in IMAGES:
        yield wrap(buffer)


def closed_after_use():
    for pixels in IMAGES:
        with Image.open(io.BytesIO(png(pixels))) as image:
            yield image


@pytest.mark.parametrize(
    "images",
    [
        lambda: pages(IMAGES),
        lambda: refilled(np.asarray),
        lambda: refilled(torch.from_numpy),
        closed_after_use,
    ],
    ids=["pages", "array", "tensor", "closed"],
)
def test_an_iterator_may_reuse_one_object(predictor, images):
    own = [predictor.predict(image)["ood_score"] for image in IMAGES]
    given = [result["ood_score"] for result in predictor.predict_batch(images())]
    assert given == pytest.approx(own, abs=1e-3)


def test_the_copy_of_a_pillow_image_keeps_its_orientation_and_levels(predictor):
    turned = Image.fromarray(IMAGES[0][::-1, ::-1])
    turned.getexif()[ExifTags.Base.Orientation] = 3
    deep = IMAGES[1, ..., 0].astype(np.uint16) * 257
    inverted = pages([65535 - deep])[0]
    inverted.tag_v2[ExifTags.Base.PhotometricInterpretation] = 0
    given, own = map(predictor.predict_batch, ([turned, inverted], [IMAGES[0], deep]))
    assert [each["ood_score"] for each in given] == [each["ood_score"] for each in own]


def test_open_files_and_tensors_get_the_answer_of_the_array(predictor, tmp_path):
    (path := tmp_path / "a.png").write_bytes(content := png(IMAGES[0]))
    with path.open("rb") as file:
        forms = (IMAGES[0], TENSORS[0], torch.tensor(IMAGES[0]), io.BytesIO(content))
        results = [predictor.predict(form) for form in (*forms, bytearray(content), file)]
    assert len({result["confidence"] for result in results}) == 1
    assert results[-1]["input"] == str(path)
    stacked = [result["confidence"] for result in predictor.predict_batch(TENSORS)]
    assert stacked == confidences(predictor.predict_batch(IMAGES))
    with pytest.raises(LaplaceServeError, match="which is one image"):
        predictor.predict_batch(TENSORS[0])
    for flat in (torch.tensor(3), TENSORS[0].flatten()):
        with pytest.raises(LaplaceServeError, match="Give a list of images"):
            predictor.predict_batch(flat)


def test_options_may_come_from_numpy_or_an_enum(predictor):
    options = {"top_k": np.int64(1), "false_flag_rate": np.float64(0.5), "source": np.str_("a")}
    result = predictor.predict(IMAGES[0], **options)
    assert json.loads(json.dumps(result)) == result
    name = checked_source(enum.Enum("Camera", {"GATE": "gate"}, type=str).GATE)
    assert (type(name), name) == (str, "gate")


def closed():
    (file := io.BytesIO(b"a")).close()
    return file


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ((TENSORS[0] / 255).requires_grad_(), "normalised twice.*before ToTensor"),
        ((TENSORS[0] / 255).numpy(), "normalised twice"),
        (TENSORS, "predict_batch"),
        (io.StringIO("a"), '"rb"'),
        (io.BytesIO(), r"seek\(0\)"),
        (closed(), "closed file"),
    ],
)
def test_what_is_refused_is_explained(predictor, image, message):
    with pytest.raises(LaplaceServeError, match=message):
        predictor.predict(image)
    assert predictor.predict_batch([image])[0]["error"]["code"] == "invalid_image"


def test_a_pickle_works_in_another_process_with_no_files(tiny_bundle, tmp_path):
    predictor = Predictor.load(shutil.copytree(tiny_bundle, tmp_path / "bundle"), threads=1)
    pickled = pickle.dumps(predictor)
    shutil.rmtree(tmp_path / "bundle")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        results = pool.submit(pickle.loads(pickled).predict_batch, IMAGES).result(60)
    assert [each["confidence"] for each in results] == confidences(predictor.predict_batch(IMAGES))

    with pytest.raises(LaplaceServeError, match="is gone"):
        pickle.dumps(predictor)
    fit_toy(tmp_path, shift_aware=False)
    with pytest.raises(LaplaceServeError, match="now holds version"):
        pickle.dumps(predictor)
