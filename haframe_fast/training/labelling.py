"""What a column of labels means in a taxonomy, for `fit` and the estimator alike."""

from __future__ import annotations

import numpy as np

from .._core.names import Name, is_index, show
from ..errors import TaxonomyError
from ..inputs.forest import Ints
from ..inputs.labels import Labels
from ..taxonomy import Taxonomy
from ..taxonomy.pruning import are_groups, groups_as_ancestors

NO_ORDER = (
    "{} holds bare integers, but nothing says which class each stands for: give the labels as names, or list "
    "the classes in label order (--classes, or classes= in Taxonomy.read)"
)


class Labelling:
    """A name means that class or group. An integer that names none is a position in a stated class order."""

    def __init__(self, taxonomy: Taxonomy, partial: bool, has_order: bool = True) -> None:
        self.taxonomy, self.partial, self.listed = taxonomy, partial, taxonomy.classes
        self.has_order = has_order and taxonomy.has_order
        self.codes = np.arange(taxonomy.num_nodes if partial else len(self.listed))
        self.are_positions: bool | None = None  # the first integers settle it for all later ones

    @classmethod
    def of_paths(cls, labels: Labels, partial: bool) -> tuple[Taxonomy, Ints]:
        """The tree that the labels' paths form, and each row's label in it."""
        paths = labels.paths()
        labelling = cls(Taxonomy.from_paths(paths), partial)
        above = {path[:end] for path in paths for end in range(1, len(path))}
        labelling.drop_groups(np.array([path in above for path in paths]))
        return labelling.taxonomy, labelling.codes[labels.places]

    def groups(self) -> np.ndarray:
        """For each listed class, whether it has other classes below it."""
        return are_groups(self.taxonomy)

    def drop_groups(self, groups: np.ndarray) -> None:
        """With partial labels, a listed class that has others below it is an ancestor label, and no class."""
        if self.partial and groups.any():
            self.taxonomy, self.codes = groups_as_ancestors(self.taxonomy, groups)

    def encode(self, labels: Labels) -> Ints:
        names, stated = labels.names, labels.classes
        if stated not in (None, self.listed) and type(names[0]) is int:
            names = [stated[place] for place in _positions(labels, len(stated))]
        elif labels.are_numbers and (
            (stated is not None and type(names[0]) is int) or self._are_positions(labels)
        ):
            if (min(map(int, names)), max(map(int, names))) == (1, len(self.listed)):
                raise ValueError(
                    f"{labels.source} runs from 1 to {len(self.listed)}, but positions start at 0"
                )
            return self.codes[_positions(labels, len(self.codes))][labels.places]
        known = dict(zip(map(str, self.listed), self.codes.tolist()))
        codes = [
            known[str(name)] if str(name) in known else self._label(name, labels.source) for name in names
        ]
        return np.array(codes, dtype=np.int64)[labels.places]

    def _are_positions(self, labels: Labels) -> bool:
        if self.are_positions is not None:
            return self.are_positions
        names, has_numbers = labels.names, any(is_index(str(name)) for name in self.listed)
        if not (has_numbers or self.has_order):
            raise ValueError(NO_ORDER.format(labels.source))
        could_be = self.has_order and all(0 <= int(name) < len(self.codes) for name in names)
        self.are_positions = not has_numbers or could_be
        if has_numbers and could_be:
            try:
                by_name = self.taxonomy.encode(names).tolist()
            except TaxonomyError:
                return True
            self.are_positions = False
            if (
                type(names[0]) is int
                and type(self.listed[0]) is str
                and by_name != self.codes[names].tolist()
            ):
                raise ValueError(
                    f"the integers of {labels.source} could be positions in the class order, or the names of "
                    "classes: give each label as the text of its class's name"
                )
        return self.are_positions

    def _label(self, name: Name | tuple[str, ...], source: str) -> int:
        try:
            label = int(self.taxonomy.encode([name]))
        except TaxonomyError as error:
            problem = f"{source} has the class {show(name)}, which is not among the model's classes"
            raise TaxonomyError(f"{problem}: {error}") from None
        if label >= self.taxonomy.num_classes and not self.partial:
            raise ValueError(
                f"{source} has the label {show(name)}, which is a group of the model's classes: if it "
                "stands for an unknown class below it, pass --partial-labels (partial_labels=True)"
            )
        return label


def _positions(labels: Labels, count: int) -> list[int]:
    positions = list(map(int, labels.names))
    for place, position in enumerate(positions):
        if not 0 <= position < count:
            row = int((labels.places == place).argmax())
            raise ValueError(
                f"{labels.source}: row {row} has label {position}, but expected 0 to {count - 1}"
            )
    return positions
