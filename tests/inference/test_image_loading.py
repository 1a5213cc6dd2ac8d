"""Finding and loading photos: suffixes, alpha channels that are not masks, large photos and blank boxes."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageFilter
from support import ROOT

from cpg3d.errors import CPG3DWarning, UserError
from cpg3d.inference.file_names import list_images
from cpg3d.inference.image_loading import load_image

CHAIR = Image.open(ROOT / "docs/chair.png").resize((240, 240))
SIZE = (500, 400)
WINDOW_BOX = (50, 40, 450, 340)


def draw_alpha(box, radius=0, has_shadow=False):
    alpha = Image.new("L", SIZE)
    if has_shadow:
        alpha.paste(70, box)
        alpha = alpha.filter(ImageFilter.GaussianBlur(15))
    ImageDraw.Draw(alpha).rounded_rectangle(box, radius, fill=255)
    return alpha


def draw_ellipse_alpha():
    alpha = Image.new("L", SIZE)
    ImageDraw.Draw(alpha).ellipse((50, 0, 450, 400), fill=255)
    return alpha


def generate_clutter():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 10, 3), dtype=np.uint8)).resize(SIZE)


@pytest.mark.parametrize(
    ("alpha", "has_clutter"),
    [
        pytest.param(draw_alpha(WINDOW_BOX, radius=10, has_shadow=True), True, id="window with shadow"),
        pytest.param(draw_alpha(WINDOW_BOX, radius=10), False, id="window without shadow"),
        pytest.param(draw_alpha((0, 0, *SIZE), radius=70), True, id="round corners"),
        pytest.param(draw_alpha((0, 50, 500, 350)), True, id="letterbox"),
        pytest.param(draw_ellipse_alpha(), False, id="circular crop"),
        pytest.param(Image.new("L", SIZE, 100), True, id="translucent"),
    ],
)
def test_alpha_that_outlines_the_picture_is_not_a_mask(alpha, has_clutter):
    photo = generate_clutter() if has_clutter else Image.new("RGB", SIZE, "white")
    photo.paste(CHAIR, (130, 70), CHAIR)
    image, has_mask, _ = load_image(Image.merge("RGBA", [*photo.split(), alpha]), mask=None, box=None)
    assert not has_mask
    assert image.getchannel("A").getextrema() == (255, 255)
    centre_box = (130, 70, 370, 310)
    assert np.array_equal(image.convert("RGB").crop(centre_box), photo.crop(centre_box))


def test_alpha_of_a_rectangular_or_round_object_is_a_mask():
    cabinet = Image.new("RGB", SIZE, "brown")
    cabinet.paste("silver", (235, 160, 265, 220))
    cabinet.putalpha(draw_alpha(WINDOW_BOX))
    ball = generate_clutter()
    ball.putalpha(draw_ellipse_alpha())
    for cut_out in (cabinet, ball, CHAIR.crop(CHAIR.getbbox())):
        assert load_image(cut_out, mask=None, box=None).has_mask


@pytest.mark.filterwarnings("error")
def test_box_on_a_200_megapixel_photo_is_in_its_upright_full_size_pixels():
    photo = Image.new("1", (16320, 12240), 1)
    photo.paste(0, (1000, 2000, 1400, 2200))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    buffer = io.BytesIO()
    photo.save(buffer, "PNG", exif=exif, compress_level=1)
    image = load_image(buffer, mask=None, box=(10040, 1000, 10440, 1400)).image
    is_black = np.asarray(image)[..., 0] == 0
    assert is_black[:, : image.width // 2].all()
    assert not is_black[:, image.width // 2 :].any()


def test_box_without_an_object_is_rejected():
    noise = np.random.default_rng(0).integers(245, 256, (400, 500, 3), np.uint8)
    gradient = np.tile(np.linspace(0.6, 0.9, 500), (400, 1))
    beside_object = Image.new("RGB", SIZE, "white")
    beside_object.paste(CHAIR, (260, 70), CHAIR)
    for photo in (Image.new("RGB", SIZE, "white"), noise, gradient, beside_object):
        with pytest.raises(UserError, match="blank inside the box"):
            load_image(photo, mask=None, box=(20, 20, 200, 300))


def test_images_in_a_directory_are_found_by_suffix_or_content(tmp_path):
    formats = {"a.jfif": "JPEG", "b": "PNG", "c.jpg_large": "JPEG", "d.tga": "TGA", "e.pcx": "PCX"}
    for name, file_format in formats.items():
        generate_clutter().save(tmp_path / name, file_format)
    (tmp_path / "corrupt.jpg").write_text("invalid")
    (tmp_path / "notes.txt").write_text("P1 is the first photo")
    (tmp_path / "empty").touch()
    np.save(tmp_path / "grid.npy", np.ones((4, 4, 4)))
    assert {path.name for path in list_images(tmp_path)} == {*formats, "corrupt.jpg"}


def test_images_in_unsupported_formats_are_counted(tmp_path):
    generate_clutter().save(tmp_path / "a.jpg")
    generate_clutter().save(tmp_path / "a.DNG", "TIFF")
    (tmp_path / "b.jxl").write_bytes(b"\xff\x0a")
    with pytest.warns(CPG3DWarning, match=r"skipped 2 image.*a\.DNG"):
        assert list(list_images(tmp_path)) == [tmp_path / "a.jpg"]


def test_hidden_images_are_counted(tmp_path):
    (tmp_path / ".trash").mkdir()
    for name in ("a.jpg", ".b.jpg", ".trash/c.jpg", "._a.jpg", ".DS_Store"):
        generate_clutter().save(tmp_path / name, "JPEG")
    with pytest.warns(CPG3DWarning, match=r"skipped 2 hidden image.*\.b\.jpg"):
        assert list(list_images(tmp_path)) == [tmp_path / "a.jpg"]
