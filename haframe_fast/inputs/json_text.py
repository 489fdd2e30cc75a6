"""From JSON or JSON Lines to Python values, at any depth."""

import json
import re
from collections import Counter
from functools import partial
from typing import Any

from .._core.names import show
from ..errors import TaxonomyError
from . import limits
from .source import Text, line_at

COMMENT_LINE = re.compile(r"^[ \t]*(?://|#).*", re.MULTILINE)
START = re.compile(r'\s*(?:\{\s*(?:["\'}]|\w+\s*:|$)|\[\s*(?:[\[\]{"\']|-?[\d.]+\s*,|$))')
AFTER_TITLE = re.compile(r'(?:[^\n"]*\n){1,6}[ \t]*(?:\{\s*"[^"]*"\s*:|\[\s*[\[{"])')
NEXT, STRING = re.compile(r"\S"), re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?')


def is_json(text: Text) -> bool:
    head = COMMENT_LINE.sub("", text.text[:100_000])
    return bool(START.match(head) or AFTER_TITLE.match(head))


def parse(content: Text) -> Any:
    """Several values in a row, as JSON Lines has them, become a list."""
    text = COMMENT_LINE.sub("", content.text)  # no string spans lines, so these are never inside one
    if _count_items(text) > limits.MAX_NODES:
        limits.check_nodes(_count_items(STRING.sub("", text)), "JSON values")
    decoder, values, position = json.JSONDecoder(object_pairs_hook=as_object), [], 0
    try:
        while start := NEXT.search(text, position):
            try:
                value, position = decoder.raw_decode(text, start.start())
            except RecursionError:
                value, position = _decode_deep(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        near = show(error.doc[max(0, error.pos - 20) : error.pos + 10])
        raise TaxonomyError(f"line {error.lineno} is not valid JSON: {error.msg}, near {near}") from None
    except ValueError as error:  # ours, or about a number with thousands of digits
        raise TaxonomyError(str(error)) from None
    return values[0] if len(values) == 1 else values


def _count_items(text: str) -> int:
    """Objects, or else values, of which the first 16 in an object may be fields of one node."""
    objects = text.count("{")
    return max(objects, text.count(",") - min(text.count(":"), 16 * objects))


def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise TaxonomyError(f"an object has the key {show(key)} twice, so one of its values would be lost")
    return result


def _decode_deep(text: str, position: int) -> tuple[Any, int]:
    """The standard decoder recurses, so it gets one level at a time, with a constant for each inner one."""
    stack: list[tuple[list[str], list[Any]]] = [([], [])]  # the text around the inner values, and those
    for token in re.compile(rf"{STRING.pattern}|([\[{{])|([\]}}])|(NaN|Infinity)").finditer(text, position):
        if token[1]:
            stack[-1][0].append(text[position : token.start()])
            stack.append(([], []))
            limits.check_nesting(len(stack) - 1)
            position = token.start()
        elif token[3]:
            raise ValueError(f"line {line_at(text, token.start())} has {token[3]}, which is not valid JSON")
        elif token[2]:
            around, inner = stack.pop()
            level, position = " NaN ".join([*around, text[position : token.end()]]), token.end()
            take = partial(next, iter(inner))
            stack[-1][1].append(json.loads(level, object_pairs_hook=as_object, parse_constant=take))
            if len(stack) == 1:
                return stack[0][1][0], position
    raise json.JSONDecodeError("Unexpected end", text, len(text))
