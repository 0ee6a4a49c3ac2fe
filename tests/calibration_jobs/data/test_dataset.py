import tracemalloc

import numpy as np
import pytest

from laplace_serve.calibration_jobs.data.load import open_dataset


def test_a_folder_is_listed_in_the_order_of_its_whole_names(tmp_path):
    names = ["a-b/1.png", "a.png", "a/10.png", "a/2.png", "a/2/z.png", "a0.png", "é/1.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name, "utf-8")
    dataset = open_dataset(tmp_path)
    assert list(dataset.names) == sorted(names) == [item.decode() for item in dataset.items()]
    assert (dataset.names[-1], dataset.names[1:3]) == (names[-1], names[1:3])


@pytest.mark.parametrize(("form", "most_bytes"), [("folder", 60), ("images.npz", 10)])
def test_a_listing_takes_few_bytes_an_image(form, most_bytes, tmp_path):
    count = 5000
    np.savez(tmp_path / "images.npz", images=np.zeros((count, 1, 1), np.uint8))
    for index in range(count if form == "folder" else 0):
        (tmp_path / form / str(index % 20)).mkdir(parents=True, exist_ok=True)
        (tmp_path / form / str(index % 20) / f"{index:08d}.png").touch()
    open_dataset(tmp_path / form)  # What is imported or cached on first use is not the listing.
    tracemalloc.start()
    try:
        dataset = open_dataset(tmp_path / form)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(dataset) == count
    assert held < most_bytes * count
