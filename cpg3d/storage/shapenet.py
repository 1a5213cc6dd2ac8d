"""ShapeNet's identifiers of classes and shapes."""

import re
from collections.abc import Collection

SYNSETS = {
    "02691156": "aeroplane",
    "02828884": "bench",
    "02933112": "cabinet",
    "02958343": "car",
    "03001627": "chair",
    "03211117": "display",
    "03636649": "lamp",
    "03691459": "speaker",
    "04090263": "rifle",
    "04256520": "sofa",
    "04379243": "table",
    "04401088": "telephone",
    "04530566": "watercraft",
}
"""The class name of each synset id."""
SYNSET_IDS = {class_name: synset_id for synset_id, class_name in SYNSETS.items()}
MODEL_ID = re.compile("[0-9a-f]{24,32}")


def resolve_class_name(name: str, classes: Collection[str]) -> str:
    """Return the member of `classes` that `name` denotes as a synset id or a class name, or else `name` unchanged."""
    for candidate in (name, SYNSETS.get(name), SYNSET_IDS.get(name)):
        if candidate and candidate in classes:
            return candidate
    return name


def get_global_id(kind: str, shape_id: str, source_name: str | None = None) -> str | None:
    """Return the id that identifies a shape across classes and datasets. The name of a user's file does not.

    A ShapeNet id stays global if it is stored as `source_name/ID`.
    """
    input_id = shape_id.removeprefix(f"{source_name}/") if source_name else shape_id
    if MODEL_ID.fullmatch(input_id):
        return input_id
    return None if kind in ("meshes", "voxels") else shape_id
