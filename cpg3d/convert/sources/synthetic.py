"""Procedural furniture. Each piece stands on y = 0 and faces +x, so x is depth, y is height and z is width.

The order of the random draws is part of the output: changing it changes every seeded dataset.
"""

import colorsys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from cpg3d.config.convert import ConvertConfig
from cpg3d.convert.mesh_conversion import convert_mesh
from cpg3d.convert.records import LoadedShape, ShapeEntry
from cpg3d.convert.splits import compute_seeded_hash
from cpg3d.geometry.mesh import Mesh

DEFAULT_VIEW_COUNT = 8
LATHE_SEGMENT_COUNT = 24
PILLOW_COLOUR = (0.9, 0.9, 0.88)

type Colour = tuple[float, float, float]
type Interval = tuple[float, float]


def list_entries(config: ConvertConfig) -> list[ShapeEntry]:
    categories = list(FURNITURE_GENERATORS)
    entries = []
    for index in range(config.shapes):
        category = categories[index % len(categories)]
        shape_id = f"{category}_{index:05d}"
        load = partial(generate_shape, category, compute_seeded_hash(config.seed, shape_id), config)
        entries.append(ShapeEntry(category=category, id=shape_id, split=None, load=load))
    return entries


def generate_shape(category: str, seed: int, config: ConvertConfig) -> LoadedShape:
    rng = np.random.default_rng(seed)
    body_colour = _sample_colour(rng)
    trim_colour = _sample_colour(rng)
    components = list(FURNITURE_GENERATORS[category](rng, body_colour, trim_colour))
    return convert_mesh(
        Mesh.from_parts(components),
        resolutions=config.stored_resolutions,
        view_count=config.views or DEFAULT_VIEW_COUNT,
        has_photo_style=config.has_photo_style,
        rng=rng,
    )


def _sample_colour(rng: Generator) -> Colour:
    return colorsys.hsv_to_rgb(h=rng.random(), s=rng.uniform(0.1, 0.7), v=rng.uniform(0.35, 0.9))


def _make_interval(radius: float, centre: float = 0) -> Interval:
    return centre - radius, centre + radius


def _build_loft(rings: np.ndarray, colour: Colour) -> Mesh:
    """Return the closed solid through the convex cross-sections `rings`, (ring count, vertices per ring, 3)."""
    indices = np.arange(rings[..., 0].size).reshape(rings.shape[:2])
    next_indices = np.roll(indices, -1, axis=1)
    # Two triangles for each quad between consecutive rings.
    faces = [
        np.stack([indices[:-1], next_indices[:-1], next_indices[1:]], axis=-1).reshape(-1, 3),
        np.stack([indices[:-1], next_indices[1:], indices[1:]], axis=-1).reshape(-1, 3),
    ]
    # A triangle fan closes each end.
    for ring in (indices[0], indices[-1]):
        faces.append(np.stack([np.full(len(ring) - 2, ring[0]), ring[1:-1], ring[2:]], axis=-1))
    return Mesh.from_arrays(rings.reshape(-1, 3), np.concatenate(faces), colour)


def _build_box(x: Interval, y: Interval, z: Interval, colour: Colour, shear: float = 0) -> Mesh:
    """Return an axis-aligned box whose top face is shifted by `shear` towards -x."""
    footprint = [(x[0], z[0]), (x[1], z[0]), (x[1], z[1]), (x[0], z[1])]
    bottom_ring = [(corner_x, y[0], corner_z) for corner_x, corner_z in footprint]
    top_ring = [(corner_x - shear, y[1], corner_z) for corner_x, corner_z in footprint]
    return _build_loft(np.array([bottom_ring, top_ring]), colour)


def _build_lathe(profile: Sequence[tuple[float, float]], colour: Colour, x: float = 0, z: float = 0) -> Mesh:
    """Revolve the (height, radius) points of `profile` about the vertical axis through (`x`, `z`)."""
    angles = np.linspace(0, 2 * np.pi, LATHE_SEGMENT_COUNT, endpoint=False)
    rings = [
        [(x + radius * np.cos(angle), height, z + radius * np.sin(angle)) for angle in angles]
        for height, radius in profile
    ]
    return _build_loft(np.array(rings), colour)


def _generate_legs(
    rng: Generator, half_depth: float, half_width: float, height: float, colour: Colour
) -> Iterator[Mesh]:
    """Yield four round or square legs, inside the corners of the footprint."""
    radius = rng.uniform(0.02, 0.045)
    is_round = rng.random() < 0.5
    for x in (radius - half_depth, half_depth - radius):
        for z in (radius - half_width, half_width - radius):
            if is_round:
                yield _build_lathe([(0, radius * 0.7), (height, radius)], colour, x, z)
            else:
                yield _build_box(_make_interval(radius, x), (0, height), _make_interval(radius, z), colour)


def _generate_pedestal(rng: Generator, base_radius: float, height: float, colour: Colour) -> Mesh:
    stem_radius = rng.uniform(0.02, 0.06)
    return _build_lathe([(0, base_radius), (0.03, base_radius), (0.07, stem_radius), (height, stem_radius)], colour)


def _generate_chair(rng: Generator, body_colour: Colour, trim_colour: Colour) -> Iterator[Mesh]:
    half_depth = rng.uniform(0.2, 0.3)
    half_width = rng.uniform(0.2, 0.32)
    seat_height = rng.uniform(0.35, 0.5)
    height = rng.uniform(0.8, 1.1)
    seat_thickness = rng.uniform(0.04, 0.12)
    shear = rng.uniform(0, 0.12)
    full_width = _make_interval(half_width)

    if rng.random() < 0.75:
        yield from _generate_legs(rng, half_depth, half_width, seat_height, trim_colour)
    else:
        yield _generate_pedestal(rng, half_width, seat_height, trim_colour)
    yield _build_box(_make_interval(half_depth), (seat_height, seat_height + seat_thickness), full_width, body_colour)

    # The backrest is solid, or slats under a top rail.
    back_x = (-half_depth, 0.06 - half_depth)
    if rng.random() < 0.6:
        yield _build_box(back_x, (seat_height, height), full_width, body_colour, shear)
    else:
        for slat_z in np.linspace(0.025 - half_width, half_width - 0.025, rng.integers(2, 6)):
            yield _build_box(back_x, (seat_height, height), _make_interval(0.025, slat_z), trim_colour, shear)
        yield _build_box((back_x[0] - shear, back_x[1] - shear), (height - 0.1, height), full_width, body_colour)

    has_armrests = rng.random() < 0.4
    if has_armrests:
        arm_height = seat_height + 0.25
        arm_x = (-half_depth - shear / 2, half_depth)
        post_x = (half_depth - 0.05, half_depth)
        for z in (-half_width, half_width):
            yield _build_box(arm_x, _make_interval(0.02, arm_height), _make_interval(0.03, z), trim_colour)
            yield _build_box(post_x, (seat_height, arm_height), _make_interval(0.025, z), trim_colour)


def _generate_table(rng: Generator, body_colour: Colour, trim_colour: Colour) -> Iterator[Mesh]:
    half_depth = rng.uniform(0.25, 0.45)
    half_width = rng.uniform(0.4, 0.8)
    height = rng.uniform(0.35, 0.8)
    top_thickness = rng.uniform(0.03, 0.09)
    style = ("round", "desk", "legs and shelf", "legs")[rng.integers(4)]
    full_depth = _make_interval(half_depth)

    if style == "round":
        yield _build_lathe([(height, half_width), (height + top_thickness, half_width)], body_colour)
        yield _generate_pedestal(rng, half_width / 2, height, trim_colour)
        return
    yield _build_box(full_depth, (height, height + top_thickness), _make_interval(half_width), body_colour)
    if style == "desk":
        support_width = rng.choice([0.04, 0.35])
        yield _build_box(full_depth, (0, height), (-half_width, 0.04 - half_width), trim_colour)
        yield _build_box(full_depth, (0, height), (half_width - support_width, half_width), trim_colour)
    else:
        yield from _generate_legs(rng, half_depth - 0.02, half_width - 0.02, height, trim_colour)
    if style == "legs and shelf":
        shelf_y = _make_interval(0.015, height / 3)
        yield _build_box(_make_interval(half_depth - 0.03), shelf_y, _make_interval(half_width - 0.03), body_colour)


def _generate_sofa(rng: Generator, body_colour: Colour, trim_colour: Colour) -> Iterator[Mesh]:
    half_depth = rng.uniform(0.35, 0.5)
    half_width = rng.uniform(0.45, 1.1)
    leg_height = rng.uniform(0.03, 0.16)
    seat_height = rng.uniform(0.35, 0.5)
    height = rng.uniform(0.7, 1)
    arm_width = rng.uniform(0.08, 0.22)
    full_width = _make_interval(half_width)
    seat_y = (leg_height, seat_height)

    yield from _generate_legs(rng, half_depth, half_width, leg_height, trim_colour)
    yield _build_box(_make_interval(half_depth), seat_y, full_width, body_colour)
    shear = rng.uniform(0, 0.1)
    yield _build_box((-half_depth, 0.22 - half_depth), (seat_height, height), full_width, body_colour, shear)
    has_armrests = rng.random() < 0.8
    if has_armrests:
        arm_y = (leg_height, rng.uniform(seat_height + 0.1, height))
        for z in (-half_width, half_width):
            yield _build_box(_make_interval(half_depth + 0.01), arm_y, _make_interval(arm_width / 2, z), trim_colour)
    has_chaise = half_width > 0.8 and rng.random() < 0.4
    if has_chaise:
        yield _build_box((half_depth, half_depth + 0.6), seat_y, (half_width - 0.65, half_width), body_colour)


def _generate_bed(rng: Generator, body_colour: Colour, trim_colour: Colour) -> Iterator[Mesh]:
    half_width = rng.uniform(0.4, 0.9)
    leg_height = rng.uniform(0.05, 0.25)
    mattress_height = rng.uniform(0.35, 0.6)
    headboard_height = rng.uniform(0.7, 1.3)
    board_z = _make_interval(half_width + 0.02)
    pillow_y = (mattress_height, mattress_height + 0.1)

    yield from _generate_legs(rng, 1, half_width, leg_height, trim_colour)
    yield _build_box((-1, 1), (leg_height, mattress_height), _make_interval(half_width), body_colour)
    yield _build_box((-1.08, -1), (0, headboard_height), board_z, trim_colour)
    yield _build_box((-0.95, -0.6), pillow_y, _make_interval(half_width * 0.8), PILLOW_COLOUR)
    has_footboard = rng.random() < 0.5
    if has_footboard:
        yield _build_box((1, 1.07), (0, rng.uniform(mattress_height, headboard_height)), board_z, trim_colour)


def _generate_shelf(rng: Generator, body_colour: Colour, trim_colour: Colour) -> Iterator[Mesh]:
    half_depth = rng.uniform(0.14, 0.25)
    half_width = rng.uniform(0.3, 0.7)
    height = rng.uniform(0.8, 1.9)
    half_thickness = rng.uniform(0.015, 0.03)
    full_width = _make_interval(half_width)

    for y in np.linspace(half_thickness, height - half_thickness, rng.integers(3, 7)):
        yield _build_box(_make_interval(half_depth), _make_interval(half_thickness, y), full_width, body_colour)
    for z in np.linspace(-half_width, half_width, rng.integers(2, 4)):
        yield _build_box(
            _make_interval(half_depth + 0.005), (0, height), _make_interval(half_thickness, z), trim_colour
        )
    has_back_panel = rng.random() < 0.6
    if has_back_panel:
        yield _build_box((-half_depth - 0.02, -half_depth), (0, height), full_width, trim_colour)


def _generate_cabinet(rng: Generator, body_colour: Colour, trim_colour: Colour) -> Iterator[Mesh]:
    half_depth = rng.uniform(0.18, 0.35)
    half_width = rng.uniform(0.25, 0.8)
    leg_height = rng.uniform(0.02, 0.3)
    height = rng.uniform(0.6, 1.8)

    yield from _generate_legs(rng, half_depth, half_width, leg_height, trim_colour)
    yield _build_box(_make_interval(half_depth), (leg_height, height), _make_interval(half_width), body_colour)
    for bottom, top in pairwise(np.linspace(leg_height, height, rng.integers(2, 6))):
        drawer_y = (bottom + 0.02, top - 0.02)
        handle_y = _make_interval(0.012, (bottom + top) / 2)
        yield _build_box((half_depth, half_depth + 0.015), drawer_y, _make_interval(half_width - 0.03), trim_colour)
        yield _build_box((half_depth, half_depth + 0.04), handle_y, _make_interval(0.06), body_colour)


def _generate_lamp(rng: Generator, body_colour: Colour, trim_colour: Colour) -> Iterator[Mesh]:
    base_radius = rng.uniform(0.1, 0.22)
    shade_bottom = rng.uniform(0.3, 1.1)
    shade_height = rng.uniform(0.2, 0.4)
    shade_radius = rng.uniform(0.15, 0.32)
    taper = rng.uniform(0.3, 1)
    arm_length = float(rng.choice([0, rng.uniform(0.2, 0.45)], p=[0.7, 0.3]))
    arm_height = shade_bottom + shade_height / 2
    shade_profile = [(shade_bottom, shade_radius), (shade_bottom + shade_height, shade_radius * taper)]

    yield _generate_pedestal(rng, base_radius, arm_height, trim_colour)
    yield _build_box((-0.02, arm_length + 0.02), _make_interval(0.02, arm_height), _make_interval(0.02), trim_colour)
    yield _build_lathe(shade_profile, body_colour, x=arm_length)


def _generate_vase(rng: Generator, body_colour: Colour, trim_colour: Colour) -> Iterator[Mesh]:
    # The profile is the quartic through five radii at equal height intervals.
    control_radii = rng.uniform([0.1, 0.2, 0.12, 0.05, 0.06], [0.25, 0.42, 0.4, 0.2, 0.28])
    height = rng.uniform(0.5, 1.2)
    positions = np.linspace(0, 4, 17)
    radii = np.polyval(np.polyfit(range(5), control_radii, 4), positions).clip(min=0.04)
    rim_radius = radii[-1] + 0.015

    yield _build_lathe(list(zip(positions / 4 * height, radii, strict=True)), body_colour)
    yield _build_lathe([(height, rim_radius), (height + 0.03, rim_radius)], trim_colour)


def generate_monitor(rng: Generator, body_colour: Colour, trim_colour: Colour) -> Iterator[Mesh]:
    """Yield a screen on a stand. It is a reference shape of the axis check, and not a class of the dataset."""
    screen_bottom = rng.uniform(0.06, 0.25)
    screen_top = screen_bottom + rng.uniform(0.55, 0.85)
    screen_depth = rng.uniform(0.03, 0.12)
    base_x = _make_interval(rng.uniform(0.1, 0.22), rng.uniform(-0.08, 0))
    base_z = _make_interval(rng.uniform(0.15, 0.35))

    yield _build_box((0, screen_depth), (screen_bottom, screen_top), _make_interval(0.5), body_colour)
    yield _build_box((-0.05, 0), (0, screen_bottom + 0.25), _make_interval(0.06), trim_colour)
    yield _build_box(base_x, (0, 0.03), base_z, trim_colour)


FURNITURE_GENERATORS: dict[str, Callable[[Generator, Colour, Colour], Iterator[Mesh]]] = {
    "chair": _generate_chair,
    "table": _generate_table,
    "sofa": _generate_sofa,
    "bed": _generate_bed,
    "shelf": _generate_shelf,
    "cabinet": _generate_cabinet,
    "lamp": _generate_lamp,
    "vase": _generate_vase,
}
"""For each class, a function of (rng, body colour, trim colour) that yields the components of a random piece."""
