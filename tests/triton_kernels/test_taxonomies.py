"""The kernels on real trees, and on generated ones of extreme shape."""

import pytest
import torch

import haframe_fast as hf
from haframe_fast import synthetic
from tests.contract.cases import GPU
from tests.support import (
    assert_official,
    compare_products_with_reference,
    compare_with_reference,
    official_values,
    shared_file,
)
from tests.triton_kernels.batches import batch


def compare(
    taxonomy, gamma, rows=4, kinds=((torch.float32, False), (torch.float32, True), (torch.float16, False))
):
    frame = hf.build_frame(taxonomy, gamma=gamma, device=GPU)
    for dtype, soft in kinds:
        compare_with_reference("triton", frame, *batch(frame, rows, dtype, soft))
    compare_products_with_reference("triton", frame, batch(frame, rows)[0])


@pytest.mark.parametrize(
    ("name", "gamma"),
    [
        ("inat21.csv", 5.0),
        pytest.param("tiered_imagenet_isa.txt", 3.0, marks=pytest.mark.slow),
        pytest.param("inaturalist19_isa.txt", 5.0, marks=pytest.mark.slow),
        pytest.param("wol_nodes.dmp", 3.0, marks=pytest.mark.slow),
    ],
)
def test_real_taxonomies(name, gamma):
    compare(hf.Taxonomy.read(shared_file(f"taxonomies/{name}")), gamma)


@pytest.mark.slow
def test_a_real_taxonomy_that_is_deep_and_far_larger_than_a_block(monkeypatch):
    if GPU == "cpu":  # four tiles, where a GPU has fifty: the interpreter takes them one by one
        monkeypatch.setattr("haframe_fast.kernels.tree_layout.SHORTEST_TILE", 2**17)
    taxonomy = hf.Taxonomy.read(shared_file("taxonomies/greengenes2011.nwk.gz"))
    assert taxonomy.num_classes > 400_000
    assert taxonomy.tree.depths.max() > 2000
    compare(taxonomy, 3.0, rows=2, kinds=[(torch.float32, False)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "taxonomy",
    [
        lambda: synthetic.chain_taxonomy(3000),
        lambda: synthetic.flat_taxonomy(5000),
        lambda: synthetic.ranked_taxonomy(33000),
    ],
    ids=["chain", "flat", "in-tiles"],
)
def test_extreme_shapes(taxonomy):
    compare(taxonomy(), 3.0, rows=2, kinds=[(torch.float32, False), (torch.float16, True)])


@pytest.mark.parametrize("method", ["tree", "eigen"])
def test_the_authors_values(method):
    values = official_values("cifar100")
    taxonomy = hf.Taxonomy.read(shared_file("taxonomies/cifar100.csv"))
    frame = hf.build_frame(taxonomy, gamma=values["gamma"], method=method, device=GPU)
    assert_official(frame, values, 1e-5, backend="triton")
