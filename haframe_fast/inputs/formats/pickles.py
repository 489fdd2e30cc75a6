"""The HAFrame authors' files: an nltk tree, or a dict from pairs of names to distances.

Only the instructions listed here are followed, so nothing is imported or run, whatever the file
holds. `pickle.Unpickler` would also let a damaged file ask for any amount of memory.
"""

import pickletools
import warnings
from typing import Any

import numpy as np

from ..._core.names import Name, as_name, as_names, show
from ...errors import TaxonomyError
from .. import limits
from ..forest import Forest, Matrix
from ..reading import Reading

TREE_CLASSES = {"nltk.tree Tree", "nltk.tree.tree Tree"}
VALUES = {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINSTRING", "BINSTRING", "NONE"}
VALUES |= {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Branch(list):
    """Stands in for `nltk.Tree`: a list of children with a label."""

    label: Any = ""


def read(data: bytes, reading: Reading) -> Forest | Matrix:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes in damaged text
            content = _unpickle(data)
    except (ValueError, IndexError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise TaxonomyError(f"the pickle is damaged, or is no taxonomy: {str(error)[:200]}") from None
    if isinstance(content, Branch):
        return _tree(content)
    if isinstance(content, dict) and content and all(type(key) is tuple and len(key) == 2 for key in content):
        return _distances(content)
    raise TaxonomyError(f"expected a pickled nltk tree or distances of pairs, got {type(content).__name__}")


def _tree(root: Branch) -> Forest:
    names: list[Name] = []
    parents, seen = [], set()
    pending: list[tuple[Any, int, int]] = [(root, -1, 1)]
    while pending:
        node, parent, depth = pending.pop()
        if isinstance(node, Branch):
            if id(node) in seen:
                raise TaxonomyError(f"the pickled tree holds the branch {show(node.label)} more than once")
            seen.add(id(node))
            limits.check_nesting(depth)
            pending.extend((child, len(names), depth + 1) for child in reversed(node))
            node = node.label
        names.append(as_name(node))
        parents.append(parent)
    return Forest.from_parents(names, parents)


def _distances(pairs: dict[tuple[Any, Any], Any]) -> Matrix:
    """Each pair may be given one way round or both. The classes are sorted by name."""
    listed = as_names(list({name for pair in pairs for name in pair}))
    listed.sort(key=lambda name: (type(name) is str, name))
    count = len(listed)
    if len(pairs) < count * (count - 1) // 2:
        raise TaxonomyError(f"{count:,} names need more distances than the {len(pairs):,} in the pickle")
    if not set(map(type, pairs.values())) <= {int, float} or max(map(abs, pairs.values())) > 1e300:
        raise TaxonomyError("expected a finite number for each pair of names in the pickle")
    index = {name: row for row, name in enumerate(listed)}
    values = np.full((count, count), np.nan)
    np.fill_diagonal(values, 0)
    values[[index[a] for a, _ in pairs], [index[b] for _, b in pairs]] = list(pairs.values())
    values = np.where(np.isnan(values), values.T, values)
    matrix = Matrix(values, listed)
    root = listed.index(next(iter(pairs))[0])
    if count > 20 and np.ptp(np.delete(values[root], root)) == 0 < np.ptp(values[values > 0]):
        matrix.doubt = (
            f"the {count:,} names seem to include inner nodes, which need classes= to leave them out"
        )
    return matrix


def _unpickle(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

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
            if not all(isinstance(item, (str, int, float)) for item in items):  # a deep hash recurses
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
                raise ValueError(f"it asks for the code {show(wanted)}, which is not allowed")
            stack.append(Branch)
        elif name == "NEWOBJ" and stack[-2:] == [Branch, ()]:
            stack[-2:] = [Branch()]
        elif name == "BUILD" and isinstance(stack[-2], Branch):
            stack[-1].label = stack.pop().get("_label", "")
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it has the instruction {name}, which is not allowed")
    return stack.pop()
