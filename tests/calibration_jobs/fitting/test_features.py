from laplace_serve.calibration_jobs import fit
from laplace_serve.calibration_jobs.data import files
from laplace_serve.models.base.errors import ImageError
from support.toy import png, toy_images, write_toy


def test_a_skipped_file_is_used_once_it_can_be_read(tmp_path, monkeypatch):
    folder = tmp_path / "images"
    folder.mkdir()
    for index, image in enumerate(toy_images(40)[0]):
        (folder / f"{index}.png").write_bytes(png(image))
    arguments = write_toy(tmp_path / "inputs") | {"data": folder, "out": tmp_path / "bundle"}
    arguments["cache"] = tmp_path / "cache"
    read = files._read
    with monkeypatch.context() as patch:
        denied = ImageError("Permission denied.")
        patch.setattr(
            files, "_read", lambda file: denied if file.endswith("39.png") else read(file)
        )
        assert fit(**arguments).validation.fit_images == 39
    assert fit(**arguments).validation.fit_images == 40
