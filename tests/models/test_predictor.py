import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from laplace_serve.calibration_jobs import evaluate, fit, score
from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.models.predictor import most_probable
from support.toy import CLASSES, png, toy_images, toy_logits


@pytest.fixture(scope="module")
def predictor(tiny_bundle):
    return Predictor.load(tiny_bundle)


def test_labels_and_plain_confidence_are_the_deployed_models_own(predictor):
    images, _ = toy_images(300)
    results, logits = predictor.predict_batch(images), toy_logits(images)
    assert [r["label"] for r in results] == [CLASSES[c] for c in logits.argmax(axis=1)]
    plain = softmax(logits, axis=1).max(axis=1)
    np.testing.assert_allclose([r["map_confidence"] for r in results], plain, atol=1e-4)


def test_a_result_is_plain_json_and_agrees_with_itself(predictor):
    for result in predictor.predict_batch(toy_images(40)[0]):
        assert json.loads(json.dumps(result, allow_nan=False)) == result
        top = [entry["probability"] for entry in result["top"]]
        assert top == sorted(top, reverse=True)
        assert sum(top) == pytest.approx(1)
        assert (result["top"][0]["label"], top[0]) == (result["label"], result["confidence"])
        assert result["label"] in result["prediction_set"]
        assert result["ood"] == (result["ood_p_value"] <= 0.05)
        assert result["uncertainty"]["entropy"] == pytest.approx(-np.dot(top, np.log(top)))


@pytest.mark.parametrize("classes", [2, 10, 1000])
@pytest.mark.parametrize("count", [0, 1, 5, 500, 2000])
@pytest.mark.parametrize("levels", [3, 10**9])
def test_the_top_classes_are_those_of_a_full_sort_with_ties_in_class_order(classes, count, levels):
    values = np.random.default_rng(0).integers(levels, size=classes) / levels
    assert most_probable(values, count) == sorted(range(classes), key=lambda c: -values[c])[:count]


def test_every_form_of_an_image_gets_the_same_answer(predictor, tmp_path):
    image, file = toy_images(1)[0][0], tmp_path / "a.png"
    file.write_bytes(png(image))
    results = [
        predictor.predict(x) for x in (image, png(image), Image.fromarray(image), file, str(file))
    ]
    assert len({result["confidence"] for result in results}) == 1
    assert len({result["id"] for result in results}) == 5
    assert results[-1]["input"] == str(file)


def test_an_image_gets_the_same_answer_alone_and_in_a_batch(predictor):
    images, _ = toy_images(60)
    for image, batched in zip(images, predictor.predict_batch(images), strict=True):
        alone = predictor.predict(image)
        assert alone["confidence"] == pytest.approx(batched["confidence"], abs=1e-5)
        assert alone["ood_p_value"] == pytest.approx(batched["ood_p_value"], abs=1.001 / 201)


ONE = toy_images(1)[0][0]


@pytest.mark.parametrize(
    "images",
    ["folder", Path("a.png"), png(ONE), io.BytesIO(png(ONE)), Image.fromarray(ONE), None, 3],
    ids=lambda images: type(images).__name__,
)
def test_one_thing_is_not_taken_for_a_batch_of_its_parts(predictor, images):
    with pytest.raises(LaplaceServeError, match=r"predict_batch.*[Uu]se predict\(\)"):
        predictor.predict_batch(images)


@pytest.mark.parametrize(
    "images",
    [np.array(3), np.array("a.png"), np.float32(3), np.ones(9, np.uint8), memoryview(b"ab"), list],
)
def test_what_holds_no_images_is_refused_with_the_remedy(predictor, images):
    with pytest.raises(LaplaceServeError, match="Give a list of images"):
        predictor.predict_batch(images)


def test_an_array_of_paths_is_a_batch_even_if_empty(predictor):
    assert predictor.predict_batch(np.array(["no.png"]))[0]["input"] == "no.png"
    assert predictor.predict_batch(np.array([])) == []


def test_one_array_is_no_batch_of_its_rows_but_a_stack_of_grey_images_is_one(predictor):
    for image in (ONE, ONE[..., 0], ONE[..., :1]):
        with pytest.raises(LaplaceServeError, match="which is one image"):
            predictor.predict_batch(image)
    assert len(predictor.predict_batch(toy_images(3)[0][..., 0])) == 3
    assert "no path" in predictor.predict_batch(["a\0b"])[0]["error"]["message"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.predict(ONE, top_k="3"), r"top_k=str.*whole number"),
        (lambda p: p.predict_batch([ONE], top_k=2.5), r"top_k=float.*whole number"),
        (lambda p: p.predict(ONE, false_flag_rate="5%"), r"false_flag_rate=str.*a number or None"),
        (lambda p: Predictor.load(None), r"bundle=NoneType.*a path"),
        (lambda p: Predictor.load(p.folder, device=0), r"device=int.*text"),
        (lambda p: Predictor.load(p.folder, threads="2"), r"threads=str"),
        (lambda p: score(p, "data", out="a.csv"), r"score\(\) got bundle=Predictor"),
        (lambda p: fit([ONE], "data", out="o"), r"fit\(\) got model=list.*a path"),
        (lambda p: evaluate(p.folder, "data", out="o", ood=["a"]), r"ood=list.*a dict"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named_with_what_it_should_be(predictor, call, message):
    with pytest.raises(LaplaceServeError, match=message):
        call(predictor)


def test_numpy_numbers_pass_as_numbers(predictor):
    result = predictor.predict(ONE, top_k=np.int64(2), false_flag_rate=np.float32(0.1))
    assert len(result["top"]) == 2


def test_a_bad_image_keeps_its_place_and_harms_no_other(predictor, tmp_path):
    good = png(toy_images(1)[0][0])
    results = predictor.predict_batch([b"text", good, tmp_path / "absent.png", good])
    assert ["error" in result for result in results] == [True, False, True, False]
    assert "absent.png" in results[2]["error"]["message"]
    with pytest.raises(LaplaceServeError):
        predictor.predict(b"text")


def test_noise_is_flagged_with_the_signals_that_found_it(predictor):
    noise = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    result = predictor.predict(noise)
    assert result["ood"]
    assert "stages" in result["unusual_signals"]
    assert all(result["ood_signals"][name] <= 0.05 for name in result["unusual_signals"])


def test_a_caller_may_set_the_rate_and_the_length_of_top(predictor):
    results = predictor.predict_batch(toy_images(200)[0], false_flag_rate=0.5, top_k=1)
    assert 0.35 < np.mean([result["ood"] for result in results]) < 0.65
    assert {len(result["top"]) for result in results} == {1}
    with pytest.raises(LaplaceServeError, match=r"could never flag.*0\.004976"):
        predictor.predict_batch([], false_flag_rate=0.001)
