"""Composite staged views into generated scenes.

This runs after the splits are assigned, because only training shapes may appear as props in other shapes' scenes.
Props come from the view's own class, or are abstract, so that leaving a class out of a run removes all of its pixels.
"""

import io
from collections import defaultdict
from functools import partial

import numpy as np
from PIL import Image

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.convert.assignment import AssignedShape
from cpg3d.convert.mesh_conversion import CUT_OUT_INTERVAL
from cpg3d.convert.records import encode_png
from cpg3d.convert.splits import compute_seeded_hash
from cpg3d.geometry.cropping import compute_square_box, find_object_box
from cpg3d.geometry.grids import unpack_grids
from cpg3d.rendering.backgrounds import compose_photo, crop_view, sample_tight_frame
from cpg3d.rendering.props import sample_abstract_prop
from cpg3d.rendering.views import OBJECT_FILL

TIGHT_CROP_PROBABILITY = 0.33
MAX_PROP_SHAPES = 1000
"""The approximate limit over all classes. Each class has at least one."""
ABSTRACT_PROP_PROBABILITY = 0.5


class SceneCompositor:
    """Adds a background and props to views. The result depends only on `seed`, the shapes and the view's number."""

    def __init__(self, shapes: list[AssignedShape], seed: int) -> None:
        train_shapes = [shape for shape in shapes if shape.split == "train"]
        stride = 1 + len(train_shapes) // MAX_PROP_SHAPES
        shapes_by_class = defaultdict(list)
        for shape in train_shapes:
            shapes_by_class[shape.category].append(shape.staged)
        self.prop_shapes = {category: members[::stride] for category, members in shapes_by_class.items()}
        self.seed = seed
        # The segmenter trains on cut-outs. If a small train split has none by chance, its first shape provides one.
        has_cut_out = any(self._compute_cut_out_offset(shape) < shape.staged.view_count for shape in train_shapes)
        self.forced_cut_out_seeds = [] if has_cut_out else [self._compute_seed(shape) for shape in train_shapes[:1]]

    def composite_view(
        self, png: bytes, camera: np.ndarray, shape: AssignedShape, view_number: int
    ) -> tuple[bytes, np.ndarray]:
        """Return the PNG of the view in a scene, and its (3, 4) camera matrix, which a tight crop changes."""
        shape_seed = self._compute_seed(shape)
        cut_out_offset = 0 if shape_seed in self.forced_cut_out_seeds else self._compute_cut_out_offset(shape)
        if view_number % CUT_OUT_INTERVAL == cut_out_offset:
            return png, camera
        foreground: Image.Image = Image.open(io.BytesIO(png))
        object_box = find_object_box(foreground.getchannel("A"))
        if object_box is None:
            return png, camera

        rng = np.random.default_rng([shape_seed, view_number])
        # Boxes are (left, top, right, bottom) in pixels. `frame` is the extent of the simulated photo.
        box = np.array(object_box)
        if rng.random() < TIGHT_CROP_PROBABILITY:
            frame = sample_tight_frame(box, rng)
            square = compute_square_box(frame, OBJECT_FILL * rng.uniform(0.98, 1.08))
            foreground, camera, frame = crop_view(foreground, camera, frame, square, foreground.width)
        else:
            margins = max(box[2:] - box[:2]) * rng.uniform(0.02, 1, 4)
            frame = box + margins * [-1, -1, 1, 1]
        grid = unpack_grids(shape.staged.read_grid(PRIOR_RESOLUTION))
        photo, _ = compose_photo(foreground, camera, grid, partial(self.sample_prop, shape.category), frame, rng)
        return encode_png(photo), camera

    def sample_prop(self, category: str, rng: np.random.Generator) -> Image.Image:
        """Return an abstract prop, or a random view of a random training shape of the class `category`."""
        prop_shapes = self.prop_shapes.get(category)
        if not prop_shapes or rng.random() < ABSTRACT_PROP_PROBABILITY:
            return sample_abstract_prop(rng)
        shape = prop_shapes[rng.integers(len(prop_shapes))]
        png, _ = shape.read_view(int(rng.integers(shape.photo_count, shape.view_count)))
        return Image.open(io.BytesIO(png))

    def _compute_seed(self, shape: AssignedShape) -> int:
        return compute_seeded_hash(self.seed, f"{shape.category}/{shape.id}")

    def _compute_cut_out_offset(self, shape: AssignedShape) -> int:
        """Return the number of the shape's first cut-out. It has none if that is not below its view count."""
        return 0 if shape.staged.view_count >= CUT_OUT_INTERVAL else self._compute_seed(shape) % CUT_OUT_INTERVAL
