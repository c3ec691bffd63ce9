import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddw.errors import InputError
from ddw.formats.text import MAX_TEXT_BYTES, read_text

TEXT = "tomo0_files: données/30\u00a0Å – even.mrc\nmw_angle: 60\n"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends_give_the_same_text(tmp_path, encoding, end):
    path = tmp_path / "config.yaml"
    path.write_bytes(TEXT.replace("\n", end).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize("text", ["", "\u221260\n0\n60\n", "a\u2212b\u00a0ｃ e\u0301.mrc"])
def test_characters_of_file_names_are_kept(tmp_path, text):
    path = tmp_path / "names.txt"
    path.write_bytes(text.encode())
    assert read_text(path) == text


@pytest.mark.parametrize(
    "raw",
    [
        bytes(1024),
        gzip.compress(b"60", mtime=0),
        b"\xff\xfe6\x000",
        b"-60\n0\0\n60\n",
    ],
)
def test_binary_and_damaged_files_are_refused(tmp_path, raw):
    path = tmp_path / "a.tlt"
    path.write_bytes(raw)
    with pytest.raises(InputError, match=r"a\.tlt is not a text file"):
        read_text(path)


def test_a_huge_file_is_refused(tmp_path):
    path = tmp_path / "huge.tlt"
    with path.open("wb") as stream:
        stream.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="limit of 16 MiB"):
        read_text(path)


def test_missing_files_and_folders_are_named(tmp_path):
    with pytest.raises(InputError, match=r"a\.tlt does not exist"):
        read_text(tmp_path / "a.tlt")
    with pytest.raises(InputError, match="Cannot read"):
        read_text(tmp_path)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.binary(max_size=40))
def test_any_bytes_are_read_or_refused(tmp_path_factory, raw):
    path = tmp_path_factory.getbasetemp() / "any_bytes.txt"
    path.write_bytes(raw)
    try:
        assert not {"\r", "\0"} & set(read_text(path))
    except InputError as error:
        assert path.name in str(error)


@pytest.mark.parametrize("text", ["angle (°)\n-60°\n0°\n60°\n", "-60\n60", "dir: Müller\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "cp1252"])
def test_short_files_are_not_taken_for_another_script(tmp_path, text, encoding):
    (tmp_path / "a.tlt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.tlt") == text


def test_a_mark_of_utf_8_on_other_text_does_not_hide_the_first_line(tmp_path):
    (tmp_path / "a.tlt").write_bytes(b"\xef\xbb\xbf-60\xb0\n")
    assert read_text(tmp_path / "a.tlt") == "-60°\n"


def test_a_late_sign_decides_the_encoding(tmp_path):
    (tmp_path / "a.mdoc").write_bytes(b"a = 1\n" * 100_000 + b"T = M\xfcller\n\x1a")
    assert read_text(tmp_path / "a.mdoc").endswith("T = Müller\n")
