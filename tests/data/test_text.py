import pytest

from uqconvert.data.text import read_text
from uqconvert.errors import UQError

UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
SHORT = ["a", "café", "Größe,y\n1,2\n", "t (°C);y\n1,5;2\n", "ÄÖÜ\ndog\n", "Gr€e\n", "a “q”\n", "a~{b\n"]


def read(folder, raw):
    path = folder / "names.txt"
    path.write_bytes(raw)
    return read_text(path)


@pytest.mark.parametrize("text", [*SHORT, "1,2\n" * 100_000 + "é"], ids=lambda text: text[:8])
def test_one_accent_is_enough_to_tell_the_encoding(tmp_path, text):
    assert read(tmp_path, text.encode("cp1252")) == text
    for encoding in UNICODE:
        assert read(tmp_path, ("\ufeff" + text).encode(encoding)) == text
        assert read(tmp_path, text.encode(encoding)) == text


def test_a_declaration_in_the_text_does_not_choose_the_encoding(tmp_path):
    text = '<?xml version="1.0" encoding="koi8-r"?>é'
    assert read(tmp_path, text.encode()) == read(tmp_path, text.encode("cp1252")) == text


@pytest.mark.parametrize("raw", [b"", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_an_empty_file_is_empty_text(tmp_path, raw):
    assert read(tmp_path, raw) == ""


@pytest.mark.parametrize(
    "raw",
    [b"a,y\n\x81\x8d,2\n", "猫、犬\n".encode("shift-jis"), b"a,y\n1\x00,2\n", "a,y\n".encode("utf-16")[:-1]],
)
def test_other_bytes_are_refused(tmp_path, raw):
    with pytest.raises(UQError, match="Save it as UTF-8"):
        read(tmp_path, raw)
