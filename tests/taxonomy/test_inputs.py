"""Edges, paths, tables and matrices as Python objects."""

import numpy as np
import pytest
import torch

from haframe_fast import Taxonomy, TaxonomyError
from haframe_fast.inputs.labels import as_labels
from tests.taxonomy.helpers import EDGES, PATHS, assert_sample, lineages
from tests.taxonomy.samples import RANKS, RECORDS


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.mark.parametrize("wrap", [iter, np.array, lambda rows: [np.array(row) for row in rows], set])
def test_edges_in_any_container(wrap):
    taxonomy = Taxonomy.from_edges(wrap(EDGES))
    assert_sample(taxonomy)
    assert {type(name) for name in taxonomy.classes} == {str}


@pytest.mark.parametrize(
    "wrap", [torch.tensor, np.array, lambda rows: [tuple(torch.tensor(r)) for r in rows]]
)
def test_integers_stay_integers_and_sort_by_value(wrap):
    taxonomy = Taxonomy.from_edges(wrap([(20, 21), (21, 10), (21, 2), (20, 1)]))
    assert taxonomy.classes == [1, 2, 10]
    assert {type(name) for name in taxonomy.classes} == {int}
    assert lineages(Taxonomy.from_paths(wrap([(7, 1), (7, 0), (8, 2)]))) == ["7/1", "7/0", "8/2"]


def test_a_missing_parent_marks_a_root():
    assert lineages(Taxonomy.from_edges([(None, "r"), ("r", "a"), (float("nan"), "b")])) == ["r/a", "b"]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["ab", "ac"], "item 0 is 'ab'"),
        ([("a", "b"), ("a", "c", 1.0)], "item 1"),
        ([("a", "b"), {"a", "c"}], "item 1"),
        ([("a", "b"), 3], "item 1"),
        ([("a", "b"), ("a", None)], "pair 1 has no child"),
        ([("a", "b"), ("a", 1.5)], "string or an integer, got 1.5"),
        ([("a", "b"), ("a", ["c"])], "string or an integer"),
        ("tree.csv", "Taxonomy.read"),
        ({"a": ["b", "c"]}, "pairs, got dict"),
        (None, "pairs, got NoneType"),
        ([], "at least two classes, found none"),
        ([("a", "b")], "at least two classes, found only 'b'"),
    ],
)
def test_bad_edges(pairs, message):
    with pytest.raises(TaxonomyError, match=message):
        Taxonomy.from_edges(pairs)


@pytest.mark.parametrize("separator", [" > ", ">", "/", "; ", "::", "|"])
def test_paths_as_text(separator):
    taxonomy = Taxonomy.from_paths(separator.join(path) for path in PATHS)
    assert lineages(taxonomy) == ["/".join(path[1:]) for path in PATHS]


def test_text_without_a_separator_is_one_name():
    assert Taxonomy.from_paths(["cat", "dog"]).classes == ["cat", "dog"]


def test_shared_names_get_the_fewest_ancestors_that_tell_them_apart():
    paths = ["Men > Shoes > Other", "Women > Shoes > Other", "Women > Hats > Other", "Men > Ties", "Other"]
    assert Taxonomy.from_paths(paths).classes == [*paths[:2], "Hats > Other", "Ties", "Other"]


def test_blank_ranks_make_no_nodes():
    paths = [("A", None, "x"), ("B", "", "y"), ("A", np.nan, "z"), ("A", "g", "w"), ("A", "g", None)]
    taxonomy = Taxonomy.from_paths(paths)
    assert lineages(taxonomy) == ["A/x", "B/y", "A/z", "A/g/w", "A/g/g"]
    assert taxonomy.distance([0, 0, 3], [1, 2, 4]).tolist() == [3, 2, 1]


def test_a_bare_prefix_is_a_blank_rank_in_lists_and_labels_too():
    paths = [("f__A", "g__", "s__x"), ("f__A", "g__", "s__y"), ("f__B", "g__c", "s__z")]
    assert lineages(Taxonomy.from_paths(paths)) == ["f__A/s__x", "f__A/s__y", "f__B/g__c/s__z"]
    assert as_labels(paths).paths() == [("f__A", "s__x"), ("f__A", "s__y"), paths[2]]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([("a", "b"), ("a", "c"), ("a", "b")], "class 'b' is repeated"),
        ([("a", "b"), ()], "path 1 is empty"),
        ([("a", "b"), 5], "path 1 is 5"),
        ("a/b", "list of paths"),
    ],
)
def test_bad_paths(paths, message):
    with pytest.raises(TaxonomyError, match=message):
        Taxonomy.from_paths(paths)


def test_tables_without_pandas():
    assert_sample(Taxonomy.from_table(dict(zip(RANKS, zip(*PATHS)))))
    assert_sample(Taxonomy.from_table(RECORDS))
    assert_sample(Taxonomy.from_table(np.array(PATHS, dtype=[(rank, "U9") for rank in RANKS])))
    with pytest.raises(TaxonomyError, match="one length"):
        Taxonomy.from_table({"parent": ["a"], "child": ["b", "c"]})
    with pytest.raises(TaxonomyError, match="expected a data frame"):
        Taxonomy.from_table("tree.csv")


def test_data_frames(pd):
    ranks, records = pd.DataFrame(PATHS, columns=RANKS), pd.DataFrame(RECORDS)
    assert records.parent_id.dtype == float
    for frame in (ranks, ranks.iloc[::-1, ::-1], ranks.astype("category"), ranks.set_index("species")):
        assert_sample(Taxonomy.from_table(frame))
    for frame in (records, records.convert_dtypes(), records.set_index("id"), pd.DataFrame(EDGES)):
        assert_sample(Taxonomy.from_table(frame))
    assert_sample(Taxonomy.from_table(pd.DataFrame(PATHS)))
    assert_sample(Taxonomy.from_table(pd.DataFrame(PATHS), ranks=[1, 2, 3]))
    assert_sample(Taxonomy.from_edges(pd.DataFrame(EDGES, columns=["parent", "child"])[["child", "parent"]]))
    assert Taxonomy.from_paths(ranks).classes == list(ranks.species)
    assert Taxonomy.from_table(ranks, classes=ranks.species).classes == list(ranks.species)


def test_a_data_frame_of_distances_names_its_rows(pd):
    frame = pd.DataFrame([[0, 1, 2], [1, 0, 2], [2, 2, 0]], index=list("cab"), columns=list("cab"))
    assert Taxonomy.from_distances(frame).classes == list("cab")
    assert Taxonomy.from_distances(frame, classes=list("abc")).distance(0, 2) == 1
    assert Taxonomy.from_distances(frame, classes=list("xyz")).distance(0, 1) == 1


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "values", "table"])
def test_files_that_pandas_writes(pd, read, orient):
    ranks = pd.DataFrame(PATHS, columns=RANKS).sort_values("species", ignore_index=True)
    for frame in (ranks, pd.DataFrame(EDGES, columns=["parent", "child"])):
        assert_sample(read(frame.to_json(orient=orient, index=None if orient != "table" else False)))
        assert_sample(read(frame.to_csv()))
    assert_sample(read(pd.DataFrame(RECORDS).to_csv()))
    assert_sample(read(pd.DataFrame(EDGES).to_csv(index=False)))
    assert_sample(read(pd.DataFrame(PATHS).to_csv()))
