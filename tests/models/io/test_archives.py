import gzip
import io
import lzma
import struct
import tarfile
import tracemalloc
import zipfile
import zlib
from contextlib import closing, suppress
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laplace_serve.models.base.errors import ImageError, ImageTooLargeError
from laplace_serve.models.io.archives import (
    ArchiveError,
    ArchiveTooLargeError,
    Limits,
    is_image,
    read_entries,
    read_image,
    tar_entries,
)
from support.archives import tar_of, zip_of
from support.toy import png, toy_images

A, B, C = map(png, toy_images(3)[0])
FILES = [("b/2.png", A), ("a/deep/1.PNG", B), ("b/2.png", C), ("猫/é.png", A), ("no suffix", B * 9)]
LIMITS = Limits(entries=10**6, unpacked_bytes=2**40)


def in_two_streams(compress):
    return lambda files: compress(tar_of(files)[:700]) + compress(tar_of(files)[700:])


PACKERS = {
    "zip": zip_of,
    "stored zip": partial(zip_of, method=zipfile.ZIP_STORED),
    "bzip2 zip": partial(zip_of, method=zipfile.ZIP_BZIP2),
    "lzma zip": partial(zip_of, method=zipfile.ZIP_LZMA),
    "tar": tar_of,
    "GNU tar": partial(tar_of, format=tarfile.GNU_FORMAT),
    **{f"tar.{kind}": partial(tar_of, compression=kind) for kind in ("gz", "bz2", "xz")},
    "two gzip members": in_two_streams(gzip.compress),
    "two xz streams": in_two_streams(lzma.compress),
}
each_packer = pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("archives") / "archive"

    def read(data, limits=LIMITS):
        path.write_bytes(data)
        with closing(read_entries(path, limits)) as entries:
            return [(each.name, read_image(each, 2**20)) for each in entries if is_image(each)]

    return read


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@each_packer
def test_images_come_in_archive_order_without_clutter(read, pack):
    clutter = ["__MACOSX/b/._2.png", "b/._2.png", ".DS_Store", "b/.ipynb_checkpoints/2.png"]
    others = [(name, A) for name in clutter] + [("Thumbs.db", b"\xd0\xcf\0"), ("a.txt", b"notes")]
    assert read(pack(others[:3] + FILES + others[3:])) == FILES


def test_zip64_is_read(read, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    data = zip_of(FILES)
    assert b"PK\x06\x06" in data
    assert read(data) == FILES


@pytest.mark.parametrize(
    ("raw", "name"),
    [
        ("é猫.png".encode(), "é猫.png"),  # macOS sets no flag
        ("Größe.png".encode("cp437"), "Größe.png"),  # Windows Explorer
        (b"cats\\1.png", "cats/1.png"),  # PowerShell
        (b"./1.png", "1.png"),
        (b"../../1.png", "../../1.png"),
    ],
)
def test_zip_names_are_read_as_they_were_meant(read, raw, name):
    stand_in = "Q" * len(raw)
    assert read(zip_of([(stand_in, A)]).replace(stand_in.encode(), raw)) == [(name, A)]


def test_the_unicode_name_beside_a_legacy_one_is_taken(read):
    member, name = zipfile.ZipInfo("__.png"), "кот.png".encode()
    member.extra = struct.pack("<HHBI", 0x7075, 5 + len(name), 1, zlib.crc32(b"__.png")) + name
    assert read(zip_of([(member, A)])) == [("кот.png", A)]


def test_a_tar_name_that_is_not_utf8_is_spelled_out(read):
    data = tar_of([("é.png", A)], format=tarfile.GNU_FORMAT, encoding="latin-1")
    assert read(data) == [("\\xe9.png", A)]


def test_a_macos_zip_whose_offsets_wrap_at_4_gib_is_read(tmp_path):
    data = zip_of([("1.png", A), ("2.png", B), ("3.png", C)])
    _, second, third = (each.header_offset for each in zipfile.ZipFile(io.BytesIO(data)).filelist)
    data = bytearray(data)
    listing = data.index(b"2.png", third) - 4
    struct.pack_into("<I", data, listing, second + 2**31)
    with (tmp_path / "sparse.zip").open("wb") as file:
        for part in (data[:second], data[second:third], data[third:]):
            file.write(part)
            file.seek(2**31, io.SEEK_CUR)
    entries = read_entries(tmp_path / "sparse.zip", LIMITS)
    assert [read_image(entry, 2**20) for entry in entries] == [A, B, C]


@each_packer
def test_a_truncated_archive_never_passes_for_a_shorter_one(read, pack):
    data = pack([*FILES, ("inner.zip", zip_of(FILES[:1]))])
    # A plain tar ends in padding, which holds nothing.
    for size in range(0, len(data.rstrip(b"\0")), 128):
        with pytest.raises(ArchiveError):
            read(data[:size])


def test_joined_tars_are_refused_and_not_half_read(read):
    with pytest.raises(ArchiveError, match="more data follows"):
        read(tar_of(FILES) * 2)


@each_packer
@given(position=st.floats(0, 1, exclude_max=True), value=st.integers(0, 255))
def test_damage_raises_only_our_own_errors(read, pack, position, value):
    data = bytearray(pack(FILES[:2]))
    data[int(position * len(data))] = value
    with suppress(ArchiveError):
        assert all(isinstance(content, bytes | ImageError) for _, content in read(data))


def test_damage_to_one_zipped_file_spares_the_others(read):
    data = zip_of(FILES[:3], zipfile.ZIP_STORED).replace(B, B[:-1] + b"!")
    first, second, third = (content for _, content in read(data))
    assert (first, third) == (A, C)
    assert "damaged inside the zip" in str(second)


@pytest.mark.parametrize(("offset", "value", "cause"), [(8, 1, "encrypted"), (10, 9, "Deflate64")])
def test_a_zip_that_cannot_be_read_says_why(read, offset, value, cause):
    data = bytearray(zip_of(FILES))
    data[data.index(b"PK\x01\x02") + offset] = value
    with pytest.raises(ArchiveError, match=cause):
        read(data)


def test_the_last_part_of_a_split_zip_says_what_it_is(read):
    data = bytearray(zip_of(FILES)[100:])
    data[-18] = 1  # the number of this part
    with pytest.raises(ArchiveError, match="split zip"):
        read(data)


def test_a_link_is_reported_and_not_followed(read):
    link = tarfile.TarInfo("link.png")
    link.type, link.linkname = tarfile.SYMTYPE, "1.png"
    _, (name, content) = read(tar_of([("1.png", A), (link, b"")]))
    assert name == "link.png"
    assert "is a link" in str(content)


@each_packer
def test_limits_hold_exactly_for_entries_and_at_all_for_size(read, pack):
    assert read(pack(FILES), LIMITS._replace(entries=len(FILES))) == FILES
    with pytest.raises(ArchiveTooLargeError, match="max-archive-entries"):
        read(pack(FILES), LIMITS._replace(entries=len(FILES) - 1))
    with pytest.raises(ArchiveTooLargeError, match="max-unpacked-bytes"):
        read(pack(FILES), LIMITS._replace(unpacked_bytes=5000))


def test_a_huge_tar_entry_is_refused_from_its_header_alone(read):
    member = tarfile.TarInfo("huge.png")
    member.size = 2**41
    with pytest.raises(ArchiveTooLargeError):
        read(gzip.compress(member.tobuf()))


def test_an_xz_stream_that_asks_for_gigabytes_is_refused(read):
    data = bytearray(tar_of(FILES, "xz"))
    data[16] = 40  # the first block's dictionary size: 4 GiB
    struct.pack_into("<I", data, 20, zlib.crc32(data[12:20]))
    with pytest.raises(ArchiveError, match="Memory usage limit"):
        read(data)


@pytest.mark.parametrize("before", [[], [("large.png", bytes(2**22))]], ids=["first", "later"])
def test_a_huge_tar_header_is_not_read(read, before):
    with pytest.raises(ArchiveError, match="header is too large"):
        read(tar_of([*before, ("n" * 2**21, A)], "gz"))


def test_padding_after_a_tars_end_counts_against_the_limit(read):
    with pytest.raises(ArchiveTooLargeError):
        read(gzip.compress(tar_of(FILES) + bytes(2**21)), LIMITS._replace(unpacked_bytes=2**20))


@pytest.mark.parametrize("kind", ["zip", "bzip2 zip", "tar.gz"])
def test_memory_follows_neither_the_size_of_an_entry_nor_their_number(read, kind):
    data = PACKERS[kind]([("blank", bytes(2**24)), ("blank.png", bytes(2**24))])
    assert isinstance(read(data)[0][1], ImageTooLargeError)
    assert peak_bytes(lambda: read(data)) < 2**23
    data = PACKERS[kind]([(f"{number:0400}.txt", b"") for number in range(3000)])
    assert peak_bytes(lambda: read(data)) < 2**20


def test_a_compressed_tar_is_read_once():
    class Counting(io.BytesIO):
        total = 0

        def read(self, size=-1):
            data = super().read(size)
            self.total += len(data)
            return data

    data = tar_of(FILES * 100, "gz", compresslevel=0)
    file = Counting(data)
    images = [read_image(each, 2**20) for each in tar_entries(file, LIMITS) if is_image(each)]
    assert images == [content for _, content in FILES * 100]
    assert file.total < 1.01 * len(data)
