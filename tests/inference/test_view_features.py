"""Sharing the backbone's passes between segmentation and reconstruction."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT

from cpg3d import load
from cpg3d.data.transforms import preprocess_images
from cpg3d.retrieval.embedding import CROP_FRACTION


@pytest.mark.parametrize(("margin", "expected_view_count"), [(2, 2), (120, 3)], ids=["close-up", "distant"])
def test_segmented_views_are_not_encoded_again(trained, monkeypatch, margin, expected_view_count):
    chair = Image.open(ROOT / "docs/chair.png")
    chair = chair.crop(chair.getbbox())
    image = Image.new("RGB", (chair.width + 2 * margin, chair.height + 2 * margin), "white")
    image.paste(chair, (margin, margin), chair)

    model = load(trained)
    predictor = model.predictor
    encode_views = predictor.encode_views
    batch_sizes = []

    def encode_and_count(views):
        batch_sizes.append(len(views))
        return encode_views(views)

    def segment_dark_pixels(views):
        _, features = predictor.segment_views(views)
        return 225 - 255 * preprocess_images(torch.tensor(views), CROP_FRACTION, 88).amin(dim=1).numpy(), features

    monkeypatch.setattr(predictor, "encode_views", encode_and_count)
    preprocessor = replace(
        model.preprocessor, object_fill=0.84, keeps_background=True, segment_views=segment_dark_pixels
    )
    photo = preprocessor.preprocess_image(image)
    (actual,) = model.reconstruct_objects([[photo]], match=False)
    assert sum(batch_sizes) == expected_view_count

    (expected,) = model.reconstruct_objects([[photo._replace(known_features=None)]], match=False)
    np.testing.assert_allclose(actual.occupancy, expected.occupancy, atol=1e-5)
    assert [shape.id for shape in actual.nearest] == [shape.id for shape in expected.nearest]
