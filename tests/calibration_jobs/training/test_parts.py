import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from laplace_serve.calibration_jobs.base.charts import linear_axis, log_axis
from laplace_serve.calibration_jobs.data.labels import infer_classes
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.calibration_jobs.training.classifier import Classifier
from laplace_serve.calibration_jobs.training.examples import augmented, read_examples
from laplace_serve.calibration_jobs.training.loop import batch_loss, most_confident_near, rate_share
from laplace_serve.models.images.preprocessing import build_preprocessing


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("none", [1, 1, 1, 1]),
        ("piecewise", [1, 0.1, 0.01, 0.001]),
        ("cosine", [1, 0.5, 0.146, 0.00616]),
        ("linear", [1, 0.5, 0.25, 0.05]),
        ("exponential-slow", [1, 0.1, 0.0316, 0.0126]),
        ("exponential-fast", [1, 0.0316, 0.00562, 0.00141]),
    ],
)
def test_a_schedule_runs_its_course_after_the_warm_up(schedule, shares):
    steps = [0, 4, 9, 10, 60, 85, 105]
    found = [rate_share(schedule, step, 110, 10) for step in steps]
    assert found == pytest.approx([0.1, 0.5, 1, *shares], rel=5e-3)


def test_acets_search_takes_ten_steps_uphill_and_stays_between_black_and_white():
    network = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))
    network[1].weight.data = torch.tensor([[1.0, -1, 1], [0, 0, 0]])
    network[1].bias.data = torch.tensor([1.0, 0])
    found = most_confident_near(network, torch.tensor([[0.5, 0.5, 0.98]]))
    assert found[0].tolist() == pytest.approx([0.575, 0.425, 1])
    assert network.training
    assert network[0].num_batches_tracked == 0
    assert network[1].weight.grad is None


def test_ceda_adds_the_mean_log_confidence_on_noise_and_acet_a_higher_one():
    network, pixels, labels = nn.Linear(4, 3), torch.rand(8, 4), torch.arange(8) % 3

    def penalty(objective):
        torch.manual_seed(0)
        loss = batch_loss(network, pixels, labels, objective)
        assert loss.cross_entropy.item() == pytest.approx(
            nn.functional.cross_entropy(network(pixels), labels).item()
        )
        return (loss.total - loss.cross_entropy).item()

    torch.manual_seed(0)
    expected = network(torch.rand(8, 4)).softmax(1).amax(1).log().mean().item()
    assert penalty("plain") == 0
    assert penalty("ceda") == pytest.approx(expected, abs=1e-6)
    assert penalty("ceda") < penalty("acet") < 0


@pytest.mark.parametrize(
    ("augmentation", "columns"), [("crop", {2, 3, 4}), ("crop-flip", {2, 3, 4, 5})]
)
def test_augmentation_shifts_each_image_by_up_to_an_eighth(augmentation, columns):
    torch.manual_seed(0)
    pixels = torch.zeros(300, 1, 16, 8)
    pixels[:, :, 7, 3] = 1
    places = augmented(pixels, augmentation).nonzero()
    assert len(places) == 300
    assert (set(places[:, 2].tolist()), set(places[:, 3].tolist())) == ({5, 6, 7, 8, 9}, columns)


@pytest.mark.parametrize("channels", ["bgr", "gray"])
def test_training_sees_the_pixels_that_serving_does(tmp_path, channels):
    rng = np.random.default_rng(0)
    (tmp_path / "images").mkdir()
    files = [tmp_path / "images" / f"{name}.png" for name in "abcde"]
    Image.fromarray(rng.integers(0, 256, (20, 31, 3), np.uint8)).save(files[0])
    files[1].write_bytes(files[0].read_bytes()[:60])
    Image.fromarray(rng.integers(0, 65536, (9, 9), np.uint16)).save(files[2])
    for file in files[3:]:
        Image.fromarray(rng.integers(0, 256, (12, 12), np.uint8)).save(file)
    settings = {"size": 12, "resize": "letterbox", "pad": 0.4, "mean": 0.4, "std": 0.2}
    preprocessing = build_preprocessing(settings | {"channels": channels})
    dataset, labels = open_dataset(tmp_path / "images"), np.array([0, 1, 2, -1, 4])
    examples = read_examples(dataset, labels, preprocessing, tmp_path, "skipped.txt")
    pixels, kept = examples.batch(np.arange(len(examples)), "cpu")
    assert kept.tolist() == [0, 2, 4]

    network = nn.Sequential(nn.Flatten(), nn.Linear(pixels[0].numel(), 3))
    served = np.stack([preprocessing.prepare(files[at].read_bytes()) for at in kept])
    torch.testing.assert_close(
        Classifier(network, preprocessing)(pixels), network(torch.tensor(served)), rtol=0, atol=1e-4
    )


@given(st.lists(st.floats(1e-9, 1e9, width=64), min_size=1, max_size=5))
def test_an_axis_holds_its_values_with_few_ticks(values):
    for axis in (linear_axis("", values), log_axis("", values)):
        assert all(-1e-6 <= axis.fraction(value) <= 1 + 1e-6 for value in values)
        assert 2 <= len(axis.ticks) <= 9


@pytest.mark.parametrize(
    ("labels", "classes"), [("-1 0 1", "0 1"), ("-1 dog cat", "cat dog"), ("-1 1", "-1 1")]
)
def test_minus_one_in_a_table_is_a_class_only_on_a_scale_with_signs(tmp_path, labels, classes):
    Image.new("L", (4, 4)).save(tmp_path / "a.png")
    rows = "".join(f"a.png,{label}\n" for label in labels.split())
    (tmp_path / "data.csv").write_text(f"path,label\n{rows}")
    assert infer_classes(open_dataset(tmp_path / "data.csv")).names == tuple(classes.split())
