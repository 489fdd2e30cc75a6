"""Made-up files in the shapes of published classifications and of everyday exports."""

import json

import pytest

from haframe_fast import TaxonomyError
from tests.taxonomy.helpers import lineages, offered

AB = "bird/owl bird/wren fish/carp fish/pike"
DEEP = "animal/bird/owl animal/bird/wren animal/fish/pike plant/tree/fir plant/tree/oak"
PAIRS = [path.split("/") for path in AB.split()]
TRIPLES = [path.split("/") for path in DEEP.split()]


def table(header, row, rows=PAIRS):
    """`row` is a template, where {0}, {1}, ... are the names on a path and {n} counts the rows."""
    body = (
        row.format(*path, n=n, m=n + 1, half=n // 2, odd=n % 2, g=path[0].upper())
        for n, path in enumerate(rows)
    )
    return "\n".join([header, *body] if header else body) + "\n"


def coded(codes):
    names = ["bird", "owl", "wren", "fish", "carp", "pike"]
    return "code,title\n" + "".join(f"{code},{name}\n" for code, name in zip(codes.split(), names))


SAMPLES = PAIRS * 2
OUTLINE = "bird\n  owl\n  wren\nfish\n  carp\n  pike\n"
ORDINARY = [
    # Ranks beside columns that are none
    (table("class_id,class_name,superclass_id,superclass_name", "{n},{1},{half},{0}"), AB),
    (table("fine_id,fine,coarse_id,coarse", "{n},{1},{half},{0}"), AB),
    (table("id,name,group_id,group", "{n},{1},{half},{0}"), AB),
    (table("ClassId,ClassName,Category", "{m},{1},{0}"), AB),
    (table("index,mid,display_name,category", "{n},/m/0{n}x,{1},{0}"), AB),
    (table("category,name,legs,habitat", "{0},{1},{odd},place {odd}"), AB),
    (table("category,name,count,score", "{0},{1},1{n},0.{m}"), AB),
    (table("category,name,description", '{0},{1},"A {1}, as found in books."'), AB),
    (table("category,label,annotator,split", "{0},{1},ann{n},train", SAMPLES), AB),
    (table("category,label,site", "{0},{1},site {n}", SAMPLES), AB),
    (table("file,label,superclass", "img/{n}.png,{1},{0}", SAMPLES), AB),
    (table("sample,family,species,collected", "S{n:03},{0},{1},2021-03-0{m}", SAMPLES), AB),
    (table("family,species,common_name,iucn", "{0},{1},the {1},L{odd}"), AB),
    (table("Family,Family (English),Species,Species (English)", "{0},{g},{1},Big {1}"), AB),
    (table("group,name,checked", "{0},{1},").replace("owl,", "owl,x"), AB),
    (table("Kategorie;Name;Anzahl", "{0};{1};{m}0"), AB),
    (table("Famille;Espèce", "{0};{1}"), AB),
    (table("synset,words,supercategory", "n0{n}77,{1},{0}"), AB),
    (table("category,subcategory,supplier", "{0},{1},firm {n}", SAMPLES), AB),
    (table("text,l1,l2", "Seen on day {n}.,{0},{1}", SAMPLES), AB),
    (
        "name,category,hasLegs\nowl,bird,True\nwren,bird,True\npike,fish,False\nant,insect,True\n",
        "bird/owl bird/wren fish/pike insect/ant",
    ),
    (
        "Level,Code,Title\n1,1,bird\n2,11,owl\n2,12,wren\n1,2,fish\n2,21,fish\n3,211,carp\n3,212,pike\n",
        "bird/owl bird/wren fish/fish/carp fish/fish/pike",
    ),
    (table("L1,L2,L3,SKU count", "{0},{1},{2},{m}", TRIPLES), DEEP),
    (table("level_3,level_2,level_1", "{2},{1},{0}", TRIPLES), DEEP),
    (table("Main Category,Sub Category,Item", "{0},{1},{2}", TRIPLES), DEEP),
    (table("department,aisle,product_name,product_id", "{0},{1},{2},{m}", TRIPLES), DEEP),
    (table("product_id,product_name,aisle,department", "{m},{2},{1},{0}", TRIPLES), DEEP),
    (
        table(
            "Segment Code,Segment Title,Family Code,Family Title,Brick Code,Brick Title",
            "{g},{0},{g}{1},{1},9{n},{2}",
            TRIPLES,
        ),
        DEEP,
    ),
    (table(None, "{0}\t{1}\t{2}\t{n}", TRIPLES), DEEP),
    (table(None, "{2},{1},{0}", TRIPLES), DEEP),
    (table(None, "AB{n}.1;{0};{1};{2}", TRIPLES), DEEP),
    ("Our animals\nSource: field notes\n\n" + table("group,animal", "{0},{1}"), AB),
    (table("group,name,count", "{0},{1},{m}") + "Total,,10\n", AB),
    ("l1,l2,reviewer\nbird,owl,\nbird,wren,Kim\nfish,carp,\nfish,pike,\n", AB),
    ("7\tbird > owl\n8\tbird > wren\n\n9\tfish > carp\n6\tfish > pike\n", AB),
    (
        json.dumps(
            {"info": {"year": 2017}, "categories": [{"supercategory": a, "name": b} for a, b in PAIRS]}
        ),
        AB,
    ),
    (table("system,component,defect", "{0},{1},{2}", TRIPLES), DEEP),
    (table("group,item,name_de", "{0},{1},das {1}"), AB),
    (table("colour,group,name", "#c0ffe{n},{0},{1}"), AB),
    (table("id,department,product,priority", "{m},{0},{1},{half}"), AB),
    ("order,family,species\n7,71,711\n7,71,712\n8,81,811\n", "7/71/711 7/71/712 8/81/811"),
    ("Level 1,Level 2\nbird,(blank)\nfish,(blank)\n" + table(None, "{0},{1}"), AB),
    (table("Category,Animal", "{0},{1}", PAIRS[:2]) + table("Category,Animal", "{0},{1}", PAIRS[2:]), AB),
    ("L1,L2\nbird,-\nfish,-\n" + table(None, "{0},{1}"), AB),
    ("7a2;bird;;flier\ne1f;bird;owl;hoot\n3c9;fish;pike;jack\n", "bird/flier bird/owl/hoot fish/pike/jack"),
    # Rows that hold no data
    (table("group,name", "{0},{1}") + ",\nSource:,Field guide\n", AB),
    (table("group,name", "{0},{1}") + "Notes:,\nOwls are nocturnal.,\nPike bite.,\n", AB),
    (table("group,name", "{0},{1}") + "End of list,\n", AB),
    ("group,name,n\nbird,owl,1\nbird,wren,2\nbird Total,,3\nfish,carp,3\nfish,pike,4\nGrand Total,,10\n", AB),
    (table(" group | name\n-------+-----", " {0}  | {1}") + "(4 rows)\n", AB),
    (OUTLINE + "\nLast updated 2024-01-05\n", AB),
    ("Our classes, 2024\n\nBreadcrumb\n" + table(None, "{0}/{1}"), AB),
    # Line breaks in cells
    (table("group,name,notes", '{0},{1},"Seen:\n  - twice\n  - at dusk"'), AB),
    (table("parent\tchild\tdefinition", '{0}\t{1}\t"1. first\n2. second\n\n# third"'), AB),
    (table("id;path;comment", '{m};{0} > {1};"a: b\nc: d"'), AB),
    # Parents
    ("term,broader\nbird,\nfish,\n" + table(None, "{1},{0}"), AB),
    ("concept,subClassOf\n" + table(None, "{1},{0}"), AB),
    ("uri,prefLabel,broader\nx:b,bird,\nx:f,fish,\n" + table(None, "x:{1},{1},x:{0[0]}"), AB),
    (
        "Class ID,Preferred Label,Parents\nhttp://x.test/bird,bird,\nhttp://x.test/fish,fish,\n"
        + table(None, "http://x.test/{1},{1},http://x.test/{0}"),
        AB,
    ),
    (
        "id,parent_id,level,sort_order,title\n7,0,1,1,bird\n8,0,1,2,fish\n1,7,2,1,owl\n2,7,2,2,wren\n3,8,2,1,carp\n4,8,2,2,pike\n",
        AB,
    ),
    ("node,up,text\n7,,bird\n8,,fish\n1,7,owl\n2,7,wren\n3,8,carp\n4,8,pike\n", AB),
    ("cat_id,cat_name,sub_of\n7,bird,\n8,fish,\n1,owl,7\n2,wren,7\n3,carp,8\n4,pike,8\n", AB),
    ("7\t-1\tbird\n8\t-1\tfish\n1\t7\towl\n2\t7\twren\n3\t8\tcarp\n4\t8\tpike\n", AB),
    ("subject,predicate,object\nbird,is_a,life\nfish,is_a,life\n" + table(None, "{1},is_a,{0}"), AB),
    ("id,parent_id,name\n7.0,,bird\n8.0,,fish\n1.0,7.0,owl\n2.0,7.0,wren\n3.0,8.0,carp\n4.0,8.0,pike\n", AB),
    (table("ID,Name,Category ID", "{n},{1},{half}"), "0/owl 0/wren 1/carp 1/pike"),
    ("name,parent\nbird,-1\nowl,0\nwren,0\nfish,-1\ncarp,3\npike,3\n", AB),
    ("concept,broader,prefLabel\n7,,bird\n8,,fish\n1,7,owl\n2,7,wren\n3,8,carp\n4,8,pike\n", AB),
    (table("class,belongs_to", "{1},{0}"), AB),
    # Children
    ('group,members\nbird,"owl, wren"\nfish,"carp, pike"\n', AB),
    ("id,name,child_ids\n1,bird,2|3\n2,owl,\n3,wren,\n4,fish,5|6\n5,carp,\n6,pike,\n", AB),
    ("bird: owl; wren\nfish: carp; pike\n", AB),
    # Codes
    (coded("A 01 02 B 03 04"), AB),
    (coded("31-33 311 321 44-45 441 452"), AB),
    (coded("A00-A09 A00 A01 B00-B09 B00 B05"), AB),
    (coded("I A00 A01 II C00 I10") + "III,bug\nD50,ant\n", "bird/owl bird/wren bug/ant fish/carp fish/pike"),
    (coded("01 01-02 01-03 02 02-03 02-04"), AB),
    (coded("05-XX 05Axx 05Cxx 11-XX 11Axx 11Dxx"), AB),
    (coded("C C1 C7 E E2 E5").removeprefix("code,title\n").title(), AB.title()),
    (
        coded("30000000-9 30100000-0 30200000-1 31000000-6 31100000-7 31200000-8") + "09000000-3,ant\n",
        "ant " + AB,
    ),
    (coded("1 1.1.0 1.2.0 2 2.1.0 2.2.0").replace("code,title", "Codice,Titolo"), AB),
    (coded("A A.1 A.2 B B.1 B.2"), AB),
    (coded("03000000-1 03100000-2 03200000-3 09000000-3 09100000-0 09200000-1"), AB),
    (coded("10100000 10101000 10101100 10110000 10111500 10111600"), AB),
    (coded("11-1000 11-1010 11-1020 11-2000 11-2010 11-2020"), AB),
    (
        "code,origin,description\n1,Peru,bird\n11,Peru,owl\n12,Mali,wren\n2,Mali,fish\n21,Peru,carp\n22,Mali,pike\n",
        AB,
    ),
    ("code,title\n01   ,bird\n011  ,owl\n012  ,wren\n02   ,fish\n021  ,carp\n022  ,pike\n", AB),
    (" 1    bird\n 1.1  owl\n 1.2  wren\n10    fish\n10.1  carp\n10.2  pike\n", AB),
    (
        "Key list, 2nd edition\n\n1. -.-  bird\n1. 1.-   owl\n1.12.-   wren\n"
        "2. -.-  fish\n2. 1.-   carp\n2. 2.-   pike\n",
        AB,
    ),
    (
        "code,title,example\n1,bird,\n11,owl,barn\n11,owl,snowy\n12,wren,\n2,fish,\n21,carp,koi\n21,carp,grass\n22,pike,\n",
        AB,
    ),
    ("Seq,Code,Title\n1,11,bird\n2,111,owl\n3,112,wren\n4,21,fish\n5,211,carp\n6,212,pike\n", AB),
    ("Level,Code,Description\n1,A,bird\n2,01,owl\n2,02,wren\n1,B,fish\n2,03,carp\n2,04,pike\n", AB),
    ("id,path,name\n1,/1/,bird\n2,/1/2/,owl\n3,/1/3/,wren\n4,/4/,fish\n5,/4/5/,carp\n6,/4/6/,pike\n", AB),
    (
        "Seq. No.,2022 Code,2022 Title\n"
        "9,11,bird\n10,111,owl\n11,112,wren\n12,21,fish\n13,211,carp\n14,212,pike\n",
        AB,
    ),
    (
        "No.,Code,Title,Note\n"
        "9,11,bird,\n10,111,owl,new\n11,112,wren,\n12,21,fish,\n13,211,carp,\n14,212,pike,\n",
        AB,
    ),
    # One level a row
    ("Level 1,Level 2,Notes\nbird,,\n,owl,night\n,wren,\nfish,,\n,carp,\n,pike,\n", AB),
    ("Section,Topic\nbird,\n,owl\n,wren\nfish,\n,carp\n,pike\n", AB),
    ("rank,name\norder,bird\nfamily,owl\nfamily,wren\norder,fish\nfamily,carp\nfamily,pike\n", AB),
    ("Major,Minor,Title\nA,,bird\n,A-a,owl\n,A-b,wren\nB,,fish\n,B-a,carp\n,B-b,pike\n", AB),
    (
        "status,L1,L2,L3\nnew,animal,bird,owl\nold,,,wren\nnew,,fish,pike\nold,plant,tree,fir\nnew,,,oak\n",
        DEEP,
    ),
    ("L1,L2,L3\nanimal,bird,\n,,owl\n,,wren\n,fish,\n,,pike\nplant,tree,\n,,fir\n,,oak\n", DEEP),
    # Levels joined by keys
    (
        "fine: {owl: bird, wren: bird, pike: fish, fir: tree, oak: tree}\n"
        "top: {bird: animal, fish: animal, tree: plant}",
        DEEP,
    ),
    (
        json.dumps({"classes": ["owl", "wren", "carp", "pike"], "parents": ["bird", "bird", "fish", "fish"]}),
        AB,
    ),
    (json.dumps({"meta": {"by": "us"}, "classes": {"bird": ["owl", "wren"], "fish": ["carp", "pike"]}}), AB),
    (
        json.dumps(
            {
                "groups": [{"id": 1, "name": "bird"}, {"id": 2, "name": "fish"}],
                "kinds": [{"id": n + 1, "name": b, "group_id": n // 2 + 1} for n, (_, b) in enumerate(PAIRS)],
            }
        ),
        AB,
    ),
    ("top: {a: bird, b: fish}\nlow:\n  a: {1: owl, 2: wren}\n  b: {1: carp, 2: pike}\n", AB),
    ("coarse: {0: bird, 1: fish}\nfine: {0: [owl, wren], 1: [carp, pike]}\n", AB),
    # Paths
    (table(None, "{0}___{1}"), AB),
    (table(None, "{0} :: {1}"), AB),
    (table(None, "AB{n}.1\t{0};{1};{2};", TRIPLES), DEEP),
    (table(None, "{0};{1};{2};\t{m}\tgenus", TRIPLES), DEEP),
    (table(None, "- - {0}\n  - {1}"), AB),
    (table(None, "C00{n} - {0};{1}"), AB),
    (table(None, "X:00{n}: {0}::{1}"), AB),
    (table("name,category,stocked", "{1},{0}|{1},{odd}"), AB),
    (table(None, "{0}.{1}"), AB),
    (table("label,category_path", "{n},{0}|{1}"), AB),
    ("Product categories 2024\n" + table(None, "{0} > {1}"), AB),
]
OPEN = [
    ("zone,town,postcode\nbird,owl,01000\nbird,wren,01010\nfish,carp,02000\nfish,pike,02010\n", AB),
    ("name,parent_id\nbird,null\nowl,1\nwren,1\nfish,null\ncarp,4\npike,4\n", AB),
    ("name,parent\nbird,\nowl,0\nwren,0\nfish,\ncarp,3\npike,3\n", AB),
    (table("sci_name,order,family,species_group", "{2},{0},{1},the {1}s", TRIPLES), DEEP),
    (table("group,name,weight\ntext,text,kg", "{0},{1},{m}"), AB),
    (table("group,name\n(required),(unique)", "{0},{1}"), AB),
    (table("Category,Name\nKategorie,Bezeichnung", "{0},{1}"), AB),
    (table("group,name\nThe broad kind of the animal,What it is called in English", "{0},{1}"), AB),
    (table("group,name", "{0},{1}") + "* Names follow the checklist of the society for birds\n", AB),
    (OUTLINE + "\nthat is all\n", AB),
    (
        "group,name,n\nbird,owl,1\nbird,wren,2\nbird,Subtotal,3\nfish,carp,3\nfish,pike,4\nfish,Subtotal,7\n",
        AB,
    ),
    (table("category,subcategory,example", "{0},{1},the {n}", SAMPLES), AB),
    ("subclass,superclass\nbird,life\nfish,life\n" + table(None, "{1},{0}"), AB),
    ("name,parent\nbird,0\nowl,1\nwren,1\nfish,0\ncarp,4\npike,4\n", AB),
    ("id,name,over\n1,bird,0\n2,fish,0\n3,owl,1\n4,wren,1\n5,carp,2\n6,pike,2\n", AB),
    ("bird\towl, wren\nfish\tcarp, pike\n", AB),
    ("L1,L2,L3\nanimal,bird,owl\nanimal,,wren\nanimal,fish,pike\nplant,tree,fir\nplant,,oak\n", DEEP),
    (table("Family,Family Name,Class,Class Name,Commodity Name", "x{g},{0},y{1},{1},{2}", TRIPLES), DEEP),
    (table("category,animal,shot_by", "{0},{1},p{n:02}", SAMPLES), AB),
    (table("category,animal,keeper", "{0},{1},keeper {odd}", PAIRS + PAIRS[::-1]), AB),
    (table("region,category,name", "zone {odd},{0},{1}"), AB),
    (table(None, "{n},{half},{1}"), "0/owl 0/wren 1/carp 1/pike"),
    (table("label,parent_label", "{n},{half}"), "0/0 0/1 1/2 1/3"),
    (table(None, "{0},{1},big {1}"), AB),
    ("bug,ant\n" + table(None, "{0},{1}"), "bug/ant " + AB),
    ("Art,Sorte\n" + table(None, "{0},{1}").title(), AB.title()),
    ("family,species\nbird,owl\n,wren\nfish,carp\n,pike\n", AB),
    ("bird,owl\n,wren\nfish,carp\n,pike\n", AB),
    (table("Domain,area,terms,topic", '{0},{1},"{2}, study, field",{2}', TRIPLES), DEEP),
    (table("group,item,holder", "{0},{1},firm {n}", SAMPLES), AB),
    ("category,subcategory,extra\nbird,owl,\nbird,wren,old\nfish,carp,\nfish,pike,new\nfish,pike,\n", AB),
    ("id,name,group,rank\n1,owl,bird,0\n2,wren,bird,1\n3,carp,fish,1\n4,pike,fish,2\n", AB),
    (
        "Kingdom,Moss,Peat\n" + table(None, "{0},{1},{2}", TRIPLES).title(),
        "Kingdom/Moss/Peat " + DEEP.title(),
    ),
    ("bug,ant\ntree,oak\n\n" + table(None, "{0},{1}"), "bug/ant tree/oak " + AB),
    ("other\nbird\n  owl\n  wren\nfish\n  carp\n  pike\n", "other " + AB),
]
FOREIGN = [
    ("Epoch 1/2\n  loss: 0.80\n  val: 0.23\nEpoch 2/2\n  loss: 0.03\n  val: 0.30\n", "not like names"),
    ("".join(f'10.0.0.1 [01/Mar/2024:10:0{n}:00] "GET /shop/{n}"\n' for n in range(4)), "log"),
    ("9,4,a,b\n" + "".join(f"5.{n},3.{n % 4},1.{n % 3},0.{n % 2}\n" for n in range(1, 10)), "measurements"),
    ("section,name\nI,bird\nII,fish\nIII,bug\nIV,tree\n", "no column groups"),
    ("PREFIX skos: <http://x.test/>\n:owl a skos:Concept ;\n    skos:broader :bird .\n", "Turtle"),
    ("<http://x.test/owl> <http://x.test/broader> <http://x.test/bird> .\n" * 2, "N-Triples"),
    ('{"@context": {}, "@graph": [{"@id": "owl", "broader": "bird"}]}', "JSON-LD"),
    ('<rdf:RDF xmlns:rdf="x">\n  <owl:Class rdf:about="owl"/>\n</rdf:RDF>\n', "XML"),
    ("Prefix(:=<http://x.test/>)\nOntology(<http://x.test/>\n  SubClassOf(:owl :bird)\n)\n", "OWL"),
    (":owl a skos:Concept ;\n    skos:broader :bird .\n", "Turtle"),
    ("isa(owl, bird).\nisa(wren, bird).\n", "Prolog"),
    ("digraph life {\n  bird -> owl;\n  bird -> wren;\n}\n", "Graphviz"),
    ("graph TD\n  bird --> owl\n  bird --> wren\n", "Mermaid"),
    ("INSERT INTO kinds VALUES\n  (1, NULL, 'bird'),\n  (2, 1, 'owl');\n", "SQL"),
    ('[bird]\nkinds = ["owl", "wren"]\n\n[fish]\nkinds = ["carp"]\n', "TOML"),
    ('TREE = {\n    "bird": ["owl", "wren"],\n    "fish": ["carp"],\n}\n', "source code"),
    ("life {\n  bird {\n    owl\n    wren\n  }\n}\n", "source code"),
]


def has_paths(taxonomy, expected):
    return sorted(lineages(taxonomy)) == sorted(expected.split())


@pytest.mark.parametrize(("text", "expected"), ORDINARY)
def test_an_ordinary_file_needs_no_options(read, text, expected):
    assert sorted(lineages(read(text))) == expected.split()


@pytest.mark.parametrize(("text", "expected"), OPEN)
def test_an_open_file_is_refused_with_its_reading_on_offer(read, text, expected):
    with pytest.raises(TaxonomyError) as refusal:
        read(text)
    assert any(has_paths(read(text, **options), expected) for options in offered(refusal.value))


@pytest.mark.parametrize(("text", "name"), FOREIGN)
def test_a_format_that_is_not_read_is_named(read, text, name):
    with pytest.raises(TaxonomyError, match=name):
        read(text)
