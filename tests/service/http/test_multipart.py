import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laplace_serve.service.base.errors import MalformedBodyError
from laplace_serve.service.http.uploads import FormReader


def form(parameters, content=b"x"):
    head = f'--edge\r\nContent-Disposition: form-data; name="file"; {parameters}\r\n\r\n'
    return head.encode() + content + b"\r\n--edge--\r\n"


def read(*blocks):
    parts = []
    with FormReader('multipart/form-data; boundary="edge"', parts.append) as reader:
        for block in blocks:
            reader.feed(block)
    return [(name, filename, b"".join(pieces)) for name, filename, pieces in parts]


@pytest.mark.parametrize(
    ("parameters", "filename"),
    [
        ("filename=cat.jpg", "cat.jpg"),
        ("filename*=UTF-8''é.png", "é.png"),
        ("filename*=idna''a; filename*0=b", None),
        ('FILENAME="a; b.jpg"', "a; b.jpg"),
        ('filename="Käse 猫.jpg"', "Käse 猫.jpg"),
        ('filename="C:\\photos\\cat.jpg"', "C:\\photos\\cat.jpg"),
        ('filename="a%22b%0A100%.jpg"', 'a"b\n100%.jpg'),
        ('filename="a\\"b.jpg"', 'a"b.jpg'),
        ("filename=\"K_se.jpg\"; filename*=UTF-8''K%C3%A4se.jpg", "Käse.jpg"),
        ("filename*=UTF-8''K%C3%A4se.jpg; filename=\"K_se.jpg\"", "Käse.jpg"),
    ],
)
def test_file_names_arrive_as_clients_mean_them(parameters, filename):
    assert read(form(parameters)) == [("file", filename, b"x")]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([b"\r", b"\n", b"-", b"edg", b"\r\n--edg", b"\xff"])),
    st.integers(1, 150),
)
def test_content_is_whole_wherever_the_blocks_end(pieces, cut):
    content = b"".join(pieces)
    if b"\n--edge" not in b"\n" + content:
        body = form("filename=a", content)
        assert read(body[:cut], body[cut:]) == [("file", "a", content)]


@settings(derandomize=True, deadline=None)
@given(st.text(max_size=40) | st.text("filename*=;\"'%0\\", max_size=40))
def test_any_header_gives_a_name_that_is_text_or_a_clear_refusal(parameters):
    try:
        parts = read(form(f"filename{parameters}"))
    except MalformedBodyError:
        return
    assert all((filename or "").encode().decode() == (filename or "") for _, filename, _ in parts)
