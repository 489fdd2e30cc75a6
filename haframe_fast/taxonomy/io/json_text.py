"""From JSON or JSON Lines to Python values, at any depth."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Any

from ...errors import TaxonomyError
from .. import limits
from ..names import show

COMMENT_LINE = re.compile(r"^[ \t]*(?://|#).*", re.MULTILINE)
START = re.compile(r'\s*(?:\{\s*(?:["\'}]|\w+\s*:|$)|\[\s*(?:[\[\]{"\']|-?[\d.]+\s*,|$))')
AFTER_TITLE = re.compile(r'(?:[^\n"]*\n){1,6}[ \t]*(?:\{\s*"[^"]*"\s*:|\[\s*[\[{"])')
SPACE = re.compile(r"\s*")


def is_json(text: str) -> bool:
    head = COMMENT_LINE.sub("", text[:100_000])
    return bool(START.match(head) or AFTER_TITLE.match(head))


def parse_json(text: str) -> Any:
    """Several values in a row, as JSON Lines has them, become a list."""
    text = COMMENT_LINE.sub("", text)  # no string spans lines, so these are never inside one
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    values: list[Any] = []
    position = _skip(text, 0)
    try:
        while position < len(text) or not values:
            try:
                value, position = decoder.raw_decode(text, position)
            except RecursionError:
                value, position = _decode_deep(decoder, text, position)
            values.append(value)
            position = _skip(text, position)
    except json.JSONDecodeError as error:
        raise TaxonomyError(
            f"line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}, "
            f"near {show(text[max(0, error.pos - 20) : error.pos + 10])}"
        ) from None
    except TaxonomyError:
        raise
    except ValueError as error:  # a number with thousands of digits
        raise TaxonomyError(f"not valid JSON: {error}") from None
    return values[0] if len(values) == 1 else values


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise TaxonomyError(
            f"a JSON object has the key {show(key)} twice, so one of its values would be lost"
        )
    return result


def _skip(text: str, position: int) -> int:
    return SPACE.match(text, position).end()  # type: ignore[union-attr]


def _decode_deep(decoder: json.JSONDecoder, text: str, position: int) -> tuple[Any, int]:
    """The standard decoder recurses. This one leaves it the scalars, and keeps the brackets on a stack."""
    stack: list[tuple[str, list[Any]]] = []  # the closing bracket, and the keys and values so far
    while True:
        position = _skip(text, position)
        mark = text[position : position + 1]
        if mark in ("[", "{"):
            stack.append(("]" if mark == "[" else "}", []))
            limits.check_nesting(len(stack))
            position = _skip(text, position + 1)
            if not text.startswith(stack[-1][0], position):
                continue
        else:
            value, position = decoder.raw_decode(text, position)
            stack[-1][1].append(value)
        while True:
            position = _skip(text, position)
            (closer, items), mark = stack[-1], text[position : position + 1]
            is_key = closer == "}" and len(items) % 2 == 1
            if mark not in ((":",) if is_key else (",", closer)) or (
                is_key and not isinstance(items[-1], str)
            ):
                raise json.JSONDecodeError(f"Unexpected {mark or 'end'!r}", text, position)
            position += 1
            if mark != closer:
                break
            stack.pop()
            value = items if closer == "]" else _object(list(zip(items[::2], items[1::2])))
            if not stack:
                return value, position
            stack[-1][1].append(value)
