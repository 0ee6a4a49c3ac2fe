import pytest

from laplace_serve.models.base.errors import SettingsError
from laplace_serve.models.images.preprocessing import build_preprocessing, read_preprocessing_file

SETTINGS = {"resize": "crop", "resize_to": 256, "mean": [0.5, 0.4, 0.3]}
TEXTS = {
    "json": '{\n\t"resize": "crop",\n\t"resize_to": 256,\n\t"mean": [0.5, 0.4, 0.3]\n}\n',
    "toml": '# café\nresize = "crop"\nresize_to = 256\nmean = [0.5, 0.4, 0.3]\n',
    "yaml": "# café\nresize: crop\nresize_to: 256\nmean:\n\t- 0.5\n\t- 0.4\n\t- 0.3\n",
}


@pytest.mark.parametrize("syntax", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_read_alike_however_they_were_saved(tmp_path, syntax, encoding):
    for name, newline in ((f"rule.{syntax}", "\n"), (f"rule.{syntax}.txt", "\r\n")):
        (tmp_path / name).write_text(TEXTS[syntax], encoding, newline=newline)
        assert read_preprocessing_file(tmp_path / name) == SETTINGS


@pytest.mark.parametrize("text", ["(0.5, 0.4, 0.3)", "0.5,0.4,0.3", "0.5, .4, 0.3,"])
def test_a_pasted_tuple_is_a_value_for_each_channel(tmp_path, text):
    (tmp_path / "rule.yml").write_text(f"size: 8\nmean: {text}\nstd: '0.25'\n")
    rule = build_preprocessing(read_preprocessing_file(tmp_path / "rule.yml"))
    assert (rule.mean, rule.std) == ((0.5, 0.4, 0.3), (0.25,))


def test_letter_case_and_dashes_are_understood(tmp_path):
    (tmp_path / "rule.yml").write_text("Resize: Crop\nresize-to: 256\nmean: [0.5, 0.4, 0.3]\n")
    assert read_preprocessing_file(tmp_path / "rule.yml") == SETTINGS


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("rule.yaml", "chanels: bgr", "Did you mean 'channels'"),
        ("rule.yaml", "size: 32\nsize: 64", "size twice"),
        ("rule.json", '{"size": 32, "size": 64}', "size twice"),
        ("rule.yaml", "", "no settings"),
        ("rule.json", "[32]", "no settings"),
        ("rule.json", '{\n"size" 32}', "not valid JSON.*line 2"),
        ("rule.toml", "resize = crop", "not valid TOML.*line 1"),
        ("rule.yaml", "size: [32\nstd: 1", "not valid YAML.*line 1"),
        ("rule.cfg", "size: 32", "End it in one of .json"),
        ("rule.yaml", None, "Cannot read"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, name, text, cause):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(SettingsError, match=cause):
        read_preprocessing_file(tmp_path / name)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mean": 127.5, "std": 51}, "divide both by 255: mean 0.5 and std 0.2"),
        ({"mean": 0, "std": 255}, "divide both by 255: mean 0 and std 1"),
        ({"std": [0.2, 0, 0.2]}, "std must be above 0"),
        ({"std": float("nan")}, "std is nan"),
        ({"mean": [0.5, 0.5]}, "mean has 2 values"),
        ({"mean": [0.5] * 3, "channels": "gray"}, "give one"),
        ({"size": 0, "filter": "cubic"}, "size is 0.*; filter is 'cubic'.*'bicubic'"),
        ({"size": [3, 224, 224]}, r"\[height, width\]"),
        ({"size": True}, "size is True"),
        ({"resize_to": 256}, "set resize to crop"),
        ({"resize": "letterbox", "pad": 114}, "by 255"),
        ({"intensity_range": [9, 9]}, "must rise"),
        ({"filtre": "box"}, "Did you mean 'filter'"),
    ],
)
def test_wrong_settings_are_explained(change, cause):
    with pytest.raises(SettingsError, match=cause):
        build_preprocessing({"size": 32, "mean": 0.5, "std": 0.5} | change)


@pytest.mark.parametrize("text", ["24x32", "24 X 32", "24×32", "[24, 32]", "[024, 032]"])
def test_a_size_is_written_as_on_the_command_line(tmp_path, text):
    (tmp_path / "rule.yaml").write_text(f"size: {text}\nresize_to: {text}\nresize: crop", "utf-8")
    rule = build_preprocessing(
        read_preprocessing_file(tmp_path / "rule.yaml") | {"mean": 0, "std": 1}
    )
    assert rule.size == rule.resize_to == (24, 32)


@pytest.mark.parametrize("text", ["24x32x3", "24x", "0x10", "24:32", "1,024"])
def test_what_is_no_size_is_not_read_as_another_number(tmp_path, text):
    (tmp_path / "rule.yaml").write_text(f"size: {text}\nmean: 0\nstd: 1")
    with pytest.raises(SettingsError, match=f"size is '{text}'"):
        build_preprocessing(read_preprocessing_file(tmp_path / "rule.yaml"))


def test_what_is_not_utf_8_is_refused(tmp_path):
    (tmp_path / "rule.yaml").write_text("size: 32 # размер", "cp1251")
    with pytest.raises(SettingsError, match=r"line 1: .*Save the file as UTF-8"):
        read_preprocessing_file(tmp_path / "rule.yaml")


def test_normalisation_is_never_guessed():
    with pytest.raises(SettingsError, match=r"give --mean.*give --std"):
        build_preprocessing({"size": 32})
