"""From a path to bytes, and from bytes to clean text and its lines."""

import bz2
import gzip
import io
import lzma
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ..._core.files import decode_text
from ...errors import TaxonomyError
from ...inputs import limits
from .job import Job

PACKED = {gzip: rb"\x1f\x8b", lzma: rb"\xfd7zXZ\x00", bz2: rb"BZh[1-9]1AY&SY"}
FOREIGN = {
    rb"PAR1[\x00-\x1f]": "Parquet: load it as a data frame and call Taxonomy.from_table",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive: unpack it",
    rb"(?s).{8}\{\"__metadata__\"": "safetensors: load_frame opens a frame, which holds its taxonomy",
    rb"version https://git-lfs": "a Git LFS pointer: fetch the file itself with git lfs pull",
    rb"\W{0,9}<(?i:\?xml|!doctype|html|\w+[^<>\n]*>\s*<)": "XML or HTML: convert it to CSV, JSON or OBO",
    rb"\W{0,9}#NEXUS": "NEXUS: export its tree as Newick",
}
COMMENTS = ("#", "// ", "% ")
COMMENT_WARNING = "took line {} for a comment: put a name in quotes, and a space after the # of a comment"
CONTROL = re.compile(r"[\x00-\x08\x0b\x0e-\x1f]")
INVISIBLE = re.compile("[\ufeff\u200b]")
FENCE = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)


@dataclass
class Document:
    """Lists, dicts and scalars, from JSON or YAML."""

    value: Any


class Text:
    """A file's text in composed form, with plain line ends. `sample` is enough to tell a format by."""

    def __init__(self, text: str) -> None:
        self.text = text
        lines = [line for _, line in islice(self.lines(), 1000)]
        self.sample = lines[: max(10, 200_000 * len(lines) // (sum(map(len, lines)) + 1))]

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines that hold more than separators and are no comments."""
        for number, line in enumerate(split_lines(self.text), 1):
            if line.strip(" \t\n,;") and not line.lstrip().startswith(COMMENTS):
                yield number, line.rstrip("\n")

    def warn_of_comments(self, job: Job, mark: str = "") -> None:
        """A line such as ``#1 hits``, if it has `mark` as the data does, may hold a name."""
        if "#" in self.text and (found := re.search(rf"(?m)^[ \t]*#[^\s#].*{re.escape(mark)}", self.text)):
            job.warnings.append(COMMENT_WARNING.format(line_at(self.text, found.start())))


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    with open(os.path.expanduser(path), "rb") as file:
        limits.check_size(os.fstat(file.fileno()).st_size)
        data = _drain(file)
    for packer, magic in [*PACKED.items()] * 2:  # a download can add a second layer
        if re.match(magic, data):
            try:
                data = _drain(packer.open(io.BytesIO(data)))
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise TaxonomyError(f"the {packer.__name__} data is damaged or cut short ({error})") from None
    return data


def read(data: bytes, job: Job) -> Text:
    for magic, advice in FOREIGN.items():
        if re.match(magic, data):
            raise TaxonomyError(f"this file is {advice}")
    try:
        text, warning = decode_text(data[:-1] if data.endswith(b"\n\x1a") else data, job.encoding)
    except ValueError as error:
        raise TaxonomyError(str(error)) from None
    job.warnings += filter(None, [warning])
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if control := CONTROL.search(text):
        line = line_at(text, control.start())
        raise TaxonomyError(f"line {line} has the control character {control[0]!r}: the file is damaged")
    if not text.isascii():
        text = unicodedata.normalize("NFC", INVISIBLE.sub("", text).replace("\xa0", " "))
    if not text or text.isspace():
        raise TaxonomyError("the file is empty")
    limits.check_nodes(text.count("\n"), "lines")
    return Text("".join(fenced.groups()) if (fenced := FENCE.fullmatch(text)) else text)


def split_lines(text: str) -> Iterator[str]:
    """Lines with their ends, a block at a time: a sample then costs little, and no file is held twice."""
    ends = [0]
    while end := text.find("\n", ends[-1] + 2**16) + 1:
        ends.append(end)
    return chain.from_iterable(io.StringIO(text[a:b]) for a, b in zip(ends, [*ends[1:], len(text)]))


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _drain(file: Any) -> bytes:
    data = io.BytesIO()
    while block := file.read(2**22):
        limits.check_size(data.tell() + len(block))
        data.write(block)
    return data.getvalue()
