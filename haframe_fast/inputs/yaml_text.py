"""YAML as Python values, built from PyYAML's events: nothing recurses, and ``no`` and ``007`` are text."""

import re
import textwrap
from typing import Any

from .._core.names import as_text
from ..errors import TaxonomyError
from . import limits
from .json_text import as_object, is_json
from .source import Text

KEY = r"""(?:"[^"]*"|'[^']*'|[^\s"'][^\t]*?(?<!:)) ?:(?:\s|$)"""
TOP_LINE = re.compile(rf"\s|- |-$|---|\.\.\.|%YAML|[\]}}]|{KEY}")
# YAML would join these lines into one name, where an outline means children.
OUTLINE = re.compile(r"(?m)^( *)- (?!- )[^:\n|>\[{'\"]*\n+\1 +- |:[ \t]*\n+\s+(?:\*|[^\s\-\[{'\"#][^:\n]*$)")


def is_yaml(text: Text) -> bool:
    head = textwrap.dedent("\n".join(line[:300] for line in text.sample))
    lines = head.split("\n")
    has_keys = head.startswith(("---", "- - ")) or any(re.match(rf"\s*(?:- +)*{KEY}", line) for line in lines)
    if not has_keys or not all(map(TOP_LINE.match, lines)) or OUTLINE.search(head) or is_json(text):
        return False
    is_flat = not re.search(r"(?m)^[ \t-]|: *(?:[\[{&]|$)", head)
    return not (is_flat and re.search(r"[\t,;]| > ", head))


def parse(text: Text) -> Any:
    try:
        import yaml
    except ImportError:
        raise TaxonomyError("YAML needs PyYAML: pip install 'haframe-fast[yaml]'") from None
    stack: list[tuple[list[Any], Any, int]] = [([], None, 0)]  # the items so far, their start, `count` then
    anchors: dict[str, tuple[Any, int]] = {}
    count = 0  # of list items and of values that can be nodes, with every alias written out
    try:
        for event in yaml.parse(text.text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            before, (items, start, _) = count, stack[-1]
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append(([], event, count))
                limits.check_nesting(len(stack), limits.MAX_YAML_NESTING)
                continue
            if isinstance(event, yaml.CollectionEndEvent):
                event, before = start, stack.pop()[2]
                value: Any = _mapping(items) if isinstance(start, yaml.MappingStartEvent) else items
                count += 1
            elif isinstance(event, yaml.ScalarEvent):
                is_key = isinstance(start, yaml.MappingStartEvent) and not len(items) % 2
                is_bare = isinstance(start, yaml.MappingStartEvent) and not is_key and not event.style
                is_bare = is_bare or (event.value == "~" and not (is_key or event.style))
                value, count = _bare(event.value) if is_bare else as_text(event.value), count + (not is_key)
            elif isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchors:
                    raise TaxonomyError(f"the alias *{event.anchor} has no anchor that ends before it")
                value, size = anchors[event.anchor]
                count += size
            else:
                continue
            if event.anchor:
                anchors[event.anchor] = value, count - before
            limits.check_nodes(count, "YAML values")
            stack[-1][0].append(value)
    except yaml.YAMLError as error:
        raise TaxonomyError(f"not valid YAML: {' '.join(str(error).split())}") from None
    values = [value for value in stack[0][0] if value]
    return values[0] if len(values) == 1 else values


def _bare(text: str) -> Any:
    """An unquoted value of a key. Only what gives the same text back becomes a number."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else as_text(text)


def _mapping(items: list[Any]) -> dict[str, Any]:
    if any(isinstance(key, (list, dict)) for key in items[::2]):
        raise TaxonomyError("a YAML key is a list or a mapping, where a name should be")
    own = as_object([(str(key), value) for key, value in zip(items[::2], items[1::2])])
    merged = own.pop("<<", [])
    for other in merged if isinstance(merged, list) else [merged]:
        own = (other if isinstance(other, dict) else {}) | own
    return own
