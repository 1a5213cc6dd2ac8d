"""Published benchmark results, and detection of the benchmark that an evaluation reproduces."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cpg3d.storage.reader import CLEAR_CHAIRS_TAG, DatasetReader

SHAPENET_TEST_HASH = "7ab95f36b4275bfa"
"""`hash_names` of the 8,770 test ids in Pix2Vox's ShapeNet.json."""
PIX3D_CLEAR_CHAIR_COUNT = 2894
OGN_TEST_SHAPE_COUNT = 1497
OGN_VIEWS_PER_SHAPE = 24
ORACLE_NOTE = (
    "Our Oracle NN is the shape with the highest IoU. The CPG3D paper's (0.458 in its Table VIII) searches with its "
    "shape encoder, and is another baseline."
)


class PublishedResults(NamedTuple):
    """The fields are the keys of `published` in the JSON result."""

    benchmark: str
    note: str
    figures: dict[str, tuple[float, float]]
    """Each method's (IoU, F-score@1%)."""


SHAPENET_RESULTS = PublishedResults(
    benchmark="ShapeNet-13",
    note="CPG3D's IoU is the mean of class means (0.752 by sample); Pix2Vox++'s is by sample, at its best threshold.",
    figures={
        "Pix2Vox++": (0.670, 0.436),
        "LRGT": (0.696, 0.446),
        "R3Davit": (0.711, 0.464),
        "Mem3D": (0.729, 0.517),
        "CPG3D": (0.743, 0.524),
    },
)
PIX3D_RESULTS = PublishedResults(
    benchmark="Pix3D",
    note=f"Compare with the subset '{CLEAR_CHAIRS_TAG}'.",
    figures={"Pix2Vox++": (0.288, 0.068), "Mem3D": (0.387, 0.143), "CPG3D": (0.391, 0.152)},
)
OGN_FIGURES_BY_RESOLUTION = {
    64: {"OGN": (0.771, 0.361), "Matryoshka": (0.784, 0.380), "Pix2Vox++": (0.803, 0.418), "CPG3D": (0.839, 0.455)},
    128: {"OGN": (0.782, 0.390), "Matryoshka": (0.794, 0.426), "Pix2Vox++": (0.826, 0.475), "CPG3D": (0.860, 0.521)},
}


def hash_names(names: Iterable[str]) -> str:
    """Return a short hash of `names` that does not depend on their order."""
    return hashlib.sha256("\n".join(sorted(names)).encode(errors="surrogateescape")).hexdigest()[:16]


def find_published_results(
    dataset: DatasetReader, view_indices: np.ndarray, resolution: int
) -> PublishedResults | None:
    """Return a benchmark's results if `view_indices` are exactly its test samples, evaluated at its `resolution`.

    Views that cpg3d rendered are no benchmark's samples, even if their shapes are.
    """
    shape_ids = [dataset.ids[shape_index] for shape_index in dataset.view_shapes[view_indices]]
    source = dataset.manifest.source
    if source == "r2n2" and resolution == 32 and hash_names(shape_ids) == SHAPENET_TEST_HASH:
        return SHAPENET_RESULTS
    if source == "pix3d" and resolution == 32:
        clear_chair_count = sum(CLEAR_CHAIRS_TAG in dataset.tags[view_index] for view_index in view_indices)
        if clear_chair_count == PIX3D_CLEAR_CHAIR_COUNT:
            return PIX3D_RESULTS
    if source == "ogn" and resolution in OGN_FIGURES_BY_RESOLUTION:
        has_all_shapes = len(set(shape_ids)) == OGN_TEST_SHAPE_COUNT
        has_all_views = len(shape_ids) == OGN_TEST_SHAPE_COUNT * OGN_VIEWS_PER_SHAPE
        if has_all_shapes and has_all_views:
            return PublishedResults(
                benchmark="OGN ShapeNet-Cars",
                note="From the CPG3D paper's Table IV.",
                figures=OGN_FIGURES_BY_RESOLUTION[resolution],
            )
    return None
