"""A pickle reader that builds plain data and calls nothing.

It follows only the instructions listed here, so it cannot import or run anything, whatever the
file holds. `pickle.Unpickler` would also let a damaged file ask for any amount of memory.
"""

from __future__ import annotations

import pickletools
import warnings
from typing import Any

from ...errors import TaxonomyError
from ..names import show

TREE_CLASSES = {"nltk.tree Tree", "nltk.tree.tree Tree"}
VALUES = {
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINSTRING", "BINSTRING"),
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE"),
}
TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
SCALARS = (str, int, float)


class Branch(list):
    """Stands in for `nltk.Tree`: a list of children with a label."""

    label: Any = ""


def unpickle(data: bytes) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes in damaged text
            return _run(data)
    except TaxonomyError:
        raise
    except (ValueError, IndexError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise TaxonomyError(f"the pickle is damaged or cut short ({str(error)[:100]})") from None


def _run(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(count: int) -> list[Any]:
        if not 0 <= count <= len(stack):
            raise IndexError("too few values")
        taken = stack[len(stack) - count :]
        del stack[len(stack) - count :]
        return taken

    for instruction, argument, _ in pickletools.genops(data):
        name = instruction.name
        if name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in VALUES:
            stack.append(argument)
        elif name in TUPLES:
            items = take(TUPLES[name])
            if not all(isinstance(item, SCALARS) for item in items):  # hashing nested tuples recurses
                raise TypeError("a tuple holds more than names")
            stack.append(tuple(items))
        elif name == "MARK":
            marks.append(len(stack))
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else {})
        elif name in ("APPEND", "APPENDS"):
            items = take(1 if name == "APPEND" else len(stack) - marks.pop())
            stack[-1].extend(items)
        elif name in ("SETITEM", "SETITEMS"):
            items = take(2 if name == "SETITEM" else len(stack) - marks.pop())
            stack[-1].update(zip(items[::2], items[1::2], strict=True))
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            if (wanted := argument or " ".join(take(2))) not in TREE_CLASSES:
                raise TaxonomyError(
                    f"the pickle asks for {show(wanted.replace(' ', '.'))}, which is not allowed: "
                    "only an nltk tree or a dict of distances is read, and no code is run"
                )
            stack.append(Branch)
        elif name == "NEWOBJ" and stack[-2:] == [Branch, ()]:
            stack[-2:] = [Branch()]
        elif name == "BUILD" and isinstance(stack[-2], Branch):
            state = stack.pop()
            stack[-1].label = state.get("_label", "")
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise TaxonomyError(f"the pickle has the instruction {name}, which is not allowed")
    return stack.pop()
