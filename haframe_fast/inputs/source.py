"""From a path to bytes, and from bytes to clean text."""

import bz2
import gzip
import io
import lzma
import os
import re
import unicodedata
import warnings
import zlib
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Any

from .._core.files import decode_text
from ..errors import TaxonomyError, TaxonomyWarning
from . import limits

PACKED = {gzip: rb"\x1f\x8b", lzma: rb"\xfd7zXZ\x00", bz2: rb"BZh[1-9]1AY&SY"}
COMMENT = r"[ \t]*(?:#(?!\d|[\da-fA-F]{6}\b)|// |% )"  # but no number or colour
CONTROL = re.compile(r"[\x00-\x08\x0b\x0e-\x1f]")
INVISIBLE = re.compile("[\ufeff\u200b]")
FENCE = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)


class Text:
    """A file's text in composed form, with plain line ends."""

    def __init__(self, text: str) -> None:
        self.text = text

    def after(self, count: int) -> "Text":
        """With the first lines blank, so that the others keep their numbers."""
        *skipped, rest = (self.text + "\n").split("\n", count)
        return Text("\n" * len(skipped) + rest)

    def lines(self) -> Iterator[tuple[int, str]]:
        """The numbered lines that hold more than separators and are no comments."""
        is_comment = re.compile(COMMENT).match
        for number, line in enumerate(split_lines(self.text), 1):
            if line.strip(" \t\n,;") and not is_comment(line):
                yield number, line.rstrip("\n")

    @cached_property
    def sample(self) -> list[str]:
        """Enough of the first lines to tell a format by."""
        lines = [line for _, line in islice(self.lines(), 1000)]
        return lines[: max(30, 200_000 * len(lines) // (sum(map(len, lines)) + 1))]


def read_bytes(path: str | os.PathLike[str], is_limited: bool = True) -> bytes:
    def drain(file: Any) -> bytes:
        data = io.BytesIO()
        while block := file.read(2**22):
            data.write(block)
            if is_limited:
                limits.check_size(data.tell())
        return data.getvalue()

    with open(os.path.expanduser(path), "rb") as file:
        if is_limited:
            limits.check_size(os.fstat(file.fileno()).st_size)
        data = drain(file)
    for packer, magic in [*PACKED.items(), *PACKED.items()]:  # a download can add a second layer
        if re.match(magic, data):
            try:
                data = drain(packer.open(io.BytesIO(data)))
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise TaxonomyError(f"the {packer.__name__} data is damaged or cut short ({error})") from None
    return data


def decode(data: bytes, encoding: str | None = None) -> Text:
    try:
        text, warning = decode_text(data, encoding)
    except ValueError as error:
        raise TaxonomyError(str(error)) from None
    if warning:
        warnings.warn(warning, TaxonomyWarning, stacklevel=2)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if control := CONTROL.search(text):
        line = line_at(text, control.start())
        raise TaxonomyError(f"line {line} has the control character {control[0]!r}: the file is damaged")
    if not text.isascii():
        text = unicodedata.normalize("NFC", INVISIBLE.sub("", text).replace("\xa0", " "))
    if not text or text.isspace():
        raise TaxonomyError("the file is empty")
    fenced = FENCE.fullmatch(text)
    return Text("".join(fenced.groups()) if fenced else text)


def split_lines(text: str) -> Iterator[str]:
    """Lines with their ends, a block at a time: a sample then costs little, and no file is held twice."""
    ends = [0]
    while end := text.find("\n", ends[-1] + 2**16) + 1:
        ends.append(end)
    return chain.from_iterable(io.StringIO(text[a:b]) for a, b in zip(ends, [*ends[1:], len(text)]))


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
