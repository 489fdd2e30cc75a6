"""JSON, YAML, OBO, Darwin Core, Newick and nodes.dmp."""

import json
import sys

import pytest

from haframe_fast import TaxonomyError
from tests.taxonomy.helpers import lineages

XYZ = ["g/x", "g/y", "z"]
AB = ["a/x", "a/y", "b/z"]


def node(name, *children, key="children", **fields):
    return {"name": name, **fields, **({key: list(children)} if children else {})}


TOPS, LOWS = [node("a", id=1), node("b", id=2)], [("x", 1, 1), ("y", 2, 1), ("z", 3, 2)]


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"r": {"g": ["x", "y"], "z": None}}, XYZ),
        ({"r": [{"g": ["x", "y"]}, "z"]}, XYZ),
        ({"version": "2", "tree": {"g": ["x", "y"], "z": []}}, XYZ),
        ({"version": 2, "tree": {"g": ["x", "y"], "z": []}}, XYZ),
        ({"meta": {"version": "2"}, "tree": node("r", node("g", "x", "y"), "z")}, XYZ),
        ({"a": ["x", "y"], "b": ["z"]}, AB),
        ({"a": ["a", "y"], "b": ["z"]}, ["a/a", "a/y", "b/z"]),
        ({"name": ["x", "y"], "b": ["z"]}, ["name/x", "name/y", "b/z"]),
        ({"data": {"a": ["x", "y"]}, "b": ["z"]}, ["data/a/x", "data/a/y", "b/z"]),
        ({"men": ["x"], "children": ["y", "z"]}, ["men/x", "children/y", "children/z"]),
        ({"r": {"men": ["x"], "children": ["y", "z"]}}, ["men/x", "children/y", "children/z"]),
        ({"x": "a", "y": "a", "z": "b"}, AB),
        ({"a": {"key": 0, "y": 1}, "b": {"z": 2}}, ["a/key", "a/y", "b/z"]),
        ([node("g", 2, 3, id=1, key="child_ids"), node("x", id=2), node("y", id=3), node("z", id=4)], XYZ),
        ([node("r", "g", "z"), node("g", "x", "y")], XYZ),
        ([node("g", id=1), node("x", id=2, parent={"id": 1}), node("z", id=3)], ["g/x", "z"]),
        ({"r": None, "g": "r", "x": "g", "y": "g", "z": "r"}, XYZ),
        ({"top": TOPS, "low": [node(name, id=i, parent_id=up) for name, i, up in LOWS]}, AB),
        ({"low": [node(name, id=i, parent_id=up) for name, i, up in LOWS], "top": TOPS}, AB),
        (
            {
                "classes": [node(c, id=1 + ord(c), genus=p, source_id=1) for p, c in ("ax", "ay", "bz")],
                "s": TOPS,
            },
            AB,
        ),
        ({"fine": {"1": {"1": "x", "2": "y"}, "2": {"1": "z"}}, "coarse": {"1": "a", "2": "b"}}, AB),
        ({"10": node("a"), "1010": node("x"), "1020": node("y"), "20": node("b"), "2010": node("z")}, AB),
        (["a / x", 'a / y 1/2"', "b / z"], ["a/x", 'a/y 1/2"', "b/z"]),
        ({"7": "a/x", "8": "a/y", "9": "b/z"}, AB),
        (["a > x", "a > y", "b > z"], AB),
        ([["r", "a", "x"], ["r", "a", "y"], ["r", "b", "z"]], AB),
        ([node("g", node("x"), node("y")), node("z")], XYZ),
        ({"children": [node("g", node("x"), node("y")), node("z")]}, XYZ),
        (node("r", node("g", node("x", size=3), node("y", synonyms=["w"]), key="types"), node("z")), XYZ),
        (node("r", node("g", node("x", id=0), node("y", id=1), id=0), node("z", id=1), id=0), XYZ),
        (node("r", node("g", node("x", parent="g"), node("y", parent="g"), parent="r"), node("z")), XYZ),
        ({"r": {"id": "1", "children": {"g": {"children": ["x", "y"]}, "z": {"id": "2"}}}}, XYZ),
        (node("r", node("a", node("o")), node("b", node("o"))), ["a/a > o", "b/b > o"]),
        ({"g": {"parent": None}, "x": {"parent": "g"}, "y": {"parent": "g"}, "z": {"parent": None}}, XYZ),
        ({"x": {"genus": "a"}, "y": {"genus": "a"}, "z": {"genus": "b"}}, AB),
        (
            [{"id": "g", "parents": []}, {"id": "x", "parents": ["g"]}, {"id": "z", "parents": []}],
            ["g/x", "z"],
        ),
        ([{"name": "x", "path": ["a", "x"]}, {"name": "z", "path": ["b", "z"]}], ["a/x", "b/z"]),
        (
            {
                "images": [{"id": 1, "file_name": "1.jpg"}],
                "categories": [{"id": 7, "name": c, "supercategory": p} for p, c in ("ax", "ay", "bz")],
            },
            AB,
        ),
        (
            {
                "nodes": [{"id": name} for name in "rgxyz"],
                "links": [{"source": p, "target": c} for p, c in ("rg", "gx", "gy", "rz")],
            },
            XYZ,
        ),
        (
            {
                "groups": [
                    {"name": "one", "list": [node("g", id=1, parent_id=None), node("x", id=2, parent_id=1)]},
                    {"name": "two", "list": [node("y", id=3, parent_id=1), node("z", id=4, parent_id=None)]},
                ]
            },
            XYZ,
        ),
    ],
    ids=lambda value: json.dumps(value)[:60],
)
def test_json_shapes(read, document, expected):
    assert lineages(read(json.dumps(document))) == expected


def test_an_id_is_one_node_wherever_it_stands(read):
    x, y, z = ({"LabelName": name} for name in "xyz")
    g = {"LabelName": "g", "Subcategory": [x, y], "Part": [{"LabelName": "wheel"}]}
    text = json.dumps({"LabelName": "r", "Subcategory": [x, g, z]})
    with pytest.raises(TaxonomyError, match="'x' is under 'r', 'g'"):
        read(text, multiple_parents="error")
    assert lineages(read(text, multiple_parents="deepest")) == XYZ


def test_na_under_several_parents_is_a_missing_biological_rank(read):
    text = json.dumps([{"order": o, "family": "NA", "genus": g} for o, g in ("ax", "ay", "bz")])
    assert lineages(read(text)) == AB
    assert lineages(read(text, missing="")) == ["a/NA/x", "a/NA/y", "b/NA/z"]


def test_names_under_an_unknown_key_may_be_children(read):
    text = json.dumps(node("r", node("g", "x", "y", key="kinds"), "z"))
    with pytest.raises(TaxonomyError, match="columns={'children': 'kinds'}"):
        read(text)
    assert read(text, format="nested").classes == ["g", "z"]
    assert lineages(read(text, columns={"children": "kinds"})) == XYZ


def test_classes_may_stand_beside_children(read):
    text = json.dumps([node("r", node("g", classes={"x": {}, "y": {}}), "w", classes=["z"])])
    with pytest.raises(TaxonomyError, match="columns={'children': 'classes'}"):
        read(text)
    assert lineages(read(text, columns={"children": "classes"})) == ["w", *XYZ]


def test_the_ids_of_the_last_level_are_its_labels(read):
    classes = [node("z", id=0, group_id=2), node("x", id=1, group_id=1), node("y", id=2, group_id=1)]
    assert lineages(read(json.dumps({"groups": TOPS, "classes": classes}))) == ["b/z", "a/x", "a/y"]


def test_parent_rows_count_from_0_under_a_root_of_minus_1(read):
    text = "z -1\ng -1\nx 1\ny 1\n"
    with pytest.raises(TaxonomyError, match="could count from 1"):
        read(text)
    assert lineages(read(text, format="parent-rows")) == XYZ
    assert lineages(read("r -1\ng 1\nx 2\ny 2\nz 1\n")) == XYZ


def test_lists_that_could_be_children_or_ancestors(read):
    ancestors, chained = (
        '{"x": ["r", "a"], "y": ["r", "a"], "z": ["r", "b"]}',
        '{"a": ["b"], "b": ["x"], "c": ["y"]}',
    )
    with pytest.raises(TaxonomyError, match="(?s)format='paths'.*format='children'"):
        read(ancestors)
    assert read(chained) == read(chained, format="edges")
    assert lineages(read(ancestors, format="paths")) == AB
    assert lineages(read(chained, format="edges")) == ["a/b/x", "c/y"]
    assert lineages(read(chained, format="nested")) == ["a/b", "b/x", "c/y"]


@pytest.mark.parametrize(
    "text",
    [
        "((x,y)g,z);",
        "((x,y)g,z)r",
        "( [a (note] (x,y)g,z);",
        "[&R] ((x:1,y:2.5e-3)g:0.1[&&NHX:a=b],z:.5)r:0;\n",
        "(\n  (\n    x,\n    y\n  ) g,\n  z\n);\n",
        "(('x',\"y\")'g',z);",
    ],
)
def test_newick(read, text):
    assert lineages(read(text)) == XYZ


def test_newick_labels(read):
    assert read("('a; (b)','it''s',Homo sapiens,a_b);").classes == ["Homo sapiens", "a; (b)", "a_b", "it's"]
    assert read("((x,y)90,(z,w)90);").distance(1, 3) == 2
    assert read("((x,x)a,(x,y)b);").classes == ["b > x", "x (1)", "x (2)", "y"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": ["x", "y"],\n"b": ["z"],}', "line 2.*not valid JSON"),
        ("{'a': ['x', 'y']}", "not valid JSON"),
        ('{"a": ["x"], "a": ["y"]}', "'a' twice"),
        ("[]", "no hierarchy"),
        ('{"0": "cat", "1": "dog"}', "2 readings"),
        ('{"x": ["a"], "y": ["a"], "z": ["b"], "w": ["c"], "v": ["d"]}', "2 readings"),
        ('{"tree": {"a": ["oak", "fir"], "ash": []}, "grass": []}', "2 readings"),
        ('{"0": ["n01", "owl"], "1": ["n02", "wren"]}', "could be fields"),
        ('{"coarse": ["a", "b"], "fine": ["x", "y", "z"], "map": [0, 0, 1]}', "could be fields"),
        ('{"a": {"x": "n01", "y": "n02"}, "b": {"z": "n03"}}', "child, an id or a remark"),
        ('{"a": {"x": {"count": 3}, "y": {"count": 4}}}', "'count'.*field"),
        ('{"name": "r", "cats": [{"name": "x"}], "dogs": [{"name": "y"}]}', "'cats', 'dogs'"),
        ('{"name": "r", "children": [{"name": "x"}, null]}', "got None"),
        ("a:\n- x\n- ~\n", "got None"),
        ("((x,y),z", "1 '\\(' not closed"),
        ("((x,y),z));", "unexpected '\\)'"),
        ("((x,y),\n,z);", "line 2.*no name"),
        ("(x:one,y);", "unexpected ':'"),
        ("('x,y);", "unexpected"),
        ("(x,y);\n(y,x);", "one tree"),
        ("#NEXUS\nbegin trees;", "NEXUS"),
        ("1\t|\t1\t|\n2\t|\t1\t|\n3\t|\t9\t|\n", "'9' on line 3"),
        ("1\t|\t1\t|\n2\t|\t1\t|\n3\t|", "line 3"),
        ("1\t|\troot\t|\n2\t|\tBacteria\t|\n", "line 1.*nodes.dmp"),
    ],
)
def test_refusals_name_the_cause(read, text, message):
    with pytest.raises(TaxonomyError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:\n- x\n- y\nb: [z]\n", AB),
        ("---\n- g:\n    - x\n    - y\n- z\n", XYZ),
        ("x: a\ny: a\nz: b\n", AB),
        ("name: r\nnote: a long\n  remark\nchildren:\n- name: g\n  children: [x, y]\n- name: z\n", XYZ),
        ("- {id: 1, name: g, parent: ~}\n- {id: 2, name: x, parent: 1}\n- {id: 3, name: z}\n", ["g/x", "z"]),
        ("on: [no, 007, 1e3, null, 12:30]\n", ["007", "12:30", "1e3", "no", "null"]),
        ("a: &s\n  x:\nb:\n  <<: *s\n  y:\n", ["a/a > x", "b/b > x", "b/y"]),
    ],
)
def test_yaml(read, text, expected):
    assert lineages(read(text)) == expected


def test_yaml_needs_its_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(TaxonomyError, match=r"haframe-fast\[yaml\]"):
        read("a:\n- x\n- y\n")


def test_obo(read):
    terms = [
        "id: T:1\nname: g",
        'id: T:2\nname: x\\, big\nalt_id: T:9\nis_a: T:1 {source="a"} ! g',
        "id: T:3\nname: old\nis_obsolete: true",
        "id: T:4\nname: y\nis_a: T:1!g",
        "id: T:5\nname: z\nrelationship: part_of T:1",
    ]
    text = "".join(f"[Term]\n{term}\n\n" for term in terms) + "[Typedef]\nid: part_of\nname: part of\n"
    with pytest.raises(TaxonomyError, match="only is_a.*'z'"):
        read(text)
    assert lineages(read(text, format="obo")) == ["g/x, big", "g/y", "z"]
    assert lineages(read(text, format="obo", classes=["T:9", "T:5"])) == ["g/T:9", "T:5"]


def test_darwin_core_without_parent_ids(read):
    taxonomy = read(
        "dwc:taxonID,dwc:scientificName,dwc:taxonRank,dwc:taxonomicStatus,dwc:family,dwc:genus\n"
        "1,a L.,genus,accepted,F,a\n2,x,species,accepted,F,a\n3,old,species,heterotypic synonym,F,a\n"
        "4,y,species,accepted,F,b\n5,z,species,doubtful,G,\n"
    )
    assert lineages(taxonomy) == ["F/a L./x", "F/b/y", "G/z"]
    assert taxonomy.ranks == ["family", "genus", "species"]


@pytest.mark.parametrize(
    "text",
    [
        "1\t|\t1\t|\tno rank\t|\n2\t|\t1\t|\tgenus\t|\n3\t|\t2\t|\tspecies\t|\n4\t|\t1\t|\tspecies\t|\n",
        "id,parent_id,rank\n1,,clade\n2,1,Genus\n3,2,Species\n4,1,Species\n",
        "g__a; s__x\ng__; s__y\n",
    ],
)
def test_ranks_that_a_file_gives_for_each_node(read, text):
    taxonomy = read(text)
    assert (taxonomy.ranks, taxonomy.node_ranks.tolist()) == (["genus", "species"], [-1, 0, 1, 1])


def test_nodes_dmp(read):
    taxonomy = read(
        "1\t|\t1\t|\tno rank\t|\n5\t|\t9\t|\t\t|\n6\t|\t9\t|\t\t|\n9\t|\t1\t|\t\t|\n7\t|\t1\t|\t\t|\n"
    )
    assert lineages(taxonomy) == ["9/5", "9/6", "7"]


@pytest.mark.parametrize(
    ("opening", "core", "closing"),
    [
        ("(c{},", "end", ")"),
        ('{{"name": "g", "children": ["c{}", ', '"end"', "]}"),
        ('{{"c{}": {{}}, "g": ', "[ ]", "}"),
    ],
)
def test_five_thousand_levels(read, opening, core, closing):
    text = "".join(map(opening.format, range(5000))) + core + closing * 5000
    taxonomy = read(text)
    assert (taxonomy.num_classes, taxonomy.height) == (5001, 5000)
    for damaged in (text[:-1], text.replace(",", ",,"), text[:-9] + ":" + text[-9:]):
        with pytest.raises(TaxonomyError):
            read(damaged)
