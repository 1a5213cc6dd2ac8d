"""The scan that rejects a mesh with too many faces before it is parsed."""

import io

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from cpg3d.errors import UserError
from cpg3d.formats.meshes import MeshFiles, face_count, read_mesh

SPHERE = trimesh.creation.icosphere(subdivisions=1)


@pytest.fixture(autouse=True, scope="module")
def scan_small_files():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(face_count, "MIN_SCANNED_BYTES", 0)
        monkeypatch.setattr(face_count, "CHUNK_BYTES", 512)
        yield


@pytest.mark.parametrize("file_type", ["obj", "stl", "stl_ascii", "ply", "off", "glb"])
def test_the_scan_rejects_one_face_over_the_limit(file_type, tmp_path, monkeypatch):
    path = tmp_path / f"sphere.{file_type[:3]}"
    SPHERE.export(path, file_type)
    monkeypatch.setattr(face_count, "MAX_FACES", len(SPHERE.faces))
    assert len(read_mesh(MeshFiles(path, tmp_path), np.eye(3)).faces) == len(SPHERE.faces)
    monkeypatch.setattr(face_count, "MAX_FACES", len(SPHERE.faces) - 1)
    with pytest.raises(UserError, match=r"sphere\.\w+: at least 80 faces; the limit is 79"):
        read_mesh(MeshFiles(path, tmp_path), np.eye(3))


@given(
    vertex_counts=st.lists(st.integers(1, 9), max_size=40),
    separator=st.sampled_from([" ", "  ", "\t"]),
    suffix=st.sampled_from(["", " ", " # f 1 2 3"]),
    line_break=st.sampled_from(["\n", "\r\n", "\nvt 0 1\nfoo 1 2 3\n"]),
)
def test_an_obj_polygon_counts_as_its_triangles(vertex_counts, separator, suffix, line_break):
    lines = [separator.join(["f", *["12/3/4"] * count]) + suffix for count in vertex_counts]
    file = io.BytesIO(line_break.join(lines).encode())
    assert sum(face_count.COUNTERS[".obj"](file)) == sum(max(0, count - 2) for count in vertex_counts)


@pytest.mark.parametrize("suffix", face_count.COUNTERS)
def test_a_damaged_file_is_left_to_its_reader(suffix, tmp_path):
    path = tmp_path / f"damaged{suffix}"
    path.write_bytes(np.random.default_rng(0).bytes(2000))
    with pytest.raises(UserError) as error:
        read_mesh(MeshFiles(path, tmp_path), np.eye(3))
    assert "at least" not in str(error.value)
