"""The terms of use that a model inherits from its training data."""

from cpg3d.storage.reader import DatasetReader
from cpg3d.storage.shapenet import MODEL_ID, SYNSET_IDS, SYNSETS

SHAPENET_TERMS = "ShapeNet: non-commercial research and education only (https://shapenet.org/terms)"


def get_data_terms(dataset: DatasetReader) -> list[str]:
    """Return the terms that the dataset's recipe states, and ShapeNet's if any of its shapes is from ShapeNet."""
    terms = list(dataset.licences)
    if any(is_shapenet_shape(dataset, shape) for shape in range(len(dataset.ids))):
        terms.append(SHAPENET_TERMS)
    return terms


def is_shapenet_shape(dataset: DatasetReader, shape: int) -> bool:
    """Other mesh collections also have hexadecimal ids, so a mesh must be in one of ShapeNet's classes as well."""
    (global_id,) = dataset.get_global_ids([shape])
    if not global_id or not MODEL_ID.match(global_id):
        return False
    if dataset.get_source_kind(shape) != "meshes":
        return True
    category = dataset.get_category(shape)
    return category in SYNSETS or category in SYNSET_IDS or (len(category) == 8 and category.isdecimal())
