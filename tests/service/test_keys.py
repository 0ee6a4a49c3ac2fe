import pytest

from laplace_serve.models.errors import SettingsError
from laplace_serve.service.settings import load_settings

FIRST, SECOND = "first-secret-0123456789", "c2Vjb25k+secret/#0123=="


def keys_of(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    return load_settings(bundle="b", api_key_file=tmp_path / "keys").accepted_keys


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_key_file_is_read_as_people_save_it(tmp_path, encoding, newline):
    lines = [f"{FIRST}\t# café", "", "  # retired-secret", f' "{SECOND}" ', FIRST]
    assert keys_of(tmp_path, newline.join(lines).encode(encoding)) == (FIRST, SECOND)


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n", b"# none yet\n"])
def test_a_file_with_no_key_is_an_error(tmp_path, monkeypatch, content):
    monkeypatch.setenv("LAPLACE_SERVE_API_KEYS", FIRST)
    with pytest.raises(SettingsError, match="holds no API key"):
        keys_of(tmp_path, content)


@pytest.mark.parametrize(
    "line", ["team secret", "team,secret", "KEY=secret", "secret:", "-----", "secrét", "'secret"]
)
def test_a_line_that_is_not_one_key_is_named_but_not_repeated(tmp_path, line):
    with pytest.raises(SettingsError, match="Line 2 of") as raised:
        keys_of(tmp_path, f"{FIRST}\n{line}\n".encode())
    assert "secr" not in str(raised.value).replace(str(tmp_path), "")


def test_a_missing_or_huge_file_is_an_error(tmp_path):
    with pytest.raises(SettingsError, match="Cannot read the API keys"):
        load_settings(bundle="b", api_key_file=tmp_path / "absent")
    with pytest.raises(SettingsError, match="over 1 MiB"):
        keys_of(tmp_path, b"k" * 2**21)


@pytest.mark.parametrize("form", ["{},{}", " {} , {},\n", "{}\r\n{}", '"{},{}"', "'{}','{}'"])
def test_the_environment_lists_keys(monkeypatch, form):
    monkeypatch.setenv("LAPLACE_SERVE_API_KEYS", form.format(FIRST, SECOND))
    settings = load_settings(bundle="b")
    assert settings.accepted_keys == (FIRST, SECOND)
    assert FIRST not in repr(settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [("API_KEYS", ""), ("API_KEYS", " ,"), ("API_KEYS", '""'), ("API_KEY_FILE", "")],
)
def test_an_empty_variable_never_opens_the_server(monkeypatch, name, value):
    monkeypatch.setenv(f"LAPLACE_SERVE_{name}", value)
    with pytest.raises(SettingsError, match=f"LAPLACE_SERVE_{name} (is empty|holds no key)"):
        load_settings(bundle="b")
