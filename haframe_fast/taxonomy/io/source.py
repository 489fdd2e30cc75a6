"""From a path to bytes, and from bytes to clean text."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import unicodedata
import zlib
from collections.abc import Callable
from typing import Any

from ...errors import TaxonomyError
from .. import limits
from .reading import Reading

PACKED: dict[str, tuple[bytes, Callable[..., Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "bzip2": (rb"BZh[1-9]1AY&SY", bz2.open),
}
FOREIGN = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook: save the sheet as CSV",
    rb"PAR1[\x00-\x1f]": "Parquet: load it as a data frame and call Taxonomy.from_table",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive: unpack it",
    rb"(?s).{8}\{\"__metadata__\"": "safetensors: load_frame opens a frame, which holds its taxonomy",
    rb"version https://git-lfs": "a Git LFS pointer: fetch the file itself with git lfs pull",
}
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
CONTROL = re.compile(r"[\x00-\x08\x0b\x0e-\x1f]")
INVISIBLE = re.compile("[\ufeff\u200b]")
FENCE = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)


def read_bytes(path: str | os.PathLike[str], reading: Reading) -> bytes:
    with open(os.path.expanduser(path), "rb") as file:
        limits.check_size(os.fstat(file.fileno()).st_size)
        data = _drain(file)
    for _ in range(2):  # a download can add a second layer
        for name, (magic, opener) in PACKED.items():
            if re.match(magic, data):
                try:
                    data = _drain(opener(io.BytesIO(data)))
                except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                    raise TaxonomyError(f"the {name} data is damaged or cut short ({error})") from None
                reading.notes.append(f"packed with {name}")
                break
    return data


def decode(data: bytes, reading: Reading) -> str:
    """Text in composed form with plain line ends. Lines keep their numbers."""
    for magic, advice in FOREIGN.items():
        if re.match(magic, data):
            raise TaxonomyError(f"this file is {advice}")
    text = _characters(data, reading).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.rstrip("\x1a")
    if control := CONTROL.search(text):
        raise TaxonomyError(
            f"line {line_at(text, control.start())} has the control character {control.group()!r}: "
            "the file is damaged, or is not text"
        )
    if not text.isascii():
        text = unicodedata.normalize("NFC", INVISIBLE.sub("", text).replace("\xa0", " "))
    if not text or text.isspace():
        raise TaxonomyError("the file is empty")
    limits.check_nodes(text.count("\n"), "lines")
    return "".join(fenced.groups()) if (fenced := FENCE.fullmatch(text)) else text


def is_plain(name: str) -> bool:
    """Whether `decode` passes the name through, and it fits on a line."""
    return not (CONTROL.search(name) or INVISIBLE.search(name) or re.search("[\r\n\ud800-\udfff]", name))


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _drain(file: Any) -> bytes:
    data = io.BytesIO()
    while chunk := file.read(2**22):
        limits.check_size(data.tell() + len(chunk))
        data.write(chunk)
    return data.getvalue()


def _characters(data: bytes, reading: Reading) -> str:
    encoding = next((name for mark, name in MARKS.items() if data.startswith(mark)), "utf-8")
    even, odd = data[:400:2].count(0), data[1:400:2].count(0)
    if encoding == "utf-8" and max(even, odd) > 4 * min(even, odd) + len(data[:400]) // 16:
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        if encoding != "utf-8" or not _is_western(data):
            raise TaxonomyError(
                f"line {line} is not valid {encoding.removesuffix('-sig').upper()}, and the file is not "
                "Windows-1252 text either: save it as UTF-8"
            ) from None
        encoding, text = "windows-1252", data.decode("cp1252")
    if not encoding.startswith("utf-8"):
        reading.notes.append(f"encoded as {encoding}")
    return text


def _is_western(data: bytes) -> bool:
    """Other scripts come as long runs of high bytes, and a file with some UTF-8 in it is mixed."""
    unassigned, runs = rb"[\x81\x8d\x8f\x90\x9d]", rb"[\x80-\x9f\xa1-\xff]{4}"
    return not re.search(b"|".join((unassigned, runs, rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")), data)
