import pytest

from laplace_serve.models.base.errors import SettingsError
from laplace_serve.service.base.settings import load_settings

FIRST, SECOND = "first-secret-0123456789", "c2Vjb25k+secret/#0123=="


def keys_of(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    return load_settings(bundle="b", api_key_file=tmp_path / "keys").accepted_keys


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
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


@pytest.mark.parametrize(
    "line",
    [
        *("[staging]", "<your-key>", "**Production**", "--prod--", "```text", "${API_KEY}", "$KEY"),
        *("NAME=", "API_KEY=", "PASSWORD=", "token=", "myApiKey=", "LAPLACE_SERVE_API_KEYS="),
        *("[2024]", "KEY1=", "Key2=", "key_1=", "myapp_prod_key2=", "K8S_API_TOKEN_PROD="),
    ],
)
def test_what_is_plainly_no_key_stops_the_start(tmp_path, monkeypatch, line):
    with pytest.raises(SettingsError, match=r"Line 1 of .* holds no key") as raised:
        keys_of(tmp_path, line.encode())
    assert line not in str(raised.value)
    monkeypatch.setenv("LAPLACE_SERVE_API_KEYS", f"{FIRST},{line}")
    with pytest.raises(SettingsError, match=r"Entry 2 of .* holds no key"):
        load_settings(bundle="b")


@pytest.mark.parametrize(
    "word",
    [
        *("Production", "staging", "API_KEYS", "mobile-clients", "TeamBlue", "Team2", "//qa"),
        *("a@b.org", "prod-eu-west", "eu-west-1", "PROD_API_KEYS", "team1", "iOS"),
        *("2026-03-01", "01.03.2026", "2026", "1."),
    ],
)
def test_a_word_above_a_real_key_is_a_heading_unless_it_is_quoted(tmp_path, word):
    with pytest.raises(SettingsError, match=r"Line 3 of .* like a heading") as raised:
        keys_of(tmp_path, f"{FIRST}\n\n{word}\n\n{SECOND}\n".encode())
    assert not any(key in str(raised.value) for key in (FIRST, SECOND, word))
    assert keys_of(tmp_path, f"'{word}'\n{SECOND}\n".encode()) == (word, SECOND)


@pytest.mark.parametrize(
    "keys",
    [
        ("secret",),
        ("alpha", "beta", "abc123"),
        ("abc123", FIRST, "dev"),
        ("Secret123", "abc123"),
        ("x7Kp2q", "xkqzvbnm", "sk_live_c2Vjb25kLXNlY3JldA0=", FIRST),
        ("c2hvcnQ=", "MFRGGZDFMZTWQ2I=", "qwhzkxvbnmrtplsdfgjc", "correct-horse-battery", FIRST),
    ],
)
def test_short_and_padded_keys_work(tmp_path, keys):
    assert keys_of(tmp_path, "\n".join(keys).encode()) == keys


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-le"])
def test_what_is_not_utf_8_is_refused_and_not_quoted(tmp_path, encoding):
    with pytest.raises(SettingsError, match="Save the file as UTF-8") as caught:
        keys_of(tmp_path, f"{FIRST} # ключи".encode(encoding))
    assert FIRST not in str(caught.value)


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
