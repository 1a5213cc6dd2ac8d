"""The `size`, `height` and `max_faces` of an exported mesh: their units and their valid ranges."""

from collections.abc import Collection
from numbers import Integral

from cpg3d.errors import UserError

MILLIMETRES_PER_METRE = 1000

MIN_SIZE = 0.001
"""Below this, adjacent vertices coincide in the 8 decimals of an OBJ file."""

MAX_SIZE = 1_000_000
"""One kilometre, in millimetres."""

MIN_GLB_SIZE = 5
"""A smaller number is almost certainly in metres, and would give a mesh that is 1,000 times too small."""

MIN_FACE_LIMIT = 100
"""The lowest `max_faces`. Decimation to fewer faces collapses the legs and panels of furniture."""


def check_mesh_size(
    size: float | None,
    formats: Collection[str | None] = (),
    *,
    height: float | None = None,
    max_faces: int | None = None,
) -> None:
    """Raise a UserError unless each of `size`, `height` and `max_faces` is None, or valid for each of `formats`."""
    if size is not None and height is not None:
        raise UserError("give size or height, not both: each sets the scale of the whole mesh")
    if size is not None:
        _check_length("size", size, formats)
    if height is not None:
        _check_length("height", height, formats)
    if max_faces is not None and not (isinstance(max_faces, Integral) and max_faces >= MIN_FACE_LIMIT):
        raise UserError(f"max_faces must be an integer of at least {MIN_FACE_LIMIT}, not {max_faces}")


def _check_length(name: str, length: float, formats: Collection[str | None]) -> None:
    if not MIN_SIZE <= length <= MAX_SIZE:
        raise UserError(f"{name} must be from {MIN_SIZE} to {MAX_SIZE}, not {length}")
    if "glb" in formats and length < MIN_GLB_SIZE:
        raise UserError(
            f"{name} is in millimetres, and must be at least {MIN_GLB_SIZE} for glb; "
            f"for {length:g} m, pass {length * MILLIMETRES_PER_METRE:g}"
        )
