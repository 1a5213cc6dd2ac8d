"""Geometric evidence for the up axis and the front of a class of shapes.

Each of the 24 `ALL_AXES` is a hypothesis, and three tests reject hypotheses: similarity to upright reference shapes,
mirror symmetry, and the support plane. In a test each shape votes, and only a large fraction of the votes rejects.
Grids are boolean, (32, 32, 32), and in the coordinates of the mesh files unless they are references.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.convert.axes import ALL_AXES, DEFAULT_AXES, Z_UP_AXES, Axes
from cpg3d.convert.sources.synthetic import FURNITURE_GENERATORS, generate_monitor
from cpg3d.geometry.camera import rotate_grid
from cpg3d.geometry.grids import compute_iou_from_counts, find_bounding_box
from cpg3d.geometry.mesh import Mesh
from cpg3d.geometry.voxelize import voxelize_mesh

MIN_VOTE_COUNT = 5
"""Fewer distinct shapes than this reject nothing."""
MIN_VOTE_FRACTION = 0.6
"""The fraction of a class's shapes whose votes reject a hypothesis."""
MIN_UNOPPOSED_VOTE_FRACTION = 0.4
"""Replaces `MIN_VOTE_FRACTION` in the reference test if almost no shape votes the other way, as in a mixed class."""
MIN_UNOPPOSED_VOTE_RATIO = 8
"""The ratio of votes to opposing votes from which they count as unopposed."""

DESCRIPTOR_RESOLUTION = 10
DESCRIPTOR_BLUR = 0.6
"""The standard deviation of the Gaussian filter, in cells of the descriptor."""
EXTENT_WEIGHT = 0.15
"""The similarity that two shapes lose for each unit of squared distance between their log extents."""
REFERENCES_PER_CLASS = 24
DISTINCTIVE_CLASSES = ("chair", "sofa", "table")
"""The procedural classes that other objects do not resemble in any rotation. A door resembles a rotated bed."""
MIN_SIMILARITY = 0.55
"""The similarity to a distinctive reference that a shape needs in order to vote."""
MIN_SIMILARITY_MARGIN = 0.12

MAX_MIRROR_ERROR = 0.1
"""One minus the IoU with its mirror image, up to which a shape is symmetric."""
MIN_MIRROR_MARGIN = 0.08
MIN_MIRROR_VOTE_FRACTION = 0.65
MIN_MIRROR_VOTE_RATIO = 3
"""The ratio of votes to opposing votes from which a class prefers a mirror plane, without rejecting the other."""

MIN_SUPPORT_FRACTION = 0.3
"""The fraction of its footprint that the lowest layer of a standing shape spans."""
MIN_SUPPORT_RATIO = 2.5
MIN_SUPPORT_WIDTH = 0.2
"""The narrower extent of a standing shape's lowest layer, as a fraction of its height."""

CONVENTIONAL_UP_AXES = (DEFAULT_AXES.up, Z_UP_AXES.up)
ROTATIONS = np.stack([axes.rotation for axes in ALL_AXES])
"""(24, 3, 3)."""
MIRROR_AXIS_INDICES = np.abs(ROTATIONS[:, 2]).argmax(axis=1)
"""(24,): for each hypothesis, the axis of the file that mirroring negates."""


class Descriptors(NamedTuple):
    """Low-resolution descriptions of n shapes."""

    volumes: np.ndarray
    """(n, D, D, D): the blurred occupancy of each bounding box, with zero mean and a norm below 1."""
    log_extents: np.ndarray
    """(n, 3)."""

    @classmethod
    def from_grids(cls, grids: Sequence[np.ndarray]) -> Self:
        cropped_grids = [grid[find_bounding_box(grid)] for grid in grids]
        volumes = np.stack([_compute_volume_descriptor(grid) for grid in cropped_grids])
        return cls(volumes, np.log([grid.shape for grid in cropped_grids]))

    def compute_similarities(self, references: "Descriptors") -> np.ndarray:
        """Return each shape's similarity to its nearest reference under each hypothesis, (n, 24). It is below 1."""
        reference_vectors = references.volumes.reshape(len(references.volumes), -1)
        columns = []
        for rotation in ROTATIONS:
            vectors = np.stack([rotate_grid(volume, rotation).ravel() for volume in self.volumes])
            log_extents = self.log_extents @ np.abs(rotation).T
            extent_distances = np.square(log_extents[:, None] - references.log_extents).sum(axis=2)
            columns.append((vectors @ reference_vectors.T - EXTENT_WEIGHT * extent_distances).max(axis=1))
        return np.stack(columns, axis=1)


class References(NamedTuple):
    """Shapes in world space."""

    distinctive: Descriptors
    """A shape that resembles one of these under another hypothesis votes for that hypothesis."""
    plausible: Descriptors
    """A shape that resembles one of these under a hypothesis does not vote against it."""

    @classmethod
    def from_grids(cls, same_class_grids: Sequence[np.ndarray] = (), other_grids: Sequence[np.ndarray] = ()) -> Self:
        """Return procedural furniture, and the grids of a bank that have the shapes' class and other classes."""
        distinctive, plausible = _build_procedural_references()
        distinctive = _append_grids(distinctive, same_class_grids)
        plausible = _append_grids(plausible, [*same_class_grids, *other_grids])
        return cls(distinctive, plausible)


class ClassEvidence(NamedTuple):
    """The results of the tests on n shapes of one class. Each axis of length 24 follows `ALL_AXES`."""

    reference_votes: np.ndarray
    """(n, 24, 24) booleans: whether a shape votes against the first hypothesis, and for the second."""
    reference_quorums: np.ndarray
    """(24, 24) booleans: whether those votes reject the first hypothesis in favour of the second."""
    mirror_votes: np.ndarray
    """(n, 24, 24) booleans: whether a shape is symmetric under the second hypothesis, and not under the first."""
    rejected_by_support: np.ndarray
    """(24,) booleans."""
    similarities: np.ndarray
    """(24,): the mean similarity to the nearest reference."""


def collect_evidence(grids: Sequence[np.ndarray], references: References) -> ClassEvidence:
    """Run the three tests on the distinct, non-empty `grids` of one class."""
    descriptors = Descriptors.from_grids(grids)
    distinctive = descriptors.compute_similarities(references.distinctive)
    plausible = descriptors.compute_similarities(references.plausible)
    vote_thresholds = np.maximum(plausible + MIN_SIMILARITY_MARGIN, MIN_SIMILARITY)
    votes = distinctive[:, None, :] >= vote_thresholds[:, :, None]
    vote_counts = votes.sum(axis=0)
    is_unopposed = vote_counts >= MIN_UNOPPOSED_VOTE_RATIO * vote_counts.T
    min_fractions = np.where(is_unopposed, MIN_UNOPPOSED_VOTE_FRACTION, MIN_VOTE_FRACTION)
    return ClassEvidence(
        reference_votes=votes,
        reference_quorums=_has_quorum(votes, min_fractions),
        mirror_votes=_compute_mirror_votes(grids),
        rejected_by_support=_reject_by_support(grids),
        similarities=plausible.mean(axis=0),
    )


def find_rejected_axes(evidence_by_class: Mapping[str, ClassEvidence]) -> dict[str, np.ndarray]:
    """Return each class's rejected hypotheses, (24,) booleans. If its tests contradict each other, there are none.

    The support test counts only if most classes agree, since one class may hang on a wall.
    """
    support_fractions = np.mean([evidence.rejected_by_support for evidence in evidence_by_class.values()], axis=0)
    rejected_by_class = {}
    for class_name, evidence in evidence_by_class.items():
        rejected = evidence.reference_quorums.any(axis=1)
        rejected |= _has_quorum(evidence.mirror_votes, MIN_MIRROR_VOTE_FRACTION).any(axis=1)
        rejected |= evidence.rejected_by_support & (support_fractions > 0.5)
        rejected_by_class[class_name] = np.zeros_like(rejected) if rejected.all() else rejected
    return rejected_by_class


def choose_axes(
    given_axes: Mapping[str, Axes],
    evidence_by_class: Mapping[str, ClassEvidence],
    rejected_by_class: Mapping[str, np.ndarray],
) -> dict[str, Axes]:
    """Return, for each class, the most likely axes that it does not reject.

    Classes that were given the same axes probably have one source, so they follow each other where they can.
    """
    chosen_axes = {}
    for axes in dict.fromkeys(given_axes.values()):
        group = {name: evidence_by_class[name] for name in given_axes if given_axes[name] == axes}
        candidate_masks = {name: _mask_candidates(axes, group[name], rejected_by_class[name]) for name in group}
        ranking = _rank_hypotheses(axes, list(group.values()), list(candidate_masks.values()))
        common_up = ALL_AXES[ranking[0]].up
        ranking.sort(key=lambda index: ALL_AXES[index].up != common_up)
        rankings = {name: [index for index in ranking if mask[index]] for name, mask in candidate_masks.items()}
        # If classes are known to differ, weaker evidence assigns each of the others to one of their conventions.
        conventions = {indices[0] for indices in rankings.values()}
        for name, indices in rankings.items():
            preferred = (
                index
                for index in indices
                if index in conventions and _is_more_symmetric(group[name], indices[0], index)
            )
            chosen_axes[name] = ALL_AXES[next(preferred, indices[0])]
    return chosen_axes


def _mask_candidates(given: Axes, evidence: ClassEvidence, rejected: np.ndarray) -> np.ndarray:
    """Return the hypotheses that are not `rejected`, (24,), and fit about as well as those that defeated `given`."""
    winners = evidence.reference_quorums[ALL_AXES.index(given)] & ~rejected
    # A stand on a wide base resembles an inverted table, so an unusual up axis does not displace a conventional one.
    winners &= [axes.up in CONVENTIONAL_UP_AXES for axes in ALL_AXES]
    if not winners.any():
        return ~rejected
    min_similarity = evidence.similarities[winners].max() - MIN_SIMILARITY_MARGIN
    return ~rejected & (evidence.similarities >= min_similarity)


def _rank_hypotheses(given: Axes, evidence: list[ClassEvidence], candidate_masks: list[np.ndarray]) -> list[int]:
    """Return the indices of `ALL_AXES`, with those that most classes accept first, then the conventional ones."""
    acceptance_counts = np.sum(candidate_masks, axis=0)
    similarities = np.mean([class_evidence.similarities for class_evidence in evidence], axis=0)
    priorities = [
        (
            acceptance_counts[index],
            axes == given,
            axes.up == given.up,
            axes in (DEFAULT_AXES, Z_UP_AXES),
            axes.up in CONVENTIONAL_UP_AXES,
            similarities[index],
        )
        for index, axes in enumerate(ALL_AXES)
    ]
    return sorted(range(len(ALL_AXES)), key=priorities.__getitem__, reverse=True)


def _is_more_symmetric(evidence: ClassEvidence, old_index: int, new_index: int) -> bool:
    """Return whether the class is more often symmetric under the hypothesis `new_index` than under `old_index`."""
    vote_count = evidence.mirror_votes[:, old_index, new_index].sum()
    opposing_count = evidence.mirror_votes[:, new_index, old_index].sum()
    return vote_count >= max(MIN_VOTE_COUNT, MIN_MIRROR_VOTE_RATIO * opposing_count)


def _has_quorum(votes: np.ndarray, min_fraction: float | np.ndarray) -> np.ndarray:
    """Return whether enough of the boolean `votes` are set along the first axis, which indexes shapes."""
    return votes.sum(axis=0) >= np.maximum(MIN_VOTE_COUNT, min_fraction * len(votes))


def _compute_mirror_votes(grids: Sequence[np.ndarray]) -> np.ndarray:
    errors = np.array([_compute_mirror_errors(grid) for grid in grids])[:, MIRROR_AXIS_INDICES]
    is_symmetric = errors <= MAX_MIRROR_ERROR
    return is_symmetric[:, None, :] & (errors[:, :, None] >= errors[:, None, :] + MIN_MIRROR_MARGIN)


def _compute_mirror_errors(grid: np.ndarray) -> list[float]:
    """Return one minus the IoU of `grid` with its mirror image, for each axis."""
    grid = grid[find_bounding_box(grid)]
    mirror_images = [np.flip(grid, axis) for axis in range(3)]
    return [1 - compute_iou_from_counts((grid & image).sum(), (grid | image).sum()) for image in mirror_images]


def _reject_by_support(grids: Sequence[np.ndarray]) -> np.ndarray:
    """Reject +y as the up axis if the shapes stand only with +z up, and the reverse."""
    rejected = np.zeros(len(ALL_AXES), bool)
    for axes, other_axes in ((DEFAULT_AXES, Z_UP_AXES), (Z_UP_AXES, DEFAULT_AXES)):
        fractions, _ = np.transpose([_measure_support(grid, axes) for grid in grids])
        other_fractions, other_widths = np.transpose([_measure_support(grid, other_axes) for grid in grids])
        is_standing = (other_fractions >= MIN_SUPPORT_FRACTION) & (other_widths >= MIN_SUPPORT_WIDTH)
        votes = is_standing & (other_fractions >= MIN_SUPPORT_RATIO * fractions)
        if _has_quorum(votes, MIN_VOTE_FRACTION):
            rejected |= [candidate.up == axes.up for candidate in ALL_AXES]
    return rejected


def _measure_support(grid: np.ndarray, axes: Axes) -> tuple[float, float]:
    """Return the lowest layer's bounding area relative to the footprint's, and its width relative to the height."""
    grid = rotate_grid(grid[find_bounding_box(grid)], axes.rotation)
    depth, height, width = grid.shape
    extents = np.ptp(np.nonzero(grid[:, 0]), axis=1) + 1
    return extents.prod() / (depth * width), extents.min() / height


def _compute_volume_descriptor(cropped_grid: np.ndarray) -> np.ndarray:
    volume = cropped_grid.astype(np.float32)
    cell_centres = np.arange(DESCRIPTOR_RESOLUTION) + 0.5
    for extent in cropped_grid.shape:
        voxel_centres = (np.arange(extent) + 0.5) * DESCRIPTOR_RESOLUTION / extent
        weights = np.exp(-0.5 * np.square((voxel_centres[:, None] - cell_centres) / DESCRIPTOR_BLUR))
        # This resamples the first axis and moves it to the end, so three iterations restore the order.
        volume = np.tensordot(volume, (weights / weights.sum(axis=0)).astype(np.float32), (0, 0))
    # The square root gives thin parts, such as legs, more weight.
    volume = np.sqrt(volume)
    volume -= volume.mean()
    # The constant makes a solid box, whose centred volume is nearly zero, dissimilar to everything.
    return volume / (np.linalg.norm(volume) + 1)


def _append_grids(descriptors: Descriptors, grids: Sequence[np.ndarray]) -> Descriptors:
    if not grids:
        return descriptors
    return Descriptors(*map(np.concatenate, zip(descriptors, Descriptors.from_grids(grids), strict=True)))


@cache
def _build_procedural_references() -> References:
    colour = (1.0, 1.0, 1.0)
    generators = FURNITURE_GENERATORS | {"monitor": generate_monitor}
    grids = []
    is_distinctive = []
    for class_name, generate_parts in generators.items():
        for seed in range(REFERENCES_PER_CLASS):
            mesh = Mesh.from_parts(list(generate_parts(np.random.default_rng(seed), colour, colour)))
            grids.append(voxelize_mesh(mesh, [PRIOR_RESOLUTION])[PRIOR_RESOLUTION])
            is_distinctive.append(class_name in DISTINCTIVE_CLASSES)
    plausible = Descriptors.from_grids(grids)
    distinctive = Descriptors(plausible.volumes[is_distinctive], plausible.log_extents[is_distinctive])
    return References(distinctive, plausible)
