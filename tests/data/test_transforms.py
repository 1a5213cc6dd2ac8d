"""Preprocessing, mirroring and image augmentation."""

import numpy as np
import torch
from torch.nn import functional as F

from cpg3d.config.schema import AugmentConfig
from cpg3d.data.transforms import IMAGE_RANDOM_COUNT, Augmentation, preprocess_images, unpack_bits
from cpg3d.storage.reader import DatasetReader


def test_preprocessing_equals_the_benchmarks_centre_crop_on_grey(data):
    rgba = torch.from_numpy(DatasetReader(data).read_images(np.arange(3)))
    alpha = rgba[..., 3:] / 255
    composited = ((rgba[..., :3] * alpha + 240 * (1 - alpha)) / 255).permute(0, 3, 1, 2)
    expected = F.interpolate(composited[..., 4:-4, 4:-4], 224, mode="bilinear")
    actual = preprocess_images(rgba, 129 / 137, 224)
    torch.testing.assert_close(actual[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1], atol=1e-4, rtol=0)


def test_mirroring_flips_the_selected_images_horizontally(data):
    rgba = torch.from_numpy(DatasetReader(data).read_images(np.arange(2)))
    first, second = preprocess_images(rgba, 0.9, 64)
    actual = preprocess_images(rgba, 0.9, 64, mirrored=torch.tensor([True, False]))
    torch.testing.assert_close(actual, torch.stack([first.flip(-1), second]), atol=1e-4, rtol=0)


def test_mirroring_flips_the_selected_grids_along_z():
    grids = np.random.default_rng(0).random((2, 16, 16, 16)) < 0.5
    actual = unpack_bits(torch.from_numpy(np.packbits(grids, -1)), mirrored=torch.tensor([True, False]))
    assert np.array_equal(actual, [grids[0, ..., ::-1], grids[1]])


def test_every_random_value_changes_its_own_image(data):
    """Sample i differs from the last sample, which is the reference, only in column i."""
    rgba = torch.from_numpy(DatasetReader(data).read_images(np.zeros(IMAGE_RANDOM_COUNT + 1, int)))
    random_values = 0.3 + 0.3 * torch.eye(IMAGE_RANDOM_COUNT + 1, IMAGE_RANDOM_COUNT)
    augmentation = Augmentation(AugmentConfig(zoom=0.1, shuffle_channels=0.5), random_values)
    *images, reference = preprocess_images(rgba, 0.9, 64, augmentation=augmentation)
    assert all((image - reference).abs().max() > 1e-3 for image in images)
