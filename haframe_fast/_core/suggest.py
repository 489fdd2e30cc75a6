"""Near names for the message about an unknown one."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterable
from itertools import islice
from typing import Any

MOST_COMPARED = 5_000


class Suggester:
    """``Suggester(known)(name)`` is `` (did you mean 'x'?)``, or empty where nothing is near."""

    def __init__(self, known: Iterable[Any]) -> None:
        self.known = {_loose(name): name for name in known if name != ""}

    def __call__(self, name: Any) -> str:
        text = _loose(name)[:200]
        near = [text]
        if text not in self.known:
            pool: Iterable[str] = self.known
            if len(self.known) > MOST_COMPARED:  # one slip leaves one half of a name intact
                head, tail = text[: len(text) // 2], text[len(text) // 2 + 1 :]
                pool = (key for key in pool if key.startswith(head) or key.endswith(tail))
            near = difflib.get_close_matches(text, islice(pool, MOST_COMPARED), n=2, cutoff=0.65)
        return f" (did you mean {' or '.join(repr(self.known[key]) for key in near)}?)" if near else ""


def _loose(name: Any) -> str:
    text = unicodedata.normalize("NFKC", str(name)).casefold().replace("_", " ").replace("-", " ")
    return " ".join(text.split()).rstrip(".").lstrip("0")
