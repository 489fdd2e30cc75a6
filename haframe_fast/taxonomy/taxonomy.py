"""The public `Taxonomy`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from .._core.envelope import Envelope
from .._core.names import as_names
from .._core.table_cache import TableCache
from .._core.tensors import as_labels, widest_float
from ..errors import TaxonomyError
from ..inputs import objects
from ..inputs.class_list import class_choices
from ..inputs.forest import Matrix
from ..inputs.reading import checked
from . import loading, ultrametric, writer
from .arrays import Arrays, json_array, names_from, needs_ontology_format, tree_arrays, tree_from
from .assemble import Choices, assemble_matrix, assemble_tree
from .codes import Codes
from .distances import MatrixDistances, TreeDistances
from .node_sums import NodeLabels, NodeTables
from .parents import check_rule
from .tree import Floats, Ints, Name, Tree, pick

Classes = Iterable[Name] | str | os.PathLike[str] | None


class Taxonomy:
    """Classes in label order, and the distances between them.

    The distance of two classes is the height of their lowest common ancestor. Make one with
    `read`, `from_table`, `from_edges`, `from_paths` or `from_distances`. Two are equal where they
    have the same classes in the same order, under nodes of the same names, heights and parents. Rank
    names and ids do not count.

    In an ontology, a node may have several parents. Distances then follow one spanning `tree`, and
    all that means "is a" follows every parent.

    Example:
        >>> from haframe_fast import Taxonomy
        >>> taxonomy = Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> taxonomy.distance_matrix([0]).tolist()
        [[0.0, 1.0, 2.0]]
    """

    def __init__(self, source: Tree | Floats, classes: Sequence[Name] = (), has_order: bool = True) -> None:
        """Wrap a canonical tree, or a checked matrix that no tree gives together with its classes."""
        self._source = source
        if isinstance(source, Tree):
            classes = pick(source.names, source.class_nodes)
        self._classes = list(classes)
        self._has_order = has_order
        self._distances = TableCache()  # and the node tables; pickles hold it under this name

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str],
        *,
        classes: Classes = None,
        format: str | None = None,
        ranks: Sequence[str | int] | None = None,
        columns: Mapping[str, str | int] | None = None,
        separator: str | None = None,
        multiple_parents: str = "all",
        header: bool | None = None,
        skip: int | None = None,
        skip_lines: Iterable[int] | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        sheet: str | int | None = None,
        key: str | None = None,
        missing: str | Iterable[str] | None = None,
    ) -> Taxonomy:
        """From a file, whose format is told from its content.

        Args:
            path: an edge list, paths, an outline, a table of ranks, parents or codes (as text or a
                workbook), JSON, YAML, OBO, Newick, NCBI's ``nodes.dmp``, a distance matrix, or a pickle
                of the HAFrame authors (no code in it runs). It may be packed with gzip, xz or bzip2.
            classes: the classes in label order, as names, ids or a file that lists them. The tree
                is pruned to them. By default they are the leaves sorted by name, unless the file
                numbers them from 0 or is a matrix.
            format: overrules the content. One of "edges", "parent-child", "child-parent", "children",
                "paths", "outline", "ranks", "parents", "parent-rows", "codes", "darwin-core", "nested",
                "yaml", "obo", "newick", "ncbi", "distances", "pickle" and "saved".
            ranks: a table's rank columns from the root down, by title or by number from 1.
            columns: the column for each of the roles "id", "parent", "name", "label", "code", "path",
                "depth" and "children", by title or by number from 1. The last may be a key of nested JSON.
            separator: what separates the names in one cell: a path, or several parents or children.
            multiple_parents: for a node with several parents, keep "all" of them, only the "first" in
                the file or the "deepest", or raise an "error".
            header: whether the first row or line is a header, and not data.
            skip: how many lines stand above the header or the data.
            skip_lines: the numbers, from 1, of other lines that hold no data, such as units or a footer.
            delimiter: what separates the fields of a row, or the names on a line of paths.
            encoding: the text's encoding, such as "cp1250". Unicode needs none.
            sheet: a workbook's sheet, by name or by index from 0.
            key: the key of a JSON or YAML object that holds the hierarchy, or a path of keys: "data/tree".
            missing: the text, or texts, that stand for a blank cell or rank, such as "NA". With "", all
                text is a name.

        Raises:
            TaxonomyError: where the file has no sound reading, or several that differ. It names the cause, or
                lists the readings, each with the options that state it.

        Example:
            >>> from pathlib import Path
            >>> from haframe_fast import Taxonomy
            >>> _ = Path("tree.csv").write_text("parent,child\\npet,cat\\npet,dog\\ntree,oak\\n")
            >>> Taxonomy.read("tree.csv", classes=["oak", "dog", "cat"]).distance(1, [0, 2]).tolist()
            [2.0, 1.0]
        """
        table = {"ranks": ranks, "columns": columns, "separator": separator, "missing": missing}
        text = {"header": header, "skip": skip, "delimiter": delimiter, "encoding": encoding}
        given = checked(format=format, skip_lines=skip_lines, sheet=sheet, key=key, **table, **text)
        return loading.load(cls, path, classes, multiple_parents, given)[0]

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        classes: Classes = None,
        format: str | None = None,
        ranks: Sequence[str | int] | None = None,
        columns: Mapping[str, str | int] | None = None,
        separator: str | None = None,
        multiple_parents: str = "all",
        missing: str | Iterable[str] | None = None,
    ) -> Taxonomy:
        """From a data frame, a dict of columns or a list of records, with the options of `read`.

        Example:
            >>> from haframe_fast import Taxonomy
            >>> Taxonomy.from_table({"family": ["Canidae", "Canidae"], "species": ["wolf", "fox"]}).ranks
            ['family', 'species']
        """
        given = checked(format=format, ranks=ranks, columns=columns, separator=separator, missing=missing)
        return loading.load(cls, objects.table_of(table), classes, multiple_parents, given)[0]

    @classmethod
    def from_edges(
        cls, pairs: Iterable[Sequence[Name]], *, classes: Classes = None, multiple_parents: str = "all"
    ) -> Taxonomy:
        """From (parent, child) pairs. Without `classes`, the classes are the leaves sorted by name.

        Example:
            >>> from haframe_fast import Taxonomy
            >>> Taxonomy.from_edges([("pet", "dog"), ("pet", "cat"), ("tree", "oak")]).classes
            ['cat', 'dog', 'oak']
        """
        check_rule(multiple_parents)
        tree = assemble_tree(objects.forest_of_edges(pairs), class_choices(classes), multiple_parents)
        return cls(tree, has_order=classes is not None)

    @classmethod
    def from_paths(cls, paths: Iterable[Sequence[Name]]) -> Taxonomy:
        """From one path for each class, root first: a list of names, or text such as ``"A > B"``.

        The classes keep the paths' order. Those that share a name get ancestors put before it.

        Example:
            >>> from haframe_fast import Taxonomy
            >>> Taxonomy.from_paths(["Men > Shoes", "Women > Shoes", ("Women", "Hats")]).classes
            ['Men > Shoes', 'Women > Shoes', 'Hats']
        """
        return cls(assemble_tree(objects.forest_of_paths(paths), None))

    @classmethod
    def from_distances(cls, matrix: Any, *, classes: Classes = None) -> Taxonomy:
        """From a square matrix whose rows `classes` names (by default 0, 1, ...).

        An ultrametric gives back its tree and heights. Any other matrix is kept as it is:
        `is_tree` is then False, and its frame needs ``method="eigen"``.

        Example:
            >>> from haframe_fast import Taxonomy
            >>> Taxonomy.from_distances([[0, 1, 3], [1, 0, 3], [3, 3, 0]]).height
            3.0
        """
        choices = class_choices(classes)
        return cls(*assemble_matrix(_named_matrix(matrix, choices), choices))

    def write(self, path: str | os.PathLike[str]) -> None:
        """Store the taxonomy, atomically, so that `read` gives the same classes, order and distances.

        The name ends in ``.json``, ``.csv`` or ``.tsv``, and may add ``.gz``, ``.xz`` or ``.bz2``.
        A table gives integer names back as text.

        Example:
            >>> from haframe_fast import Taxonomy
            >>> taxonomy = Taxonomy.from_paths(["pet > cat", "pet > dog"])
            >>> taxonomy.write("tree.json")
            >>> Taxonomy.read("tree.json") == taxonomy
            True
        """
        writer.write(path, self._source, self._classes)

    @property
    def classes(self) -> list[Name]:
        """The class names in label order, as a new list."""
        return list(self._classes)

    @property
    def num_classes(self) -> int:
        """The number of classes, K."""
        return len(self._classes)

    @property
    def has_order(self) -> bool:
        """Whether `classes=` or the source gave the label order. If not, the classes are sorted by name."""
        return self._has_order

    @property
    def is_tree(self) -> bool:
        """False only for a distance matrix that no tree gives."""
        return isinstance(self._source, Tree)

    @property
    def tree(self) -> Tree:
        """The nodes as flat arrays; of an ontology, those of its spanning tree."""
        if not isinstance(self._source, Tree):
            raise TaxonomyError(ultrametric.why_no_tree(self._source, self._classes))
        return self._source

    @property
    def node_names(self) -> list[Name]:
        """The names of the nodes of `tree`, and then those of an ontology's groups that lie outside it."""
        return list(self.tree.all_names)

    @property
    def num_nodes(self) -> int:
        """The number of classes and groups, and so of the labels that `encode` gives."""
        return len(self._source.all_names) if isinstance(self._source, Tree) else self.num_classes

    @property
    def num_extra_parents(self) -> int:
        """The number of (parent, child) pairs that are not in `tree`. It is 0 except for an ontology."""
        extra = self._source.extra if isinstance(self._source, Tree) else None
        return 0 if extra is None else len(extra.edges)

    def holds(self, above: Any, below: Any) -> Tensor:
        """Whether each label of `above` is that of `below` or an ancestor of it. The two broadcast.

        Example:
            >>> from haframe_fast import Taxonomy
            >>> taxonomy = Taxonomy.from_edges([("pet", "cat"), ("pet", "dog"), ("canid", "dog")])
            >>> taxonomy.holds(taxonomy.encode("canid"), taxonomy.encode(["cat", "dog"])).tolist()
            [False, True]
        """
        first, second = _label_pair(above, below, self.num_nodes)
        tables = self._node_tables(first.device)
        return tables.holds(tables.label_nodes[first], tables.label_nodes[second])

    def class_mask(self, labels: Any) -> Tensor:
        """For labels (...) of any nodes, the classes that are at or below each: bool (..., K).

        Example:
            >>> from haframe_fast import Taxonomy
            >>> taxonomy = Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
            >>> taxonomy.class_mask(taxonomy.encode("pet")).tolist()
            [True, True, False]
        """
        labels = as_labels(labels, self.num_nodes)
        tables = self._node_tables(labels.device)
        return tables.holds(tables.label_nodes[labels][..., None], tables.class_nodes)

    @property
    def height(self) -> float:
        """The greatest distance between two classes."""
        return float(self._source.heights[0] if isinstance(self._source, Tree) else self._source.max())

    @property
    def ranks(self) -> list[str]:
        """The names of the ranks from the root down, such as "family". Empty where the source had none."""
        return list(self._source.ranks) if isinstance(self._source, Tree) else []

    @property
    def node_ranks(self) -> Ints:
        """For each node of `tree`, its index into `ranks`, or -1 where it has no rank."""
        ranks = self.tree.node_ranks
        return np.full(self.tree.num_nodes, -1) if ranks is None else ranks

    def encode(self, names: Any) -> Tensor:
        """Labels from names: 0 to K - 1 for the classes, and K upwards for the inner nodes.

        Args:
            names: one name, or a list, array or series of N names. A path settles a name that several
                nodes share, as text (``"Pets > Birds"``) or as a list. The name of a class means the
                class: where that is a group too, ``"Birds > *"`` means the group.

        Returns:
            int64 labels ``[N]``, or a scalar for one name. Label K + j is the j-th group in `node_names`.

        Example:
            >>> from haframe_fast import Taxonomy
            >>> taxonomy = Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
            >>> taxonomy.encode(["dog", "pet"])
            tensor([1, 5])
        """
        names = names.to_numpy() if hasattr(names, "to_numpy") else names
        names = names.tolist() if hasattr(names, "tolist") else names
        if isinstance(names, (str, bytes)) or not isinstance(names, Iterable):
            return torch.tensor(self._codes.label(names))
        keys = [tuple(name) if isinstance(name, list) else name for name in names]
        labels = {key: self._codes.label(key) for key in dict.fromkeys(keys)}
        return torch.tensor([labels[key] for key in keys], dtype=torch.int64)

    def decode(self, labels: Any) -> Any:
        """The names that `encode` turns into `labels`, in lists of the same shape, or one for a scalar.

        An inner node gets the shortest path that tells it from all others, or its label after a
        ``#`` where no path does.

        Example:
            >>> from haframe_fast import Taxonomy
            >>> Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"]).decode([1, 5])
            ['dog', 'pet']
        """
        checked = as_labels(labels, self.num_nodes).cpu().numpy()
        distinct, places = np.unique(checked, return_inverse=True)
        names = np.array([self._codes.name(label) for label in distinct.tolist()], dtype=object)
        return names[places.reshape(-1)].reshape(checked.shape).tolist()

    @cached_property
    def _codes(self) -> Codes:
        return Codes(self._classes, self._source if isinstance(self._source, Tree) else None)

    def distance(self, a: Any, b: Any) -> Tensor:
        """The float64 distances between labels `a` and `b`, which broadcast, on their device."""
        first, second = _label_pair(a, b, self.num_classes)
        return self._lookup(first.device).pairs(first, second)

    def distance_matrix(self, labels: Any = None) -> Tensor:
        """The float64 distances from `labels` (by default all classes) to every class."""
        rows = torch.arange(self.num_classes) if labels is None else as_labels(labels, self.num_classes)
        return self._lookup(rows.device).rows(rows.reshape(-1)).reshape(*rows.shape, self.num_classes)

    def _lookup(self, device: torch.device) -> TreeDistances | MatrixDistances:
        kind = TreeDistances if isinstance(self._source, Tree) else MatrixDistances
        return self._distances.get(kind, self._source, device, widest_float(device))  # type: ignore[return-value]

    def _node_labels(self, device: torch.device) -> NodeLabels:
        return self._distances.get(NodeLabels, self.tree, device)

    def _node_tables(self, device: torch.device) -> NodeTables:
        return self._distances.get(NodeTables, self.tree, device, widest_float(device))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Taxonomy):
            return NotImplemented
        a, b = self._source, other._source
        if a is b and isinstance(a, Tree):
            return True
        if isinstance(a, Tree) and isinstance(b, Tree):
            pairs = [
                (a.heights, b.heights),
                (a.class_nodes, b.class_nodes),
                *zip(a.all_edges(), b.all_edges()),
            ]
            return all(np.array_equal(*pair) for pair in pairs) and a.all_names == b.all_names
        if isinstance(a, Tree) or isinstance(b, Tree):
            return False
        return self._classes == other._classes and np.array_equal(a, b)

    def __hash__(self) -> int:
        return hash((self.num_classes, *self._classes[:8], *self._classes[-8:]))

    def __reduce__(self) -> tuple[Any, ...]:
        if type(self) is not Taxonomy:
            return type(self), (self._source, () if self.is_tree else self._classes, self._has_order)
        arrays = taxonomy_arrays(self)
        version = 2 if needs_ontology_format(arrays) else 1
        return unpickle_taxonomy, (_PICKLED.pack(version, arrays), self._has_order)

    def __deepcopy__(self, memo: Any) -> Taxonomy:
        return self

    def __repr__(self) -> str:
        extra = f", num_extra_parents={self.num_extra_parents}" if self.num_extra_parents else ""
        return f"Taxonomy(num_classes={self.num_classes}, height={self.height:g}{extra})"


def _label_pair(a: Any, b: Any, count: int) -> tuple[Tensor, Tensor]:
    """Both as labels below `count`, on the device of the first that is a tensor."""
    device = next((labels.device for labels in (a, b) if isinstance(labels, Tensor)), None)
    return as_labels(a, count, device), as_labels(b, count, device)


def taxonomy_arrays(taxonomy: Taxonomy, ranks: bool = True) -> Arrays:
    source = taxonomy._source
    if isinstance(source, Tree):
        return {name: np.ascontiguousarray(array) for name, array in tree_arrays(source, ranks).items()}
    return {"distances": np.ascontiguousarray(source), "names": json_array(taxonomy.classes)}


def taxonomy_from(arrays: Arrays) -> Taxonomy:
    if "distances" in arrays:
        return Taxonomy.from_distances(arrays["distances"], classes=names_from(arrays["names"]))
    return Taxonomy(tree_from(arrays))


def unpickle_taxonomy(data: bytes, has_order: bool = True) -> Taxonomy:
    """Pickles name this function, so it cannot move. It checks all that it reads."""
    taxonomy = taxonomy_from(_PICKLED.unpack(data, "the pickled taxonomy").arrays)
    taxonomy._has_order = has_order
    return taxonomy


_PICKLED = Envelope("taxonomy", 2, safetensors.numpy, TaxonomyError)
torch.serialization.add_safe_globals([unpickle_taxonomy])


def _named_matrix(matrix: Any, choices: Choices) -> Matrix:
    """A data frame's columns name its rows, unless the classes are other names altogether."""
    values, columns = ultrametric.as_square(matrix), list(getattr(matrix, "columns", ()))
    names = as_names(columns) if columns not in ([], list(range(len(values)))) else None
    if names is None or (choices is not None and set(names).isdisjoint(choices[0])):
        return Matrix(values)
    rows = list(getattr(matrix, "index", ()))
    if rows != columns and set(rows) == set(columns):
        values = values[np.argsort([columns.index(name) for name in rows])]
    return Matrix(values, names)
