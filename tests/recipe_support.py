"""Small inputs for the tests of recipes and of `shard add`."""

import json

import numpy as np
import trimesh
import yaml
from support import run_shard, write_r2n2

from cpg3d.storage.reader import DatasetReader

CHAIR_SYNSET = "03001627"


def generate_grid(seed):
    """Grids of different seeds have an IoU of about 1/3."""
    return np.random.default_rng(seed).random((32, 32, 32)) < 0.5


def write_grid_source(root, splits, view_count=1):
    """Write `{split: {id: grid seed}}` in 3D-R2N2's layout, and return the source's settings."""
    for seeds in splits.values():
        for shape_id, seed in seeds.items():
            write_r2n2(root, CHAIR_SYNSET, shape_id, generate_grid(seed), views=view_count)
    if None in splits:
        return {"source": "r2n2", "root": str(root)}
    taxonomy = {"taxonomy_id": CHAIR_SYNSET, "taxonomy_name": "chair"} | {key: list(ids) for key, ids in splits.items()}
    (root / "split.json").write_text(json.dumps([taxonomy]))
    return {"source": "r2n2", "root": str(root), "split": str(root / "split.json")}


def write_box_source(root, heights_by_name):
    """Write a box for each `CLASS/SPLIT/ID`, and return the source's settings."""
    for name, height in heights_by_name.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        trimesh.creation.box((1, height, 0.6)).export(root / f"{name}.obj")
    return {"source": "meshes", "root": str(root), "views": 2, "check_axes": False}


def convert_recipe(output_directory, *overrides, **settings):
    recipe_path = output_directory.with_suffix(".yaml")
    shared_settings = {"out": str(output_directory), "priors": False, "workers": 1, "resolutions": [32]}
    recipe_path.write_text(yaml.safe_dump(shared_settings | settings, sort_keys=False))
    run_shard("--config", recipe_path, *overrides)
    return DatasetReader(output_directory)


def get_splits(dataset):
    return dict(zip(dataset.ids, dataset.splits.tolist(), strict=True))


def read_views(dataset, shape_id):
    return dataset.read_images(dataset.get_shape_views(np.array([dataset.ids.index(shape_id)])))
