"""Bytes to text, text that stays text in a CSV, and writing files so that a failure loses nothing."""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
import uuid
from pathlib import Path

import chardet

UNICODE = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
)
LEGACY = ("cp1252", "cp1250", "cp1251", "cp932", "gb18030")
FORMULA = re.compile(r"'*[=+\-@\t\r]")


def decode_text(data: bytes, encoding: str | None = None) -> tuple[str, str | None]:
    """The text without a byte-order mark, and a warning for the user if a legacy encoding was guessed.

    Raises:
        ValueError: where the bytes are not text in that encoding, or in any that is tried.
    """
    found = encoding or chardet.detect(
        data, max_bytes=len(data) or 1, include_encodings=UNICODE + LEGACY, compat_names=False
    ).get("encoding")
    if found is None:
        raise ValueError("the file is not text, or is in a rare encoding, which encoding= can name")
    try:
        text = data.decode(found).removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"encoding={found!r} is not a text encoding that Python knows") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} is not valid {found}: save the file as UTF-8, or name its encoding with encoding="
        ) from None
    if encoding or found.lower() in UNICODE:
        return text, None
    return text, f'the file is not UTF-8 and was read as {found}: confirm that with encoding="{found}"'


def escape_cell(text: str) -> str:
    """Put an apostrophe before text such as ``=1+1``, which a spreadsheet would run as a formula."""
    return f"'{text}" if FORMULA.match(text) else text


def unescape_cell(text: str) -> str:
    """The inverse of `escape_cell`."""
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text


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
