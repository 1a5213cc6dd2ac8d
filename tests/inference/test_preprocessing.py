"""Image loading and framing, with a mock segmenter. preparation/test_segmenter_training.py tests a trained one."""

import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from support import ROOT, run_command, write_photo_variants

from cpg3d.data.transforms import preprocess_images
from cpg3d.errors import UserError
from cpg3d.inference.image_loading import load_image
from cpg3d.inference.preprocessing import WHOLE_BOX_WARNING, Preprocessor
from cpg3d.retrieval.embedding import CROP_FRACTION

CHAIR = Image.open(ROOT / "docs/chair.png")
PHOTO_SIZE = (1500, 900)
CHAIR_OFFSET = (900, 140)
CHAIR_BOX = tuple(np.add(CHAIR.getbbox(), (*CHAIR_OFFSET, *CHAIR_OFFSET)))


def segment_non_white(views):
    """A mock segmenter, with positive logits wherever `views` are not white."""
    images = preprocess_images(torch.tensor(views), CROP_FRACTION, 88)
    return (225 - 255 * images.amin(dim=1)).numpy() / 4, [{} for _ in views]


def build_preprocessor(keeps_background=False, segment_views=segment_non_white):
    return Preprocessor(view_size=137, object_fill=0.7, keeps_background=keeps_background, segment_views=segment_views)


def preprocess_to_view(image, **options):
    return build_preprocessor().preprocess_image(image, **options).view


def get_alpha_mask(view):
    return view[..., 3] > 127


def compute_alpha_iou(first_view, second_view):
    first_mask = get_alpha_mask(first_view)
    second_mask = get_alpha_mask(second_view)
    return (first_mask & second_mask).sum() / (first_mask | second_mask).sum()


def paste_chair(background):
    background.paste(CHAIR, CHAIR_OFFSET, CHAIR)
    return background


def generate_clutter():
    pixels = np.random.default_rng(0).integers(256, size=(9, 15, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(PHOTO_SIZE)


def test_view_is_independent_of_file_format_and_input_type(tmp_path):
    photo = paste_chair(Image.new("RGB", PHOTO_SIZE, "white"))
    expected = preprocess_to_view(photo)
    assert compute_alpha_iou(expected, preprocess_to_view(CHAIR)) > 0.75

    paths = write_photo_variants(photo, tmp_path)
    content = next(iter(paths)).read_bytes()
    array = np.asarray(photo)
    for source in [*paths, array, array / 255, array * np.uint16(257), content, io.BytesIO(content)]:
        assert compute_alpha_iou(preprocess_to_view(source), expected) > 0.85, source


def test_very_wide_cut_out_is_framed_around_all_large_components():
    image = Image.new("RGBA", (12000, 2000))
    image.paste(CHAIR.resize((2000, 2000)), (9000, 0))
    image.paste(CHAIR.resize((2000, 2000)), (0, 0))
    columns = np.flatnonzero(get_alpha_mask(preprocess_to_view(image)).any(axis=0))
    assert columns[[0, -1]] == pytest.approx([20, 116], abs=2)


def test_cut_out_framing_is_independent_of_size_colour_and_small_components():
    with_small_component = paste_chair(Image.new("RGBA", PHOTO_SIZE))
    with_small_component.paste("black", (700, 20, 702, 22))
    white_chair = Image.new("RGBA", CHAIR.size, "white")
    white_chair.putalpha(CHAIR.getchannel("A"))
    expected = preprocess_to_view(CHAIR)
    for image in (with_small_component, white_chair, CHAIR.resize((137, 137)), CHAIR.resize((138, 138))):
        assert compute_alpha_iou(preprocess_to_view(image), expected) > 0.85


def test_one_transparent_pixel_is_not_a_mask_and_a_scene_model_keeps_the_background():
    photo = paste_chair(Image.new("RGBA", PHOTO_SIZE, "white"))
    expected = preprocess_to_view(photo)
    photo.putpixel((0, 0), (255, 255, 255, 0))
    assert np.array_equal(preprocess_to_view(photo), expected)

    preprocessor = build_preprocessor(keeps_background=True)
    assert get_alpha_mask(preprocessor.preprocess_image(photo).view).mean() > 0.9
    assert np.array_equal(preprocessor.preprocess_image(photo, remove_background=True).view, expected)


def test_mask_in_any_encoding_localizes_the_object_in_clutter():
    photo = paste_chair(generate_clutter())
    mask = Image.new("L", PHOTO_SIZE)
    mask.paste(CHAIR.getchannel("A"), CHAIR_OFFSET)
    cut_out = Image.merge("RGBA", [*generate_clutter().split(), mask])
    labels = np.asarray(mask) > 127
    expected = preprocess_to_view(CHAIR)
    for source in (mask, labels, ~labels, labels.astype(np.uint8), labels.astype(np.uint16), cut_out, mask.reduce(2)):
        assert compute_alpha_iou(preprocess_to_view(photo, mask=source), expected) > 0.85


def test_box_localizes_the_object_in_the_coordinates_of_the_upright_image(tmp_path):
    photo = paste_chair(generate_clutter())
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpg", quality=98, exif=exif)
    preprocessor = build_preprocessor(keeps_background=True, segment_views=None)
    expected = preprocess_to_view(CHAIR)
    for source in (photo, tmp_path / "rotated.jpg"):
        view = preprocessor.preprocess_image(source, box=CHAIR_BOX).view
        colour_errors = np.abs(view.astype(int) - expected)[get_alpha_mask(expected)][:, :3]
        assert np.median(colour_errors) < 12


def test_tight_box_selects_one_of_two_objects_on_a_plain_background():
    photo = paste_chair(Image.new("RGB", PHOTO_SIZE, "white"))
    rectangle_box = (100, 100, 300, 500)
    photo.paste("red", rectangle_box)
    assert compute_alpha_iou(preprocess_to_view(photo, box=CHAIR_BOX), preprocess_to_view(CHAIR)) > 0.75
    rectangle_view = preprocess_to_view(photo, box=rectangle_box)
    assert get_alpha_mask(rectangle_view).mean() == pytest.approx(0.7 * 0.35, abs=0.01)


def test_box_in_which_the_segmenter_finds_nothing_gets_a_warning():
    preprocessor = build_preprocessor(segment_views=lambda views: segment_non_white(np.full_like(views, 255)))
    assert preprocessor.preprocess_image(generate_clutter(), box=CHAIR_BOX).warnings == [WHOLE_BOX_WARNING]


def test_masks_in_a_directory_are_matched_to_photos_by_name(trained, tmp_path, capsys):
    photo_directory = tmp_path / "photos"
    mask_directory = tmp_path / "masks"
    photo_directory.mkdir()
    mask_directory.mkdir()
    for name in ("a.jpg", "b.jpg"):
        paste_chair(generate_clutter()).save(photo_directory / name)
    paste_chair(Image.new("RGBA", PHOTO_SIZE)).save(mask_directory / "A.png")

    with pytest.raises(SystemExit, match="1 of 2"):
        run_command("reconstruct", trained, photo_directory, "--mask", mask_directory, "--out", tmp_path / "out")

    assert "0 masks named b" in capsys.readouterr().err
    assert (tmp_path / "out/a.glb").exists()


@pytest.mark.parametrize(
    ("image", "options", "expected_message"),
    [
        (Image.new("RGBA", (300, 200), "white"), {}, "image is blank"),
        (Image.new("RGBA", (300, 200)), {}, "image is blank"),
        (np.random.default_rng(0).integers(250, 256, (90, 90, 3), np.uint8), {}, "no object was found"),
        (b"junk", {}, "the image: not an image"),
        (CHAIR, {"mask": np.zeros(CHAIR.size, bool)}, "mask is blank"),
        (CHAIR, {"mask": np.ones((10, 30), bool)}, "mask is 30 x 10"),
        (CHAIR, {"box": (50, 50, 20, 90)}, "covers less than 2 x 2 pixels"),
        (CHAIR, {"box": (5000, 50, 5100, 90)}, "covers less than 2 x 2 pixels"),
        (np.zeros((3, 40, 50)), {}, "its shape is"),
        (np.full((40, 50), 200.0), {}, "from 0 to 1"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(image, options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        preprocess_to_view(image, **options)


@pytest.mark.parametrize("name", ["truncated.jpg", "truncated.png", "truncated.heic", "truncated.webp", "script.eps"])
def test_truncated_or_postscript_file_is_rejected_with_its_name(name, tmp_path):
    path = tmp_path / name
    generate_clutter().reduce(4).save(path)
    if path.stem == "truncated":
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=name):
        preprocess_to_view(path)


def test_each_image_of_a_batch_gets_its_own_result_or_error():
    photos = [Image.new("RGB", PHOTO_SIZE, "white") for _ in range(3)]
    photos[0].paste(CHAIR, CHAIR_OFFSET, CHAIR)
    photos[1].putpixel((0, 0), (250, 250, 250))
    photos[2].paste("black", (100, 100, 1400, 800))
    photos.insert(1, CHAIR)
    preprocessor = build_preprocessor()
    outcomes = preprocessor.preprocess_batch([load_image(photo, None, None) for photo in photos])
    assert "no object was found" in str(outcomes[2])
    for index in (0, 1, 3):
        assert np.array_equal(outcomes[index].view, preprocessor.preprocess_image(photos[index]).view)
