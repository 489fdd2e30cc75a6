"""Edge lists, paths and tables: what each file means, or why it is refused."""

import pytest

from haframe_fast import TaxonomyError
from tests.taxonomy.helpers import EDGES, assert_sample, lineages, offered
from tests.taxonomy.samples import SAMPLES, lines

BODY = "r,g\ng,x\ng,y\nr,z\n"
XYZ = "g/x g/y z"
TWO_GROUPS = "a/x a/y b/z"


@pytest.mark.parametrize("name", SAMPLES)
def test_every_sample(read, name):
    assert_sample(read(SAMPLES[name]))


@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "   ", " , ", "|", " | "])
@pytest.mark.parametrize("header", [None, ("parent", "child"), ("Hypernym", "Hyponym"), ("source", "target")])
@pytest.mark.parametrize("step", [1, -1])
def test_edge_lists(read, separator, header, step):
    assert_sample(read(lines((row[::step] for row in [header, *EDGES] if row), separator)))


READINGS = [
    # Edge lists
    (",r\n" + BODY, XYZ),
    ("r,r\n" + BODY, XYZ),
    ("r\n" + BODY, XYZ),
    ("# child parent\ng r\nx g\ny g\nz r\n", XYZ),
    ("parent,child\nr,g\ng,x\nparent,child\ng,y\nr,z\n", XYZ),
    ("Parent Class,Child Class,weight\nr,g,1\ng,x,2\ng,y,1\nr,z,3\n", XYZ),
    ("r g 0.5\ng x 1.0\ng y 0.2\nr z 1\n", XYZ),
    ("g,is_a,r\nx,is_a,g\ny,is_a,g\nz,is_a,r\n", XYZ),
    ("| parent | child |\n|---|---|\n| r | g |\n| g | x |\n| g | y |\n| r | z |\n", XYZ),
    ("a,x\na,y\nb,z\n", TWO_GROUPS),
    ("name,parent\nx,a\ny,a\nz,b\n", TWO_GROUPS),
    ('r,"a, b"\n"a, b","say ""x"""\nr,z\n', ['a, b/say "x"', "z"]),
    ('r,"big \ncat"\nbig cat,x\nr,z\n', ["big cat/x", "z"]),
    ('r "big cat"\n"big cat" x\nr z\n', ["big cat/x", "z"]),
    ("r;a, b\na, b;x, y\nr;z, w\n", ["a, b/x, y", "z, w"]),
    ('r,12" disc\nr,7" disc\n', ['12" disc', '7" disc']),
    ("/m/r,/m/g\n/m/g,/m/x\n/m/r,/m/z\n", "/m/g//m/x /m/z"),
    ("/m/r /m/g\n/m/g /m/x\n/m/r /m/z\n", "/m/g//m/x /m/z"),
    ("jet,F/A-18\njet,F/A-22\nr,jet\nr,z\n", "jet/F/A-18 jet/F/A-22 z"),
    ("r,#1\n#1,x\n#1,y\nr,z\n", "#1/x #1/y z"),
    ("(root),g\ng,x\ng,y\n(root),z\n", XYZ),
    ("[root],g\ng,x\ng,y\n[root],z\n", XYZ),
    ("group,family\nfamily,x\nfamily,y\ngroup,z\n", "family/x family/y z"),
    ("relative,parent\nparent,child\nparent,name\nrelative,z\n", "parent/child parent/name z"),
    ("n7,n8\nn1,n2\nn1,n3\n", "n1/n2 n1/n3 n7/n8"),
    # Paths
    ("a\na > x\na > y\nb > z\n", TWO_GROUPS),
    ("a>x\na>y\nb>z\n", TWO_GROUPS),
    ("/a/x/\n/a/y/\n/b/z/\n", TWO_GROUPS),
    ("a;x;\na;y;\nb;z;\n", TWO_GROUPS),
    ("a/x\nb/z\n", "a/x b/z"),
    ("a/x\t\nb/z\t\n", "a/x b/z"),
    ("a > x\na > y\n\nz\n", "a/x a/y z"),
    ("path\na/x\na/y\nb/z\n", TWO_GROUPS),
    ("a > x,\na > y,\nb > z,\n", TWO_GROUPS),
    ("n7 a/x\nn8 a/y\nn9 b/z\n", TWO_GROUPS),
    ("7\ta > x\n8\ta > y\n9\tb > z\n", TWO_GROUPS),
    ("a/x,7\na/y,8\nb/z,9\n", TWO_GROUPS),
    ("gid://s/aa   : a\ngid://s/aa-1 : a > x\ngid://s/aa-2 : a > y\ngid://s/bb-1 : b > z\n", TWO_GROUPS),
    ("id,category\n7,a > x\n8,a > y\n9,b > z\n", TWO_GROUPS),
    ("name,path\nx,r > a\ny,r > a\nz,r > b\n", TWO_GROUPS),
    ("name,path\nx,r > a > x\ny,r > a > y\nz,r > b > z\n", TWO_GROUPS),
    ("3D > x\n3D > y\n2D > z\n", "3D/x 3D/y 2D/z"),
    ("3D art > x\n3D art > y\n2D art > z\n", ["3D art/x", "3D art/y", "2D art/z"]),
    ("a, b > x\na, b > y\n", "x y"),
    ("Toys - Kids > x\nToys - Kids > y\nArt - Old > z\n", ["Toys - Kids/x", "Toys - Kids/y", "Art - Old/z"]),
    ('"a, b > x"\n"a, b > y"\nc > z\n', ["a, b/x", "a, b/y", "c/z"]),
    ("7,a, b > x\n8,c > y\n9,c > z\n", ["a, b/x", "c/y", "c/z"]),
    ("a > I/O\na > size >5\n", ["I/O", "size >5"]),
    ('a/"I/O"\na/x\n', "I/O x"),
    ("k__A; g__; s__x\nk__B; g__; s__y\nk__A; g__C; s__\n", "k__A/g__C k__A/s__x k__B/s__y"),
    ("k__A|s__x\nk__A|s__y\n", "s__x s__y"),
    ("Feature ID\tTaxon\tConfidence\nab\tk__A; s__x\t0.9\ncd\tk__A; s__y\t0.8\n", "s__x s__y"),
    ("#OTU ID\ttaxonomy\nab\tk__A; s__x\ncd\tk__A; s__y\n", "s__x s__y"),
    ("ab\tk__A; s__x\ncd\tk__A; s__y\n", "s__x s__y"),
    ("AB1.1 r;a;x\nAB2.1 r;a;y\nAB3.1 r;b;z\n", TWO_GROUPS),
    ("/a/y 1\n/b/z 2\n/a/x 0\n", TWO_GROUPS),
    ("f > a > room 0\nf > a > room 1\nf > b > hall 2\n", ["b/hall 2", "a/room 0", "a/room 1"]),
    ("f > a > room 0\nf > b > room 1\ng > c > room 2\n", ["f/a/room 0", "f/b/room 1", "g/c/room 2"]),
    # Rank tables
    ("F,737,x\nF,737,y\nF,747,w\nG,320,z\n", "F/747/w F/737/x F/737/y G/320/z"),
    ("species,genus\nx,a\ny,a\nz,b\n", TWO_GROUPS),
    ("fine_label,coarse_label\nx,a\ny,a\nz,b\n", TWO_GROUPS),
    ("class,superclass\nx,a\ny,a\nz,b\n", TWO_GROUPS),
    ("Level 2,Level 1\nx,a\nz,b\n", "a/x b/z"),
    ("id,supercategory,name\n7,a,x\n8,a,y\n9,b,z\n", TWO_GROUPS),
    ("genus,genus_id,species,species_id\na,1,x,1\na,1,y,2\nb,2,z,3\n", TWO_GROUPS),
    ("image,genus,species\nt/a/1.jpg,a,x\nt/a/2.jpg,a,x\nt/a/3.jpg,a,y\nt/b/4.jpg,b,z\n", TWO_GROUPS),
    ('genus,species,notes\na,x,"two\n# lines"\na,y,\nb,z,old\n', TWO_GROUPS),
    ("order,genus,species\n3,a,x\n1,a,y\n2,b,z\n", TWO_GROUPS),
    ("coarse,fine\n1,0\n0,2\n1,1\n", "1/0 1/1 0/2"),
    ("variant,id,maker,line\nx,7,a,p\ny,8,a,p\nw,9,a,q\nz,6,b,s\n", "a/q/w a/p/x a/p/y b/s/z"),
    ("group_b,item_z\ngroup_a,item_x\ngroup_a,item_y\n", "group_a/item_x group_a/item_y group_b/item_z"),
    ("domain_r,group_a,item_x\ndomain_r,group_a,item_y\ndomain_r,z\n", "group_a/item_x group_a/item_y z"),
    ("7,r,a,x\n8,r,a,y\n9,r,b,z\n", TWO_GROUPS),
    ("r,a,x\nr,a,y\nr,z\n", "a/x a/y z"),
    ("level1,level2\nm,s\nw,s\nw,h\n", ["w/h", "m/m > s", "w/w > s"]),
    ("family,genus,species\nF,,x\nF,,y\nG,,z\nF,a,w\nF,b,\n", "F/b F/a/w F/x F/y G/z"),
    ("family,genus,species\nF,a,\nF,a,x\nF,,a\n", "a a/x"),
    ("family,clade,species\nF,a,x\nF,a,y\nF,b,w\nG,c,z\n", "F/b/w F/a/x F/a/y G/c/z"),
    ("level1,level2,product\nF,a,x\nF,a,y\nG,b,z\n", "F/a/x F/a/y G/b/z"),
    ("grandparent,parent,child\nF,a,x\nF,a,y\nG,b,z\n", "F/a/x F/a/y G/b/z"),
    ("level1,level2,level3\nF,a,x\nF,a,y\nF,b,b\n", "b/b a/x a/y"),
    ('"","family","genus"\n"v1","a","x"\n"v2","a","y"\n"v3","b",NA\n"v4","b","NA"\n', "b/NA a/x a/y"),
    ('"family" "genus"\n"v1" "a" "x"\n"v2" "a" "y"\n"v3" "b" "z"\n', TWO_GROUPS),
    ("family,genus\nf__a,g__x\nf__a,g__\nf__b,g__\n", "f__b f__a/g__x"),
    # Outlines
    ("g\n\tx\n\ty\nz\n", XYZ),
    ("g\n- x\n- y\nz\n", XYZ),
    ("r\n-g\n--x\n--y\n-z\n", XYZ),
    ("* g\n** x\n** y\n* z\n", XYZ),
    ("1. g\n   a) x\n   b) y\n2. z\n", XYZ),
    ("g:\n  x\n  y\nz\n", XYZ),
    ("r,,\n,g,\n,,x\n,,y\n,z,\n", XYZ),
    (".\n├── g\n│   ├── x\n│   └── y\n└── z\n\n2 directories, 3 files\n", XYZ),
    ("r\n|-- g\n|   |-- x\n|   `-- y\n`-- z\n", XYZ),
    ("big cat\n  red lion\n  old lynx\nsea bird\n", ["big cat/old lynx", "big cat/red lion", "sea bird"]),
    ("r\n  -1\n  .NET\n", "-1 .NET"),
    # A parent and its children
    ("r g z\ng x y w\n", "g/w " + XYZ),
    ("a: x, y\nb: z\n", TWO_GROUPS),
    ("parent,child1,child2\na,x,y\nb,z,\n", TWO_GROUPS),
    # Codes
    ("1 g\n1.1 x\n1.10 y\n2 z\n", XYZ),
    ("code,name\nA1,g\nA1-1,x\nA1-10,y\nA10,z\n", XYZ),
    # Ids and parent ids
    ("id,parent_id,name\n1,0,g\n2,1,x\n3,1,y\n4,0,z\n", XYZ),
    ("id,parent_id,name\n1,NULL,g\n2,1,x\n3,1,y\n4,NULL,z\n", XYZ),
    ("ParentID,Depth,CategoryID,Title\n-1,1,1,g\n1,2,2,x\n1,2,3,y\n-1,1,4,z\n", XYZ),
    ("id,name,parent\n1,g,\n2,x,g\n3,y,g\n4,z,\n", XYZ),
    ("id,name,parent_id,parent_name\n1,g,,\n2,x,1,g\n3,y,1,g\n4,z,,\n", XYZ),
    ("parent_id,parent_name,child_id,child_name\n9,r,1,g\n1,g,2,x\n1,g,3,y\n9,r,4,z\n", XYZ),
    ("id,name,parent_id,parent_name\n1,x,1,a\n2,y,1,a\n3,z,2,b\n", TWO_GROUPS),
    ("id,parent_id,name\n1,,g\n2,1,x\n3,1,x\n", ["x (2)", "x (3)"]),
    (
        "taxonID,parentNameUsageID,scientificName,taxonRank,genus\n1,,g,genus,g\n2,1,x,species,g\n3,1,y,species,g\n",
        "x y",
    ),
    ("ID,parentID,status,scientificName\n1,,,g\n2,1,,x\n3,2,synonym,old\n4,1,,y\n", "x y"),
    ("id,parent_id\n007,\n7,007\n07,007\n", "07 7"),
    ("1,,g\n2,1,x\n3,1,y\n4,,z\n", XYZ),
    # One sound structure, or a first row that only confirms the obvious
    (BODY.replace(",", " -> "), XYZ),
    ("Reich,Gattung,Art\nF,a,x\nF,a,y\nF,b,w\nG,c,z\n", "F/b/w F/a/x F/a/y G/c/z"),
    ("Reich,Stamm\ntype,name\na,x\na,y\nb,z\n", TWO_GROUPS),
    ("My tree\n\na > x\na > y\nb > z\n", TWO_GROUPS),
    (BODY + "Total,4\n", XYZ),
    ("# a\n- x\n- y\n# b\n- z\n", TWO_GROUPS),
    ("1,r\n1.1,g\n1.11,x\n1.12,y\n1.2,z\n", XYZ),
    ("1000,g\n1100,x\n1200,y\n2000,z\n", XYZ),
    ("family\tgenus\nv1\ta\tx\nv2\ta\ty\nv3\tb\tz\n", TWO_GROUPS),
    ("family,genus,species\nF,a,x\nF,a,y\n,a,z\n", "F/a/x F/a/y a/z"),
    ("category,colour,name\na,red,x\na,blue,y\nb,red,z\n", TWO_GROUPS),
    ("group,latin,name\na,p,x\na,q,y\nb,s,z\n", TWO_GROUPS),
    ("family,genus\nF,x\nF,NA\nG,NA\nG,y\n", "F/x G/y"),
    ("a -1\nx 0\ny 0\nz -1\n", "a/x a/y z"),
]


def expand(expected):
    return expected.split() if isinstance(expected, str) else expected


@pytest.mark.parametrize(("text", "expected"), READINGS)
def test_readings(read, text, expected):
    assert lineages(read(text)) == expand(expected)


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("a,x\na,y\nz\n", "line 3 has 'z' alone.*format='paths'", {"format": "paths"}, "a/x a/y z"),
        ("x\ny\nz\n", "one column.*format='paths'", {"format": "paths"}, "x y z"),
        ("a^x\na^y\nb^z\n", "delimiter=", {"delimiter": "^"}, TWO_GROUPS),
        ("id,parent_id\ng,\nx,g\ny,q\n", "'q' on line 4.*format='edges'", {"format": "edges"}, "g/x q/y"),
    ],
)
def test_a_file_with_no_sound_reading_names_the_option_that_reads_it(read, text, message, options, expected):
    with pytest.raises(TaxonomyError, match=message):
        read(text)
    assert lineages(read(text, **options)) == expand(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("# nothing\n", "nothing but comments"),
        ("parent,child\n", "no rows"),
        ("parent,child\nr,a\nr,b, c\n", "line 3 has 3 fields"),
        (BODY + "g,big, red\n", "line 5 has 3 fields"),
        ("r g\ng x\ng big cat\nr z\n", "line 3 has 3 fields"),
        ("r big cat\nr g\ng x\ng y\n", "line 1 has 3 fields"),
        (BODY + "stray\n", "line 5 has 'stray' alone"),
        (BODY + "g;w\n", "line 5 has 'g;w' alone"),
        ('parent,child\nr,"a\nr,b\nr,c\n', "line 2 has a quote"),
        ('parent,child\nr,"a\nr,b"\nr,c\n', "line 2 has a line break"),
        ("parent,child\na,x\n,y\nb,z\n", "line 3.*merged cells"),
        ("id,parent_id,name\n1,,g\n2,1,x\n2,1,y\n", "line 4 names the id '2'"),
        ("1 - a > x\n2 - a > y\n3 - a > w\nb > z\n", "start with an id.*'b > z'"),
        ("<?xml version='1.0'?><a/>", "XML"),
        (b"PK\x03\x04\x00\x00", "spreadsheet"),
        (BODY * 9 + "g,w\x00\n", "line 37 has the control character"),
    ],
)
def test_refusals_name_the_cause(read, text, message):
    with pytest.raises(TaxonomyError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "message", "readings"),
    [
        ("a1,x1\na2,x2\n", "2 readings", ["a1/x1 a2/x2", "x1/a1 x2/a2"]),
        ("a,x\nb,x\na,y\nb,z\n", "readings", ["a/x a/y b/z", ["a/a > x", "b/b > x", "a/y", "b/z"]]),
        ("b,z\na,x\na,y\nc,v\n", "2 readings", ["c/v a/x a/y", "c/v " + TWO_GROUPS]),
        ("misc\na\n  x\n  y\nz\n", "2 readings", ["misc a/x a/y z", "a/x a/y z"]),
        ("category,subcategory\n" + BODY, "2 readings", [XYZ, "r/g g/x g/y r/z"]),
        ("level1,level2\nx,a\ny,a\nz,b\n", "2 readings", [TWO_GROUPS]),
        ("genus,species\na,x\n,y\nb,z\n", "2 readings", [TWO_GROUPS, "a/x y b/z"]),
        (
            "group,tint,name\na,p,x\na,q,y\nb,p,z\n",
            "3 readings",
            [TWO_GROUPS, "a/p/x a/q/y b/p/z", "p/x q/y p/z"],
        ),
        ("a,x,y\nb,z\nc,v\n", "readings", ["c/v " + TWO_GROUPS]),
        ("line,zone,name\na,NA,x\na,EU,w\nb,NA,y\n", "readings", ["a/EU/w a/NA/x b/NA/y", "a/EU/w a/x b/y"]),
        ("2 wheels > x\n4 wheels > y\n6 legs > z\n", "2 readings", ["wheels/x wheels/y legs/z"]),
        ("id,name\n7,x\n8,y\n", "no column groups the rows", []),
        ("a > x\na > y\nb > z\n\nall the rest\n", "line 5, 'all the rest', may be a note", [TWO_GROUPS]),
        ("id,name\n1,a\n11,x\n12,y\n2,b\n25,z\n", "by chance", [TWO_GROUPS]),
        ("section,division,title\na,,p\na,x,q\na,y,r\nb,,s\nb,z,t\n", "readings", [TWO_GROUPS]),
        (BODY + "#g,w\n", "line 5 is taken for a comment", [XYZ]),
        (BODY + "G,w\n", "'G' and 'g' are two nodes", ["G/w r/g/x r/g/y r/z"]),
        ("genus,species\na,x\nA,y\n", "'a' and 'A'", ["a/x A/y"]),
        ("r\n    g\n        x\n        y\n  z\n", "line 5 lines up with no line", [XYZ]),
        ("code,name\n01,x\n01.1,v\n01.2,w\n02,y\n02.1,z\nA,g\n", "codes of several forms", []),
        ("level,name\n1,r\n2,a\n2,b\n3,x\n3,y\n", "'level' may not place the rows", []),
        ("id,name,shelf\n1,w,\n2,x,1\n3,y,1\n4,z,2\n", "nothing shows that column 'shelf' holds parents", []),
        ("x > a > r\ny > a > r\nz > b > s\n", "from the class upwards", []),
        ("a/x/1.jpg\na/x/2.jpg\na/y/3.jpg\n", "end in files", []),
        ("r: a (x, y), b\ns: c, d\n", "parts of one name", []),
        ("x: a, b\ny: a, b\nz: c\n", "format='yaml'", []),
        ("Dear all,\n  The labels are ready.\n  Do check them today.\nBest\n  Ana\n", "prose", []),
        ("from,link,to\nx,is_a,g\ny,part_of,g\ng,is_a,r\nz,is_a,r\n", "other relations", [XYZ]),
    ],
)
def test_a_refusal_lists_readings_whose_options_work(read, text, message, readings):
    with pytest.raises(TaxonomyError, match=message) as refusal:
        read(text)
    found = [read(text, **options) for options in offered(refusal.value)]
    for taxonomy, line in zip(found, str(refusal.value).splitlines()[1:], strict=True):
        assert line.startswith(f"  {taxonomy.num_classes} classes, height {taxonomy.height:g}, such as ")
    for expected in readings:
        assert expand(expected) in map(lineages, found)


def test_classes_settle_a_file_where_one_reading_has_them(read):
    text = "b,z\na,x\na,y\nc,v\n"
    assert lineages(read(text, classes=["z", "x", "y"])) == ["b/z", "a/x", "a/y"]
    assert lineages(read(text, classes=["v", "x"])) == ["c/v", "a/x"]  # in both, alike
    with pytest.raises(TaxonomyError, match="readings"):
        read("group,tint,name\na,p,x\na,q,y\nb,p,z\n", classes=["x", "y", "z"])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (
            "a,b,c,d\n1,g,,u\n2,x,1,v\n3,y,1,w\n4,z,,t\n",
            {"columns": {"id": "a", "parent": "c", "name": "b"}},
            XYZ,
        ),
        ("g,7,0\nx,8,7\ny,9,7\nz,6,0\n", {"columns": {"id": 2, "parent": 3, "name": 1}}, XYZ),
        ("note,up,down\nk,r,g\nl,g,x\nm,g,y\nn,r,z\n", {"columns": {"parent": "UP", "child": "down"}}, XYZ),
        ("u,1,g\nv,11,x\nw,12,y\nt,2,z\n", {"columns": {"code": 2, "name": 3}}, XYZ),
        ("u,2,g\nv,4,x\nw,4,y\nt,2,z\n", {"columns": {"depth": 2, "name": 3}}, XYZ),
        ("u,g+x\nv,g+y\nt,z\n", {"columns": {"path": 2}, "separator": "+"}, XYZ),
        ("id,n,genus,species\n0,2,a,x\n1,1,a,y\n2,0,b,z\n", {"columns": {"label": "n"}}, "b/z a/y a/x"),
        ("p,q\nr,s\n" + BODY, {"skip": 2}, XYZ),
        ('a "banner\n{"g": ["x", "y"], "z": []}', {"skip": 1}, XYZ),
        ("r,g\nr,old\ng,x\ng,y\nr,z\nr,end\n", {"skip_lines": [2, 6]}, XYZ),
        ("a > x\na > y\nNote: z\n", {"skip_lines": []}, ["Note: z", "a/x", "a/y"]),
        ("up,down\nr,g+z\ng,x+y\n", {"columns": {"id": "up", "children": "down"}, "separator": "+"}, XYZ),
        ("group,latin,name\na,p,x\na,q,y\nb,s,z\n", {"ranks": [1, 2, 3]}, "a/p/x a/q/y b/s/z"),
        ("genre,author,title\nF,a,x\nF,a,y\nG,c,z\n", {"ranks": "genre,title"}, "F/x F/y G/z"),
        ("family,genus\nF,x\nF,NA\nG,NA\n", {"missing": ""}, ["F/F > NA", "G/G > NA", "F/x"]),
        ("id~parent~name\n1~~g\n2~1~x\n3~1~y\n4~~z\n", {"delimiter": "~"}, XYZ),
        ("a.x\na.y\nb.z\n", {"delimiter": ">"}, "a.x a.y b.z"),
        ("a -1\nx 0\ny 0\nz -1\n", {"format": "child-parent"}, "-1/a 0/x 0/y -1/z"),
        ("My tree\n\na > x\na > y\n", {"header": False}, ["My tree", "a/x", "a/y"]),
        ('{"old": {"a": ["v", "w"]}, "new": {"g": ["x", "y"], "z": []}}', {"key": "new"}, XYZ),
    ],
)
def test_options_state_any_reading(read, text, options, expected):
    assert lineages(read(text, **options)) == expand(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "xml"}, "one of edges"),
        ({"header": 0}, "True or False"),
        ({"delimiter": ""}, "expected delimiter"),
        ({"encoding": "utf-9"}, "not a text encoding"),
        ({"encoding": "ascii"}, "line 6 is not valid ascii"),
        ({"sheet": "Tree"}, "for workbooks"),
        ({"format": "obo"}, "no .Term."),
        ({"format": "codes"}, "does not fit the table.*columns="),
        ({"format": "parent-rows"}, "rows of parents"),
        ({"format": "newick"}, "starts with"),
        ({"format": "nested"}, "not valid JSON"),
        ({"format": "ncbi"}, "nodes.dmp|no rows"),
        ({"format": "pickle"}, "pickle"),
        ({"format": "distances"}, "where a distance should be"),
        ({"format": "parents"}, "does not fit the table"),
        ({"ranks": ["genus", "variety"]}, "'variety'.*'domain', 'kingdom', 'genus', 'species'"),
        ({"ranks": ["genus", "genus"]}, "twice"),
        ({"columns": {"mother": 1}}, "keys of columns"),
        ({"columns": {"label": "genus"}}, "does not number the classes"),
        ({"skip": -1}, "number of lines"),
        ({"skip_lines": 2}, "list of line numbers"),
        ({"skip_lines": [2.5]}, "list of line numbers"),
        ({"ranks": []}, "list of column names"),
        ({"ranks": ["genus"], "format": "edges"}, "does not go with"),
    ],
)
def test_options_that_do_not_fit(read, options, message):
    with pytest.raises(TaxonomyError, match=message):
        read(SAMPLES["ranks.csv"], **options)


def test_lines_keep_their_numbers_past_comments_and_cells_of_several_lines(read):
    rows = "".join(f'r,c{number},"two\n# lines"\n# a comment\n\n' for number in range(700))
    with pytest.raises(TaxonomyError, match="line 2802 has 4 fields"):
        read(f"parent,child,note\n{rows}r,big, red,x\n")


@pytest.mark.parametrize("cell", ["a|b", '"a, b"', "a; b"])
def test_a_cell_may_list_several_parents(read, cell):
    taxonomy = read(f"id,is_a\nr,\na,r\nb,r\nx,{cell}\ny,a\nz,b\n")
    assert taxonomy == read("id,is_a\nr,\na,r\nb,r\nx,a\nx,b\ny,a\nz,b\n")
    assert taxonomy.num_extra_parents == 1
