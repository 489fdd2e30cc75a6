"""Finding nodes by the end of their path, in time that grows with the path alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from .._core.names import clean

Match = tuple[int, int]  # a node, and its lowest ancestor that the path has not named yet (-1 for none)


def split_path(text: str) -> list[str]:
    return [clean(part) for part in text.split(">")]


class PathIndex:
    """A trie of paths read upwards, whose branches are made when a search first needs them."""

    def __init__(self, texts: Sequence[str], parents: Sequence[int]) -> None:
        self.texts, self.parents = texts, parents
        self._top = _Branch([(node, node) for node in range(len(texts))])

    def find(self, path: Sequence[str], past_root: bool = False) -> list[int]:
        """The nodes whose path ends so. Of several names, a whole path wins over the end of a longer one.

        With `past_root`, the path may begin above a root.
        """
        branch = self._top
        for part in reversed(path):
            if (following := self._step(branch).get(part)) is None:
                return branch.whole if past_root else []
            branch = following
        self._step(branch)
        return branch.whole if branch.whole and len(path) > 1 else branch.nodes

    def path_to(self, node: int, length: int) -> list[str]:
        """The last `length` names on the way down to `node`."""
        path: list[str] = []
        while node >= 0 and len(path) < length:
            path.append(self.texts[node])
            node = self.parents[node]
        return path[::-1]

    def _step(self, branch: _Branch) -> dict[str, _Branch]:
        if branch.matches:
            groups: dict[str, list[Match]] = defaultdict(list)
            for node, above in branch.matches:
                branch.nodes.append(node)
                if above < 0:
                    branch.whole.append(node)
                else:
                    groups[self.texts[above]].append((node, self.parents[above]))
            branch.matches, branch.next = [], {text: _Branch(found) for text, found in groups.items()}
        return branch.next


class _Branch:
    __slots__ = ("matches", "next", "nodes", "whole")

    def __init__(self, matches: list[Match]) -> None:
        self.matches = matches
        self.next: dict[str, _Branch] = {}
        self.nodes: list[int] = []
        self.whole: list[int] = []
