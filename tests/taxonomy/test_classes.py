"""`classes=`: names, ids, paths and class-list files."""

import json
import unicodedata

import numpy as np
import pytest
import torch

from haframe_fast import Taxonomy, TaxonomyError
from tests.taxonomy.helpers import EDGES, lineages
from tests.taxonomy.samples import IDS, SAMPLES

SHOP = "1 - Men > Shoes\n2 - Women > Shoes\n3 - Women > Hats\n4 - Women\n"
WANTED = ["wolf", "007", "red"]


def test_names_keep_the_spelling_they_were_given_in():
    classes = [unicodedata.normalize("NFD", "piñón"), " wolf"]
    assert Taxonomy.from_edges(EDGES, classes=classes).classes == classes


@pytest.mark.parametrize("wrap", [list, np.array, torch.tensor, lambda ids: map(str, ids)])
@pytest.mark.parametrize("sample", ["parents.csv", "paths-ids.txt", "paths-column.csv"])
def test_ids(read, sample, wrap):
    ids = [IDS[name] for name in WANTED]
    taxonomy = read(SAMPLES[sample], classes=wrap(ids))
    assert list(map(int, taxonomy.classes)) == ids
    assert taxonomy.distance_matrix().equal(read(SAMPLES[sample], classes=WANTED).distance_matrix())


def test_integers_are_ids_before_they_are_names(read):
    text = "id,parent_id,name\n9,,r\n8,9,g\n1,8,2\n2,9,1\n3,8,3\n"
    assert lineages(read(text, classes=[1, 2, 3])) == ["g/1", "2", "g/3"]
    assert lineages(read(text, classes=["1", "2", "3"])) == ["1", "g/2", "g/3"]


def test_ids_that_share_a_node_become_leaves_under_it(read):
    text = "genome,genus,species\nG1,a,x\nG2,a,x\nG3,a,y\nG4,b,z\n"
    assert read(text).classes == ["x", "y", "z"]
    assert lineages(read(text, classes=["G1", "G2", "G4"])) == ["a/x/G1", "a/x/G2", "b/z/G4"]


def test_a_shared_name_needs_its_path(read):
    assert read(SHOP, classes=read(SHOP).classes).classes == ["Hats", "Men > Shoes", "Women > Shoes"]
    assert lineages(read(SHOP, classes=["Women > Hats", "Women", 1])) == [
        "Women/Women > Hats",
        "Women/Women",
        "Men/1",
    ]
    with pytest.raises(TaxonomyError, match="several nodes are named 'Shoes'.*'Men > Shoes'"):
        read(SHOP, classes=["Shoes", "Hats"])


def test_many_paths_that_end_alike(read):
    paths = [f"group {number} > Misc > Other" for number in range(20_000)]  # minutes, were it quadratic
    assert read("\n".join(paths), classes=paths[::-1], delimiter=">").classes == paths[::-1]


def test_a_leaf_wins_over_an_inner_node_of_its_name(read):
    assert lineages(read("a/gorilla/gorilla\na/gorilla/beringei\n", classes=["gorilla", "beringei"])) == [
        "gorilla",
        "beringei",
    ]


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["wolff", "Lion", "red", "qqq"], r"3 of the 4.*'wolff' \(did you mean 'wolf'.*'lion'\?\), 'qqq'$"),
        ([7, "red"], "7 .did you mean '007'"),
        (range(3), "has classes such as '007'"),
        (["red", "wolf", "red"], "class 'red' is repeated"),
        (["red", "oak > red"], "the same node"),
        (["red"], "at least two classes"),
        ([], "at least two classes"),
        ("wolf", "list of names or a class-list file.*'wolf'"),
        ({"wolf", "red"}, "a set has none"),
        ({"wolf": 0, "red": 2}, "labels 0 to K - 1"),
        (5, "list of class names"),
    ],
)
def test_bad_classes(classes, message):
    with pytest.raises(TaxonomyError, match=message):
        Taxonomy.from_edges(EDGES, classes=classes)


def test_near_matches_among_many_names():
    edges = [("root", f"species {number:05}") for number in range(20_000)] + [("root", "Quercus robur")]
    with pytest.raises(TaxonomyError, match="did you mean 'Quercus robur'"):
        Taxonomy.from_edges(edges, classes=["Qercus robur", "species 00001"])


@pytest.mark.parametrize("mapping", [{"red": 2, "wolf": 0, "007": 1}, {2: "red", 0: "wolf", 1: "007"}])
def test_mappings_give_the_labels(mapping):
    assert Taxonomy.from_edges(EDGES, classes=mapping).classes == WANTED


@pytest.mark.parametrize(
    "content",
    [
        "wolf\n007\nred\n",
        "\ufeff# classes\r\n wolf \r\n\r\n007\r\nred",
        "name\nwolf\n007\nred\n",
        '"wolf"\n"007"\n"red"\n',
        "1 wolf\n2 007\n3 red\n",
        "2,red\n0,wolf\n1,007\n",
        "class,label\nred,2\nwolf,0\n007,1\n",
        "n01 wolf\nn07 007\nn02 red\n",
        json.dumps(WANTED),
        json.dumps([[2, "red"], [0, "wolf"], [1, "007"]]),
        "names:\n  0: wolf\n  1: 007\n  2: red\n",
        json.dumps({"id2label": {"2": "red", "0": "wolf", "1": "007"}}),
        json.dumps({"2": ["red", "c"], "0": ["wolf", "a"], "1": ["007", "b"]}),
        json.dumps([{"id": 2, "name": "red"}, {"id": 0, "name": "wolf"}, {"id": 1, "name": "007"}]),
    ],
)
def test_class_list_files(read, tmp_path, content):
    (path := tmp_path / "classes.txt").write_bytes(content.encode())
    for given in (path, str(path)):
        assert read(SAMPLES["edges.csv"], classes=given).classes == WANTED


@pytest.mark.parametrize(
    ("content", "unknown"),
    [
        ("wolf\nlyon\nred\n", "lyon"),
        ("red wolf\nlion\nwolf\n", "red wolf"),
        ("red wolf\nwolf spider\n", "red wolf"),
        ("tree of life\nlion\nwolf\nred\n", "tree of life"),
        ("tail\nlion\nwolf\nred\n", "tail"),
    ],
)
def test_a_class_list_is_never_bent_to_fit(read, tmp_path, content, unknown):
    (path := tmp_path / "classes.txt").write_text(content)
    with pytest.raises(TaxonomyError, match=f"unknown: '{unknown}'"):
        read(SAMPLES["edges.csv"], classes=path)


def test_ids_from_zero_are_the_labels(read):
    assert read("id,genus,species\n1,a,x\n2,a,w\n0,b,z\n").classes == ["z", "x", "w"]
    assert read("1 - a > x\n2 - a > w\n0 - b > z\n").classes == ["z", "x", "w"]
    assert read("id,parent_id,name\n5,,r\n1,5,x\n0,5,z\n").classes == ["z", "x"]
    assert read("name,parent,label\nr,,\ng,r,1\nx,g,2\nz,r,0\n").classes == ["z", "g", "x"]
    assert read('{"a": {"x": 1, "w": 2}, "b": {"z": 0}}').classes == ["z", "x", "w"]
    assert lineages(read("id,genus,species\n1,a,x\n2,a,\n0,b,z\n")) == ["b/z", "a/x", "a/a"]


def test_other_ids_are_not(read):
    assert read("id,genus,species\n2,a,x\n3,a,w\n1,b,z\n").classes == ["w", "x", "z"]
    assert read("id,parent_id,name\n0,,r\n1,0,z\n2,0,x\n").classes == ["x", "z"]
    assert read("id,genus,species\n0,a,x\n1,a,x\n2,b,w\n3,b,w\n").classes == ["w", "x"]


def test_labels_that_do_not_fit_the_leaves_leave_the_order_open(read):
    text = "id,genus,species\n0,a,x\n1,a,x\n2,b,w\n"
    with pytest.raises(TaxonomyError, match=r"runs from 0 to 2.*classes=range\(3\)"):
        read(text)
    assert lineages(read(text, classes=range(3))) == ["a/x/0", "a/x/1", "b/w/2"]


def test_classes_named_by_a_run_of_numbers_leave_the_order_open(read):
    text = "".join(f"root,{number}\n" for number in range(12))
    with pytest.raises(TaxonomyError, match=r"classes=range\(12\)"):
        read(text)
    assert read(text, classes=range(12)).classes == list(range(12))
