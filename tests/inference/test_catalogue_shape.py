"""Matched and fitted bank shapes: their source meshes, their sizes, and the options that select them."""

import io
import shutil

import numpy as np
import pytest
import trimesh
from PIL import Image
from pygltflib import GLTF2
from support import ROOT, build_asymmetric_mesh, run_command

import cpg3d
from cpg3d.convert.sources.meshes import describe_mesh_origin
from cpg3d.errors import CPG3DWarning, UserError
from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.geometry.camera import GLTF_ROTATION, build_axis_rotation, look_at
from cpg3d.geometry.voxelize import voxelize_mesh
from cpg3d.inference import reconstructor
from cpg3d.inference.catalogue_shape import CatalogueShape
from cpg3d.inference.colouring import CameraView
from cpg3d.inference.result import Reconstruction
from cpg3d.inference.source_meshes import MeshDirectory
from cpg3d.rendering.rasterizer import Fragments
from cpg3d.retrieval.bank import BankItem

CHAIR_PATH = ROOT / "docs/chair.png"
PHOTO_COLOUR = (30, 200, 90)
SOURCE_ROTATION = build_axis_rotation(up="+z", front="-x")


def write_product(path, scale=0.1):
    """Write an asymmetric mesh with a red and blue texture."""
    mesh = build_asymmetric_mesh().apply_scale(scale)
    texture = Image.new("RGB", (512, 512), "red")
    texture.paste("blue", (0, 0, 200, 512))
    uv = 0.05 + 0.9 * mesh.vertices[:, :2] / mesh.extents[:2]
    material = trimesh.visual.material.SimpleMaterial(texture, diffuse=(255, 255, 255, 255))
    mesh.visual = trimesh.visual.TextureVisuals(uv, material)
    path.parent.mkdir(parents=True, exist_ok=True)
    mesh.export(path)
    return path


def read_file(path, rotation=GLTF_ROTATION):
    return read_mesh(MeshFiles(path, path.parent), rotation)


def build_result(path, extents=None, meshes=None):
    """Return the mesh at `path` as a match, or as a fitted shape if `extents` are given."""
    mesh = read_file(path, SOURCE_ROTATION)
    item = BankItem(id="product", category="added", **describe_mesh_origin(mesh, path, path.parent))
    files = MeshDirectory(meshes, [item]).get_files(0) if meshes else []
    shape = CatalogueShape(item, voxelize_mesh(mesh, [32])[32], extents, files)
    view = CameraView(Image.new("RGBA", (8, 8), PHOTO_COLOUR), Image.new("L", (8, 8), 255), None)
    match = item.id if extents is None else None
    return Reconstruction(shape.compute_grid(32).astype(float), [view], [], [], match, [], shape)


def render_colours(mesh):
    return Fragments.from_mesh(mesh.fit_to_unit_cube(), look_at(40, 20, 2.5), 32)


@pytest.mark.parametrize("suffix", ["glb", "obj"])
def test_a_match_is_its_source_mesh_with_its_texture_in_world_axes(suffix, tmp_path):
    path = write_product(tmp_path / f"meshes/shop/product.{suffix}")
    build_result(path, meshes=tmp_path / "meshes").save(tmp_path / "out.glb", height=500)
    exported = read_file(tmp_path / "out.glb")
    source = read_file(path, SOURCE_ROTATION)
    assert len(exported.faces) == len(source.faces)
    assert np.array(exported.compute_bounds())[:, 1] == pytest.approx([0, 0.5], abs=1e-6)
    assert render_colours(exported).colours == pytest.approx(render_colours(source).colours, abs=0.01)
    assert trimesh.load_mesh(tmp_path / "out.glb").visual.material.baseColorTexture.size == (512, 512)
    if suffix == "glb":
        assert GLTF2.load(tmp_path / "out.glb").binary_blob() == GLTF2.load(path).binary_blob()


@pytest.mark.parametrize("has_meshes", [False, True])
def test_a_match_of_a_gltf_source_has_its_real_size(has_meshes, tmp_path):
    result = build_result(write_product(tmp_path / "product.glb"), meshes=tmp_path if has_meshes else None)
    width, height, depth = result.real_size
    assert result.mesh().extents == pytest.approx([width, height, depth], rel=1e-4)
    for file_format, expected in (("glb", [width, height, depth]), ("stl", 1000 * np.array([width, depth, height]))):
        mesh = trimesh.load_mesh(io.BytesIO(result.encode_file(file_format)), file_format)
        assert mesh.extents == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("scale", "unit"), [(0.1, "metres"), (100, "millimetres")])
def test_a_match_without_a_unit_keeps_its_numbers_and_warns_for_glb(scale, unit, tmp_path):
    result = build_result(write_product(tmp_path / "product.obj", scale))
    result.save(tmp_path / "out.stl")
    with pytest.warns(CPG3DWarning, match=f"taken as {unit}"):
        result.save(tmp_path / "out.glb")
    assert trimesh.load_mesh(tmp_path / "out.stl").extents.max() == pytest.approx(10 * scale)
    assert trimesh.load_mesh(tmp_path / "out.glb").extents.max() == pytest.approx(1)


@pytest.mark.parametrize("has_meshes", [False, True])
def test_a_fitted_shape_has_the_fitted_extents_and_the_colour_of_the_photo(has_meshes, tmp_path):
    path = write_product(tmp_path / "meshes/product.glb")
    result = build_result(path, np.array([0.5, 1, 0.75]), path.parent if has_meshes else None)
    result.save(tmp_path / "out.glb")
    exported = read_file(tmp_path / "out.glb")
    assert np.ptp(exported.vertices, axis=0) == pytest.approx([0.5, 1, 0.75], abs=1e-5)
    assert (len(exported.faces) == len(read_file(path).faces)) == has_meshes
    assert np.abs(255 * render_colours(exported).colours - PHOTO_COLOUR).max() < 2
    assert (np.ptp(np.argwhere(result.grid), axis=0) + 1).tolist() == [16, 32, 24]
    assert result.real_size is None


def test_a_decimated_match_keeps_its_colours(tmp_path):
    path = write_product(tmp_path / "meshes/product.glb")
    trimesh.load_mesh(path).subdivide().subdivide().export(path)
    build_result(path, meshes=path.parent).save(tmp_path / "out.glb", max_faces=200)
    exported = read_file(tmp_path / "out.glb")
    source = read_file(path, SOURCE_ROTATION)
    assert len(exported.faces) <= 200 < len(source.faces)
    expected = render_colours(source).colours.mean(axis=0)
    assert render_colours(exported).colours.mean(axis=0) == pytest.approx(expected, abs=0.05)


def test_a_changed_source_mesh_is_rejected(tmp_path):
    path = write_product(tmp_path / "meshes/product.obj")
    result = build_result(path, meshes=path.parent)
    Image.new("RGB", (512, 512), "green").save(next(path.parent.glob("*.png")))
    with pytest.raises(UserError, match=r"product\.obj: the mesh or its textures differ from the bank's added/product"):
        result.save(tmp_path / "out.stl")
    assert not (tmp_path / "out.stl").exists()


@pytest.fixture(scope="module")
def shop_directory(trained, tmp_path_factory):
    """A directory with `meshes`, and a `model` to whose bank they were added. Read only."""
    directory = tmp_path_factory.mktemp("shop")
    shutil.copytree(trained / "model", directory / "model")
    write_product(directory / "meshes/steps.glb")
    trimesh.creation.box([0.4, 0.9, 0.5]).export(directory / "meshes/box.glb")
    run_command("bank", "add", directory / "model", directory / "meshes", "--no-check-axes")
    return directory


@pytest.fixture(scope="module")
def shop_model(shop_directory):
    return cpg3d.load(shop_directory / "model")


def test_only_added_shapes_are_ranked_by_default(shop_model):
    result = shop_model.reconstruct(CHAIR_PATH)
    assert sorted(shape.id for shape in result.nearest) == ["box", "steps"]
    assert len({shape.id for shape in result.priors} - {"box", "steps"}) >= 3
    assert len(shop_model.reconstruct(CHAIR_PATH, candidates="all").nearest) == 5


@pytest.mark.parametrize("rank", [1, 2])
def test_a_chosen_candidate_is_the_match(rank, shop_model, shop_directory):
    result = shop_model.reconstruct(CHAIR_PATH, candidate=rank, meshes=shop_directory / "meshes")
    expected = result.nearest[rank - 1]
    assert (result.shape, result.match) == ("match", expected.id)
    assert np.array_equal(np.packbits(result.grid, axis=-1), expected.packed)
    assert result.mesh().extents == pytest.approx(expected.size, rel=1e-4)
    assert result.format_summary().startswith(f"match: {expected.id} ")


def test_a_match_without_a_file_is_its_grid_with_a_warning(shop_model, shop_directory, tmp_path):
    first, second = shop_model.reconstruct(CHAIR_PATH).nearest
    shutil.copy(shop_directory / "meshes" / second.source, tmp_path)
    result = shop_model.reconstruct(CHAIR_PATH, candidate=1, meshes=tmp_path)
    assert f"has no mesh file of added/{first.id}" in result.doubts[-1]
    assert result.mesh().is_volume


def test_the_shape_option_selects_the_geometry(shop_model, shop_directory):
    network = shop_model.reconstruct(CHAIR_PATH, shape="network", match=False)
    fitted = shop_model.reconstruct(CHAIR_PATH, shape="fitted", match=False)
    from_file = shop_model.reconstruct(CHAIR_PATH, meshes=shop_directory / "meshes", match=False)
    assert (network.record()["shape"], network.record()["fitted"]) == ("network", None)
    assert (fitted.record()["shape"], fitted.match) == ("fitted", None)
    assert fitted.record()["fitted"]["id"] in set(shop_model.predictor.bank_ids) - {"box", "steps"}
    assert np.array_equal(fitted.grid, fitted.catalogue_shape.compute_grid(32))
    assert np.array_equal(np.load(io.BytesIO(fitted.encode_file("npy"))), fitted.grid)
    assert from_file.record()["fitted"]["source"] in ("box.glb", "steps.glb")
    assert len(from_file.mesh().faces) <= 48


def test_a_large_bank_is_fitted_by_default_and_a_low_score_is_a_warning(shop_model, monkeypatch):
    assert shop_model.reconstruct(CHAIR_PATH, match=False).shape == "network"
    monkeypatch.setattr(reconstructor, "MIN_FITTED_BANK_SIZE", len(shop_model.predictor.bank_ids))
    score = shop_model.reconstruct(CHAIR_PATH, match=False).record()["fitted"]["score"]
    for offset in (-0.01, 0.01):
        monkeypatch.setattr(reconstructor, "MIN_CONFIDENT_FIT_SCORE", score + offset)
        doubts = shop_model.reconstruct(CHAIR_PATH, match=False).doubts
        assert (reconstructor.POOR_FIT_WARNING in doubts) == (offset > 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": "best"}, "shape must be network or fitted"),
        ({"candidates": "mine"}, "candidates must be all or added"),
        ({"candidate": 0}, "candidate must be an integer from 1 to 2, not 0"),
        ({"candidate": 3}, "candidate must be an integer from 1 to 2, not 3"),
        ({"match_threshold": 50}, "match_threshold must be from 0 to 1"),
        ({"meshes": CHAIR_PATH}, "meshes must be a directory"),
        ({"meshes": ROOT / "docs"}, "none of the bank's source meshes"),
    ],
)
def test_an_invalid_option_is_rejected_without_photos(options, message, shop_model):
    with pytest.raises(UserError, match=message):
        shop_model.reconstruct_objects([], **options)


def test_added_candidates_need_an_added_shape(trained):
    with pytest.raises(UserError, match="the bank has no added shape"):
        cpg3d.load(trained).reconstruct(CHAIR_PATH, candidates="added")
