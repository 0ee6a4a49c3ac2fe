import io

from PIL import Image

from laplace_serve.calibration_jobs import fit
from laplace_serve.models import Predictor
from support.command import run
from support.toy import toy_images, write_toy


def test_the_bundle_keeps_reduced_decoding_and_hands_it_on(tiny_bundle, tmp_path):
    toy, reduced = write_toy(tmp_path), tmp_path / "reduced"
    files = [toy[key] for key in ("model", "data", "val")]
    words = ["--model", files[0], "--data", files[1], "--val", files[2], "--like", tiny_bundle]
    run("fit", *words, "--reduced-jpeg", "--out", reduced)
    assert "reduced JPEG decoding" in " ".join(run("inspect", reduced).stdout.split())

    photo = io.BytesIO()
    Image.fromarray(toy_images(1)[0][0]).resize((403, 301)).save(photo, "JPEG")
    before, after = (Predictor.load(b).predict(photo.getvalue()) for b in (tiny_bundle, reduced))
    assert before["label"] == after["label"]
    assert before["ood_score"] != after["ood_score"]

    assert fit(*files, like=reduced, out=tmp_path / "next").preprocessing.reduced_jpeg
    off = fit(*files, like=reduced, reduced_jpeg=False, out=tmp_path / "next")
    assert not off.preprocessing.reduced_jpeg
