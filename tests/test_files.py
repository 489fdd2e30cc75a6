"""Bytes to text, cells that stay text, and safe writing."""

import os

import pytest

from haframe_fast._core.files import decode_text, escape_cell, unescape_cell, write_atomically


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_is_read_in_silence_even_where_the_first_accent_is_late(encoding):
    text = "animal,cat\n" * 30_000 + "plant,café\n"
    assert decode_text(text.encode(encoding)) == (text, None)


@pytest.mark.parametrize("text", ["root\n│   │   ├── wolf\n│   └── fox\n", "fox,oak\nfox,狗\n", "• 🐺 › é\n"])
def test_utf8_full_of_symbols_is_not_taken_for_a_code_page(text):
    assert decode_text(text.encode()) == (text, None)


def test_a_code_page_warns_unless_it_is_named():
    text = "parent,child\ndyr,bjørn\ndyr,får\nplante,blåbær\nplante,eg\n"
    found, warning = decode_text(text.encode("cp1252"))
    assert found == text
    assert "encoding='cp1252'" in warning
    assert decode_text(text.encode("cp850"), "cp850") == (text, None)
    with pytest.raises(ValueError, match="line 2 is not valid utf-8"):
        decode_text(text.encode("cp1252"), "utf-8")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("animal,élan\nanimal,chèvre\nplante,chêne\n", "cp1252"),
        ("животное,кошка\nрастение,берёза\n", "cp1251"),
    ],
)
def test_a_code_page_that_the_bytes_do_not_show_must_be_named(text, encoding):
    with pytest.raises(ValueError, match="does not show its encoding.*encoding="):
        decode_text(text.encode(encoding))
    assert decode_text(text.encode(encoding), encoding) == (text, None)


@pytest.mark.parametrize(
    "text",
    ["=1+1", "'=1+1", "-x", "+1", "@a", "'quoted'", "plain", "", " =1", "a;=1", "a;'=1", "\tx", "\uff1d1"],
)
def test_escaped_cells_are_no_formulas_and_come_back(text):
    assert not escape_cell(text).startswith(tuple("=+-@"))
    assert unescape_cell(escape_cell(text)) == text


def test_only_a_writable_regular_file_is_replaced(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "kept").write_text("old")
    (tmp_path / "kept").chmod(0o444)
    for name, cause in {"pipe": "a pipe", "loop": "symbolic links", "kept": "read-only"}.items():
        with pytest.raises(OSError, match=cause):
            write_atomically(tmp_path / name, b"new")
    assert (tmp_path / "pipe").is_fifo()
    assert (tmp_path / "kept").read_text() == "old"
    monkeypatch.setenv("HOME", str(tmp_path))
    write_atomically("~/home", b"new")
    assert (tmp_path / "home").read_bytes() == b"new"
