"""The load and segment stages: from an input image to a view that is framed like the training views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from cpg3d.errors import UserError
from cpg3d.geometry.cropping import compute_square_box, crop_square
from cpg3d.inference.image_loading import Box, ImageLike, LoadedImage, load_image
from cpg3d.inference.view_features import FeaturesByView
from cpg3d.retrieval.embedding import CROP_FRACTION
from cpg3d.segmentation.localization import (
    SegmentationPass,
    compute_probability_map,
    find_alpha_box,
    keep_main_component,
)

MAX_SEGMENTATION_PASSES = 4
MIN_SEGMENTATION_FILL = 0.75
"""The least fraction of the segmenter's input that the whole image, or the previous pass's box, spans."""
BOX_TOLERANCE = 0.12
"""Segmentation has converged when no edge of the box moves by this fraction of the box's longer side."""
MIN_PEAK_PROBABILITY = 0.1
"""A pass whose highest probability is lower has found no object."""
CONTEXT_THRESHOLD = 0.1
"""The context covers the pixels of the first pass with at least this fraction of its peak probability."""
MIN_CLOSE_UP_FRACTION = 0.85
"""If the context spans this fraction of the image's longer side, the image is a close-up."""
MIN_CONFIDENT_MASK_IOU = 0.7
"""A mask with a lower expected IoU gets LOW_CONFIDENCE_WARNING."""
MIN_OBJECT_SIZE = 32
"""An object whose longer side has fewer pixels gets SMALL_OBJECT_WARNING."""
MAX_BACKGROUND_FRACTION = 0.05
"""A dataset view's alpha channel is its mask if less than this fraction of the view is opaque background."""

LOW_CONFIDENCE_WARNING = "the object is hard to tell from its surroundings; a box or a mask would help"
NO_SEGMENTER_WARNING = "this model has no segmenter, so it took the whole image for the object; give it a mask"
WHOLE_BOX_WARNING = "no object was found inside the box, so the whole box was used; a mask would help"
SMALL_OBJECT_WARNING = "the object is very small in the image"


class PreprocessedImage(NamedTuple):
    view: np.ndarray
    """(S, S, 4) uint8 RGBA, framed around the object."""
    alternate_view: np.ndarray
    """(S, S, 4): the whole image for a close-up or an uncertain mask, and otherwise `view` without its background."""
    mask: np.ndarray
    """(S, S) uint8 mask of the object in `view`."""
    warnings: list[str]
    known_features: FeaturesByView | None = None
    """The features of the segmenter's inputs, which often include `view` and the mirror image of `alternate_view`."""


@dataclass
class SegmentationState:
    """The progress of the iterative segmentation of one image."""

    box: np.ndarray
    """The box around which the next pass is framed or, after convergence, the last one was."""
    is_finished: bool
    passes: list[SegmentationPass] = field(default_factory=list)
    known_features: FeaturesByView = field(default_factory=dict)


class Localization(NamedTuple):
    object_box: np.ndarray
    segmentation: SegmentationPass | None = None
    """The segmenter's last pass, if it determined the box."""
    warning: str | None = None
    needs_whole_image: bool = False
    """Whether the alternate view is the whole image."""


@dataclass(frozen=True)
class Preprocessor:
    view_size: int
    object_fill: float
    """The fraction of `view_size` that the object's longer side spans."""
    keeps_background: bool
    """Whether the model was trained on scenes. Otherwise the background is made transparent."""
    segment_views: Callable[[np.ndarray], tuple[np.ndarray, list[FeaturesByView]]] | None
    """Maps (B, S, S, 4) views to the mask logits of their central CROP_FRACTION, and to each one's features."""

    def preprocess_image(
        self, image: ImageLike, mask: ImageLike | None = None, box: Box | None = None, remove_background: bool = False
    ) -> PreprocessedImage:
        """Load `image`, localize its object, and crop the views around it."""
        return self.preprocess_images([load_image(image, mask, box)], remove_background)[0]

    def preprocess_images(self, images: Sequence[LoadedImage], remove_background: bool) -> list[PreprocessedImage]:
        """Run `preprocess_batch`, and raise its first error."""
        photos = []
        for outcome in self.preprocess_batch(images, remove_background):
            if isinstance(outcome, UserError):
                raise outcome
            photos.append(outcome)
        return photos

    def preprocess_batch(
        self, images: Sequence[LoadedImage], remove_background: bool = False
    ) -> list[PreprocessedImage | UserError]:
        """Localize and crop the object of each of `images`. An image without an object gives an error in its place."""
        is_cut_out = remove_background or not self.keeps_background
        outcomes: list[PreprocessedImage | UserError] = []
        for loaded, state in zip(images, self._segment_iteratively(images), strict=True):
            if localization := self._locate_object(loaded, state, is_cut_out):
                photo = self._crop_views(loaded.image, localization, is_cut_out)
                outcomes.append(photo._replace(known_features=state.known_features))
            else:
                outcomes.append(UserError("no object was found; a box or a mask can point it out"))
        return outcomes

    def preprocess_dataset_view(self, view: np.ndarray, segment: bool) -> PreprocessedImage:
        """Wrap a dataset's (S, S, 4) `view`, which is already framed.

        The mask is the alpha channel. With `segment`, a view that shows a background gets the segmenter's mask.
        """
        alpha = view[..., 3]
        if not (segment and self.keeps_background and self.segment_views):
            return PreprocessedImage(view=view, alternate_view=view, mask=alpha, warnings=[])
        logits, (known_features,) = self.segment_views(view[None])
        view_box = np.array([0, 0, len(view), len(view)])
        segmentation = SegmentationPass(
            region=compute_square_box(view_box, 1 / CROP_FRACTION),
            probabilities=keep_main_component(compute_probability_map(logits[0], view, CROP_FRACTION)),
        )
        mask = np.minimum(alpha, segmentation.render_mask(view_box, len(view)))
        is_opaque_background = alpha > mask.astype(int) + 127
        if is_opaque_background.mean() < MAX_BACKGROUND_FRACTION:
            mask = alpha
        warnings = [LOW_CONFIDENCE_WARNING] if segmentation.estimate_iou() < MIN_CONFIDENT_MASK_IOU else []
        return PreprocessedImage(
            view=view, alternate_view=view, mask=mask, warnings=warnings, known_features=known_features
        )

    def _locate_object(self, loaded: LoadedImage, state: SegmentationState, is_cut_out: bool) -> Localization | None:
        """Return None if the segmenter found no object, and nothing else marks one."""
        image = loaded.image
        if loaded.has_mask:
            return Localization(find_alpha_box(image.getchannel("A")))
        image_box = np.array([0, 0, *image.size])
        if not self.segment_views:
            return Localization(image_box, warning=NO_SEGMENTER_WARNING)
        if not state.passes:
            return Localization(image_box, warning=WHOLE_BOX_WARNING) if loaded.has_box else None

        last_pass = state.passes[-1]
        # With the last pass's framing, the view is that pass's input. A cut-out differs from it in any framing.
        object_box = clip_box(last_pass.find_box(), image) if is_cut_out else state.box
        if last_pass.estimate_iou() < MIN_CONFIDENT_MASK_IOU:
            return Localization(object_box, last_pass, LOW_CONFIDENCE_WARNING, needs_whole_image=True)
        context_box = clip_box(state.passes[0].find_box(CONTEXT_THRESHOLD), image)
        is_close_up = get_longer_side(context_box) >= MIN_CLOSE_UP_FRACTION * max(image.size)
        return Localization(object_box, last_pass, needs_whole_image=is_close_up)

    def _segment_iteratively(self, images: Sequence[LoadedImage]) -> list[SegmentationState]:
        """Segment each whole image, then crops around its object until the box converges. A pass is one batch.

        There are no passes for an image with a mask, or without an object.
        """
        states = [SegmentationState(np.array([0, 0, *loaded.image.size]), loaded.has_mask) for loaded in images]
        for pass_index in range(MAX_SEGMENTATION_PASSES):
            indices = [index for index, state in enumerate(states) if not state.is_finished]
            if indices and self.segment_views:
                self._run_segmentation_pass(
                    [images[index].image for index in indices], [states[index] for index in indices], pass_index == 0
                )
        return states

    def _run_segmentation_pass(
        self, images: Sequence[Image.Image], states: Sequence[SegmentationState], is_first_pass: bool
    ) -> None:
        """Segment each of `images` around the box of its state, and advance that state."""
        assert self.segment_views
        fill = max(self.object_fill, MIN_SEGMENTATION_FILL)
        boxes = [state.box for state in states]
        views = np.array([crop_square(*crop, fill, self.view_size) for crop in zip(images, boxes, strict=True)])
        # The first pass is mirrored, like the alternate view that the network gets.
        column_step = -1 if is_first_pass else 1
        logits, features = self.segment_views(views[:, :, ::column_step].copy())
        logits = logits[:, :, ::column_step]

        for index, (image, state) in enumerate(zip(images, states, strict=True)):
            probabilities = compute_probability_map(logits[index], views[index], CROP_FRACTION)
            if probabilities.max() < MIN_PEAK_PROBABILITY:
                state.is_finished = True
                continue
            state.known_features |= features[index]
            region = compute_square_box(state.box, fill / CROP_FRACTION)
            state.passes.append(SegmentationPass(region, keep_main_component(probabilities)))
            next_box = clip_box(state.passes[-1].find_box(), image)
            has_converged = np.abs(next_box - state.box).max() < BOX_TOLERANCE * get_longer_side(next_box)
            if has_converged and not is_first_pass:
                state.is_finished = True
            else:
                state.box = next_box

    def _crop_views(self, image: Image.Image, localization: Localization, is_cut_out: bool) -> PreprocessedImage:
        warnings = [localization.warning] if localization.warning else []
        if get_longer_side(localization.object_box) < MIN_OBJECT_SIZE:
            warnings.append(SMALL_OBJECT_WARNING)

        view = np.array(crop_square(image, localization.object_box, self.object_fill, self.view_size))
        mask = view[..., 3].copy()
        if localization.segmentation:
            view_box = compute_square_box(localization.object_box, self.object_fill)
            mask = np.minimum(mask, localization.segmentation.render_mask(view_box, self.view_size))
        alternate_view = np.dstack([view[..., :3], mask])
        if is_cut_out:
            view = alternate_view
        elif localization.needs_whole_image:
            alternate_view = np.asarray(crop_square(image, (0, 0, *image.size), self.object_fill, self.view_size))
        return PreprocessedImage(view=view, alternate_view=alternate_view, mask=mask, warnings=warnings)


def get_longer_side(box: np.ndarray) -> float:
    left, top, right, bottom = box
    return max(right - left, bottom - top)


def clip_box(box: np.ndarray, image: Image.Image) -> np.ndarray:
    return box.clip(0, (*image.size, *image.size))
