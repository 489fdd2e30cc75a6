"""Small frames for the layer's tests."""

import haframe_fast as hf

WIDTH = 6
PATHS = ["animal > mammal > cat", "animal > mammal > dog", "animal > bird > owl", "animal > bird > hen"]
PATHS += ["plant > tree > oak", "plant > tree > fir", "plant > fern"]
CLASSES = len(PATHS)
FRAMES = {"tree": {}, "eigen": {"method": "eigen"}, "wide": {"method": "eigen", "dim": 30}}


def frame_of(paths=PATHS, gamma=2.0, **settings):
    return hf.build_frame(hf.Taxonomy.from_paths(paths), gamma=gamma, **settings)
