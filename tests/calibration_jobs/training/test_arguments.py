import pytest

from laplace_serve.calibration_jobs import train
from laplace_serve.models import LaplaceServeError
from support.toy import write_toy


@pytest.mark.parametrize("epochs", [1.0, "1"])
def test_epochs_may_come_as_a_config_file_or_the_environment_gives_them(epochs, tmp_path):
    toy = write_toy(tmp_path)
    history = train("lenet", toy["data"], toy["val"], out=tmp_path / "run", epochs=epochs, width=4)
    assert len(history) == 1


def test_a_list_in_place_of_a_path_is_named(tmp_path):
    with pytest.raises(LaplaceServeError, match=r"train\(\) got data=list"):
        train("lenet", [], "val", out=tmp_path / "run", epochs=1)


def test_a_misspelt_argument_gets_the_nearest_name(tmp_path):
    with pytest.raises(LaplaceServeError, match=r"no argument 'coling'\. Did you mean 'cooling'"):
        train("lenet", "data", "val", out=tmp_path / "run", epochs=1, coling="none")
