"""Third-party files, read as they are."""

import pytest
import torch

import haframe_fast as hf
from tests.support import assert_official, assert_within_contract, loss_and_grad, official_values, shared_file

pytestmark = pytest.mark.filterwarnings("error::haframe_fast.TaxonomyWarning")
LEAVES = {
    "cifar100.csv": 100,
    "inaturalist19_isa.txt": 1010,
    "tiered_imagenet_isa.txt": 608,
    "inat21.csv": 10_000,
    "nabirds_hierarchy.txt": 555,
    "wordnet.parent-child.txt": 57_708,
    "google_with_ids.en-US.txt": 4719,
    "gg_13_8_97_otu_taxonomy.txt.gz": 3170,
    "wol_ncbi_ranks.tsv.xz": 9105,
    "ebird_2024_taxonomy.csv": 11_145,
    "inat2018_categories.json": 8142,
    "shopify_en.json": 8251,
    "openimages_bbox_labels_600_hierarchy.json": 525,
    "hp.obo.gz": 13_206,
    "speciesnet_taxonomy_release.txt.gz": 3493,
    "wol_nodes.dmp": 9688,
    "greengenes2011.nwk.gz": 408_135,
}
SEVERAL_PARENTS = {"wordnet.parent-child.txt": "1,416", "openimages_bbox_labels_600_hierarchy.json": "45"}
SEVERAL_PARENTS["hp.obo.gz"] = "3,200"  # of 3,627: the first parents of the classes do not lead to the others
LARGE = {"greengenes2011.nwk.gz", "gg_13_8_97_otu_taxonomy.txt.gz", "wordnet.parent-child.txt"}


def read(name, **options):
    return hf.Taxonomy.read(shared_file(f"taxonomies/{name}"), **options)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in LARGE)) for n in LEAVES])
def test_leaf_counts_and_the_loss(name):
    taxonomy = read(name)
    assert len(set(taxonomy.classes)) == taxonomy.num_classes == LEAVES[name]
    frame = hf.build_frame(taxonomy, gamma=3.0)
    features, labels = torch.randn(3, frame.dim), torch.randint(frame.num_classes, (3,))
    actual = loss_and_grad(lambda x: hf.fixed_frame_loss(x, labels, frame), features)
    expected = loss_and_grad(
        lambda x: hf.fixed_frame_loss(x, labels, frame, backend="reference"), features.double()
    )
    for pair in zip(actual, expected):
        assert_within_contract(*pair, torch.float32)


@pytest.mark.parametrize("name", SEVERAL_PARENTS)
def test_several_parents(name):
    with pytest.raises(hf.TaxonomyError, match=f"{SEVERAL_PARENTS[name]} nodes have several parents"):
        read(name, multiple_parents="error")
    assert read(name, multiple_parents="first").num_classes == LEAVES[name]


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("ebird_2024_taxonomy.csv", "ebird_order,ebird_family,genus,scientific_name"),
        ("inat2018_categories.json", "kingdom,phylum,class,order,family,genus,name"),
        ("wol_ncbi_ranks.tsv.xz", "kingdom,phylum,class,order,family,genus,species"),
    ],
)
def test_the_ranks_are_worked_out(name, ranks):
    assert read(name).tree.names == read(name, ranks=ranks.split(",")).tree.names


def test_ids_are_the_labels_of_inaturalist_2018():
    classes = read("inat2018_categories.json", missing="").classes
    assert classes[:2] == ["Hermodice carunculata", "Phragmatopoma californica"]


def test_inaturalist_2018_has_na_for_unknown_orders():
    assert "NA" not in read("inat2018_categories.json").tree.names
    assert "NA" in read("inat2018_categories.json", missing="").tree.names


@pytest.mark.parametrize(
    "name", ["cifar100", "fgvc_aircraft", "inat2019", pytest.param("tiered_imagenet", marks=pytest.mark.slow)]
)
def test_the_authors_values(name):
    values = official_values(name)
    classes = read("tiered_imagenet_isa.txt").classes if name == "tiered_imagenet" else None
    taxonomy = hf.Taxonomy.read(shared_file(values["file"]), classes=classes)
    assert_official(hf.build_frame(taxonomy, gamma=values["gamma"], dtype=torch.float64), values)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("official/fgvc_aircraft_tree.pkl", "official/fgvc_aircraft_original_distances.pkl.xz"),
        ("official/tiered_imagenet_tree.pkl", "taxonomies/tiered_imagenet_isa.txt"),
    ],
)
def test_two_files_of_one_tree_agree(first, second):
    a, b = (hf.Taxonomy.read(shared_file(name)) for name in (first, second))
    assert a.classes == b.classes
    assert a.distance_matrix().equal(b.distance_matrix())


@pytest.mark.slow
def test_distances_that_list_inner_nodes_are_pointed_out():
    with pytest.raises(hf.TaxonomyError, match="inner nodes.*classes="):
        hf.Taxonomy.read(shared_file("official/tiered_imagenet_ilsvrc_distances.pkl.xz"))
