import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpg3d.geometry.camera import (
    GLTF_ROTATION,
    Pose,
    crop_cameras,
    from_r2n2,
    look_at,
    mirror_cameras,
    project_points,
    to_camera_matrices,
    to_pose_vectors,
    to_r2n2,
)

SEEDS = st.integers(0, 10**6)
MIN_POSE = Pose(azimuth=-3, elevation=-1.4, roll=-1, log_distance=0, log_scale=-1, x=-1, y=-1)
MAX_POSE = Pose(azimuth=3, elevation=1.4, roll=1, log_distance=2, log_scale=1, x=1, y=1)


@given(SEEDS)
def test_pose_round_trip_in_numpy_and_torch(seed):
    pose = np.random.default_rng(seed).uniform(MIN_POSE, MAX_POSE)
    camera = to_camera_matrices(pose)
    assert to_pose_vectors(camera) == pytest.approx(pose)
    assert to_camera_matrices(torch.tensor(pose), torch).numpy() == pytest.approx(camera)


@given(SEEDS)
def test_cropped_and_mirrored_camera_transforms_points_and_has_a_pose(seed):
    rng = np.random.default_rng(seed)
    camera = to_camera_matrices(rng.uniform(MIN_POSE, MAX_POSE))
    points = rng.uniform(-0.5, 0.5, (9, 3))
    centre = rng.normal(size=2)
    half_size = rng.uniform(0.2, 3, 1)
    image_points, _ = project_points(camera, points)

    transformed_camera = mirror_cameras(crop_cameras(camera, centre, half_size))
    actual, _ = project_points(transformed_camera, points * [1, 1, -1])

    assert actual == pytest.approx((image_points - centre) / half_size * [-1, 1])
    assert to_camera_matrices(to_pose_vectors(transformed_camera)) == pytest.approx(transformed_camera)


def test_frontal_camera_projects_y_up_and_z_left():
    camera = look_at(azimuth=0, elevation=0, distance=2, field_of_view=90)
    image_points, depths = project_points(camera, np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]]))
    assert image_points == pytest.approx(np.array([[0, -0.5], [-0.5, 0], [0, 0]]))
    assert depths == pytest.approx([2, 2, 1])


def test_azimuth_moves_the_camera_towards_z_and_elevation_towards_y():
    camera = look_at(azimuth=90, elevation=30, distance=2)
    _, depths = project_points(camera, np.array([[0, 1, 3**0.5 - 1e-6]]))
    assert depths == pytest.approx([0], abs=1e-5)


def test_positive_roll_rotates_the_image_clockwise():
    camera = look_at(azimuth=0, elevation=0, distance=2, field_of_view=90, roll=90)
    image_points, _ = project_points(camera, np.array([[0, 1, 0]]))
    assert image_points[0] == pytest.approx([0.5, 0])


def test_r2n2_parameters_round_trip():
    parameters = [301.5, 27, 1.2]
    assert to_r2n2(from_r2n2(parameters, diagonal=1.4), diagonal=1.4) == parameters


def test_gltf_rotation_maps_z_to_the_front():
    assert np.array_equal(GLTF_ROTATION @ [1, 2, 3], [3, 2, -1])
