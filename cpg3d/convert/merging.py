"""Merge sources, each of which was assigned as if it were converted alone, into the shapes of one dataset."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cpg3d.convert.assignment import CLUSTER_PREFIX, AssignedShape, Rejection, compute_shape_order, read_prior_grids
from cpg3d.convert.compositing import SceneCompositor
from cpg3d.geometry.duplicates import DuplicateFinder, group_duplicates
from cpg3d.storage.manifest import SPLITS, SourceRecord
from cpg3d.storage.shapenet import get_global_id


@dataclass(frozen=True)
class AssignedSource:
    """A source's shapes with the splits, classes, ids and order that they have if it is converted alone."""

    record: SourceRecord
    """Sources with equal names become one entry of `Manifest.sources`, which is the last one's record."""
    shapes: list[AssignedShape]
    rejections: list[Rejection]
    class_renames: Mapping[str, str] = field(default_factory=dict)
    scene_seed: int | None = None
    """The seed of the scenes that its views are composited into. None if the views are stored as staged."""
    is_stored: bool = False
    """Whether the shapes are those of an existing dataset, which keep their splits."""


class SceneInput(NamedTuple):
    """What determines the scenes of a shape. The other sources have no effect on it."""

    compositor: SceneCompositor
    shape: AssignedShape
    """The shape as it is in its `AssignedSource`."""


class MergedShapes(NamedTuple):
    sources: list[SourceRecord]
    shapes: list[AssignedShape]
    """In the dataset's order."""
    scene_inputs: list[SceneInput | None]
    """For each of `shapes`."""
    rejections: list[Rejection]


def merge_sources(sources: list[AssignedSource], seed: int) -> MergedShapes:
    """Return the dataset of `sources`, in which no val or test shape has a near-duplicate of another source in train.

    `seed` shuffles the training shapes.
    """
    records = {source.record.name: source.record for source in sources}
    shapes = _name_shapes(sources, list(records))
    rejections = [rejection for source in sources for rejection in source.rejections]
    removal_causes: dict[int, str] = {}
    if len(sources) > 1:
        shapes, removal_causes = _resolve_duplicates(shapes, sources)
    for index, cause in removal_causes.items():
        rejections.append(Rejection(shapes[index].split, shapes[index].category, shapes[index].id, cause))

    is_train = [shape.split == "train" and index not in removal_causes for index, shape in enumerate(shapes)]
    scene_inputs: list[SceneInput | None] = []
    for source in sources:
        start = len(scene_inputs)
        scene_inputs += _build_scene_inputs(source, is_train[start : start + len(source.shapes)])

    kept_indices = [index for index in range(len(shapes)) if index not in removal_causes]
    order = [kept_indices[index] for index in compute_shape_order([shapes[index] for index in kept_indices], seed)]
    return MergedShapes(
        sources=list(records.values()),
        shapes=[shapes[index] for index in order],
        scene_inputs=[scene_inputs[index] for index in order],
        rejections=rejections,
    )


def _name_shapes(sources: list[AssignedSource], source_names: list[str]) -> list[AssignedShape]:
    """Return the shapes of all `sources`, in order, with their final classes, ids and source indices.

    An id that an earlier source has becomes `SOURCE/ID`. One that renaming puts twice in a class becomes `OLD/ID`.
    """
    shapes: list[AssignedShape] = []
    for source in sources:
        source_name = source.record.name
        source_index = source_names.index(source_name)
        earlier_shapes = [] if source.is_stored else shapes
        earlier_ids = {shape.id for shape in earlier_shapes}
        earlier_classes = {shape.category for shape in earlier_shapes}
        used_names = set()
        for shape in source.shapes:
            category = source.class_renames.get(shape.category, shape.category)
            # The clusters of two sources are unrelated.
            if category.startswith(CLUSTER_PREFIX) and category in earlier_classes:
                category = f"{source_name} {category}"
            shape_id = shape.id
            while shape_id in earlier_ids or (source.class_renames and (category, shape_id) in used_names):
                prefix = source_name if shape_id in earlier_ids else shape.category
                shape_id = f"{prefix}/{shape_id}"
            used_names.add((category, shape_id))
            shapes.append(shape._replace(category=category, id=shape_id, source_index=source_index))
    return shapes


def _resolve_duplicates(
    shapes: list[AssignedShape], sources: list[AssignedSource]
) -> tuple[list[AssignedShape], dict[int, str]]:
    """Group near-duplicates across `sources`. Return the updated shapes, and a cause for each index to remove."""
    shape_sources = [source for source in sources for _ in source.shapes]
    global_ids = [
        get_global_id(source.record.kind, shape.id, source.record.name)
        for shape, source in zip(shapes, shape_sources, strict=True)
    ]
    grids = read_prior_grids(shapes)
    groups = defaultdict(list)
    for index, group in enumerate(group_duplicates(global_ids, grids).tolist()):
        groups[group].append(index)

    # Indices in `sources`. They differ between the stored shapes of a source and those that are being added to it.
    origins = np.repeat(np.arange(len(sources)), [len(source.shapes) for source in sources])
    is_stored = np.array([source.is_stored for source in shape_sources])
    shapes = list(shapes)
    removal_causes = {}
    for group, members in groups.items():
        for index in members:
            shapes[index] = shapes[index]._replace(duplicate_group=group)
        if len(set(origins[members])) == 1:
            continue
        explicit_splits = [shapes[index].split for index in members if shapes[index].is_split_explicit]
        group_split = max(explicit_splits or [shapes[index].split for index in members], key=SPLITS.index)
        for index in members:
            if not shapes[index].is_split_explicit:
                shapes[index] = shapes[index]._replace(split=group_split)

        # Explicit splits can still conflict. Only direct near-duplicates are removed, not the rest of a chain.
        held_out = np.array([index for index in members if shapes[index].split != "train"], int)
        if not len(held_out):
            continue
        finder = DuplicateFinder([global_ids[index] or "" for index in held_out], grids[held_out])
        for index in members:
            if shapes[index].split != "train":
                continue
            for other in held_out[finder.find_duplicates(global_ids[index], grids[index])].tolist():
                if is_stored[index] and is_stored[other]:
                    continue
                # A split that the source itself specifies is kept. One that was just changed must not leak.
                if origins[index] == origins[other] and shapes[other].is_split_explicit:
                    continue
                removed, kept = (other, index) if is_stored[index] else (index, other)
                removal_causes[removed] = (
                    f"{shapes[removed].id} is a near-duplicate of the {shapes[kept].split} shape {shapes[kept].id} "
                    f"of source {shape_sources[kept].record.name}"
                )
    return shapes, removal_causes


def _build_scene_inputs(source: AssignedSource, is_train: list[bool]) -> list[SceneInput | None]:
    """Return a SceneInput for each of the source's shapes. `is_train` says which are in the dataset's train split.

    A shape that merging took out of train must not be a prop. Another takes its position in the list of props, which
    changes only the views that would have shown it.
    """
    if source.scene_seed is None:
        return [None] * len(source.shapes)
    substitutes = {shape.category: shape for shape, is_kept in zip(source.shapes, is_train, strict=True) if is_kept}
    prop_shapes = []
    for shape, is_kept in zip(source.shapes, is_train, strict=True):
        if shape.split != "train" or is_kept:
            prop_shapes.append(shape)
        elif substitute := substitutes.get(shape.category):
            prop_shapes.append(shape._replace(staged=substitute.staged))
    compositor = SceneCompositor(prop_shapes, source.scene_seed)
    return [SceneInput(compositor, shape) for shape in source.shapes]
