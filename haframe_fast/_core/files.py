"""Bytes to text, text that stays text in a CSV, and writing files so that a failure loses nothing."""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
import uuid
from pathlib import Path

from charset_normalizer import from_bytes

UNICODE = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
LEGACY = ["cp1252", "cp1250"]
# Where a formula could start: at a cell's start, also after blanks, and after the separators that
# spreadsheets in other locales split on. The last four signs are the full-width forms. Apostrophes that
# stand there already get one more, so that the escape can be undone.
FORMULA = r"""'*[\s"\0\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]"""


def decode_text(data: bytes, encoding: str | None = None) -> tuple[str, str | None]:
    """The text without a byte-order mark, and a warning for the user if it was not Unicode.

    Raises:
        ValueError: where the bytes are not text in `encoding`, or do not show their encoding.
    """
    if encoding is not None:
        try:
            return data.decode(encoding).removeprefix("\ufeff"), None
        except LookupError:
            raise ValueError(f"encoding={encoding!r} is not a text encoding that Python knows") from None
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(f"line {line} is not valid {encoding}: name another with encoding=") from None
    # The library ranks by how much like prose a text looks, which can put a drawn tree in UTF-8 last. So it
    # is asked for every encoding that fits, short of those that give text full of NULs.
    found = from_bytes(data, cp_isolation=UNICODE + LEGACY, threshold=3, preemptive_behaviour=False)
    best = min(found, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if best is not None and best.encoding in UNICODE:
        return str(best), None
    rivals = [match for match in found if match is not best and match.encoding in LEGACY]
    if best is None or best.chaos > 0.01 or any(match.coherence >= best.coherence for match in rivals):
        raise ValueError(
            "the file is not UTF-8, and does not show its encoding: save it as UTF-8, or name the encoding, "
            "such as encoding='cp1252' for a Western European Windows, or encoding='cp1250' for a Central one"
        )
    warning = f"the file is not UTF-8 and was read as {best.encoding}"
    return str(best), f"{warning}: confirm that with encoding={best.encoding!r}"


def escape_cell(text: str) -> str:
    """Put an apostrophe before text such as ``=1+1``, which a spreadsheet would run as a formula."""
    return re.sub(rf"^(?='*[\t\r\n])|(?:^|(?<=[;\t\r\n]))(?={FORMULA})", "'", text)


def unescape_cell(text: str) -> str:
    """The inverse of `escape_cell`."""
    return re.sub(rf"^'(?='*[\t\r\n])|(?:^|(?<=[;\t\r\n]))'(?={FORMULA})", "", text)


def check_writable(path: str | os.PathLike[str]) -> Path:
    """The file that `path` stands for, unless it is a folder, pipe, device, symlink loop or read-only."""
    given = os.path.expanduser(path)
    try:
        mode = os.stat(given).st_mode
    except FileNotFoundError:
        return Path(os.path.realpath(given))
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file, but a pipe or a device", os.fspath(path))
    if not (mode & 0o222 and os.access(given, os.W_OK)):  # the bits bind the superuser too
        raise PermissionError(errno.EACCES, "The file is read-only", os.fspath(path))
    return Path(os.path.realpath(given))


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace `path` with `data`, or leave it as it was."""
    target = check_writable(path)
    scratch = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with scratch.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, scratch)
        os.replace(scratch, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None  # not the scratch name
    finally:
        scratch.unlink(missing_ok=True)
