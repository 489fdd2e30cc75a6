"""The demo's taxonomy, and features generated from it."""

from __future__ import annotations

import torch

from ..taxonomy import Taxonomy
from ..training.examples import Examples

GROUPS = {
    "animal/mammal/cat": "lion tiger leopard cheetah lynx",
    "animal/mammal/dog": "wolf fox jackal coyote dingo",
    "animal/mammal/rodent": "mouse squirrel beaver hamster porcupine",
    "animal/mammal/whale": "orca narwhal humpback beluga",
    "animal/bird/bird of prey": "eagle falcon hawk vulture owl",
    "animal/bird/songbird": "sparrow finch wren lark nightingale",
    "animal/bird/waterfowl": "duck goose swan",
    "animal/insect/beetle": "ladybird weevil firefly scarab",
    "animal/insect/butterfly": "monarch swallowtail fritillary",
    "plant/tree/conifer": "pine spruce fir cedar larch",
    "plant/tree/broadleaf": "oak maple birch beech willow",
    "plant/crop/cereal": "wheat barley rice maize rye",
    "plant/crop/legume": "pea lentil chickpea soybean",
    "plant/flower/bulb": "tulip daffodil hyacinth snowdrop",
    "plant/flower/composite": "sunflower dandelion aster marigold",
    "object/vehicle/road vehicle": "car bus truck motorcycle bicycle",
    "object/vehicle/boat": "canoe ferry yacht trawler",
    "object/vehicle/aircraft": "glider helicopter airliner airship",
    "object/instrument/strings": "violin cello guitar harp banjo",
    "object/instrument/brass": "trumpet trombone tuba bugle",
    "object/instrument/woodwind": "flute oboe clarinet bassoon",
    "object/tool/hand tool": "hammer chisel wrench pliers",
    "object/tool/garden tool": "spade rake hoe trowel",
}
KINDS = 20  # classes under each name, such as "wolf 7"
WIDTH = 128
NOISE = 2.0


def demo_taxonomy() -> Taxonomy:
    return Taxonomy.from_paths(
        [*path.split("/"), name, f"{name} {kind}"]
        for path, names in GROUPS.items()
        for name in names.split()
        for kind in range(1, KINDS + 1)
    )


def generated_examples(taxonomy: Taxonomy, *sizes: int) -> list[Examples]:
    """Noisy rows around the centres of random classes. A node's centre is a step from its parent's."""
    generator, tree = torch.Generator().manual_seed(0), taxonomy.tree
    centers = torch.randn(tree.num_nodes, WIDTH, generator=generator)
    for node, parent in enumerate(tree.parents[1:], 1):
        centers[node] += centers[parent]
    centers = centers[tree.class_nodes]
    labels = [torch.randint(taxonomy.num_classes, (size,), generator=generator) for size in sizes]
    return [
        Examples(centers[each] + NOISE * torch.randn(len(each), WIDTH, generator=generator), each)
        for each in labels
    ]
