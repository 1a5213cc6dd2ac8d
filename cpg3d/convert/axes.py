"""The up axis and the front of mesh files, from the options and from each file's format."""

from itertools import permutations, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpg3d.config.convert import DEFAULT_FRONT, DEFAULT_UP, AxisOptions, parse_class_axes
from cpg3d.errors import UserError
from cpg3d.geometry.camera import build_axis_rotation
from cpg3d.storage.shapenet import resolve_class_name


class Axes(NamedTuple):
    """Two axes of a mesh file, each with its sign, such as "+z" and "-y"."""

    up: str
    front: str

    @property
    def rotation(self) -> np.ndarray:
        """The (3, 3) rotation from the file's coordinates to world space."""
        return build_axis_rotation(self.up, self.front)


DEFAULT_AXES = Axes(DEFAULT_UP, DEFAULT_FRONT)
Z_UP_AXES = Axes("+z", "-y")
"""The convention of 3MF, of Blender, and of the STL and PLY files that cpg3d exports."""
FORMAT_AXES = {
    ".glb": DEFAULT_AXES,
    ".gltf": DEFAULT_AXES,
    ".dae": DEFAULT_AXES,
    ".fbx": DEFAULT_AXES,
    ".3mf": Z_UP_AXES,
}
"""By suffix, the axes of the formats that define them. Assimp rotates a DAE or an FBX from the axes in its header."""
ALL_AXES = [
    Axes(up_sign + up_name, front_sign + front_name)
    for up_name, front_name in permutations("xyz", 2)
    for up_sign, front_sign in product("+-", repeat=2)
]


def normalize_axis(axis: str) -> str:
    """Return `axis` with an explicit sign."""
    return axis if axis[0] in "+-" else f"+{axis}"


def get_format_axes(path: Path) -> Axes:
    return FORMAT_AXES.get(path.suffix.lower(), DEFAULT_AXES)


class AxisResolver:
    """Applies `options` to the meshes of an input whose classes are `class_names`."""

    def __init__(self, options: AxisOptions, class_names: set[str]) -> None:
        self.options = options
        self.up_by_class = _resolve_class_names("--class-up", options.class_up, class_names)
        self.front_by_class = _resolve_class_names("--class-front", options.class_front, class_names)

    def resolve_axes(self, class_name: str, default_axes: Axes) -> Axes:
        """Return the axes of a mesh. Its class's options take precedence over `up` and `front`."""
        up = self.up_by_class.get(class_name) or self.options.up or default_axes.up
        front = self.front_by_class.get(class_name) or self.options.front or default_axes.front
        if up[-1] == front[-1]:
            prefix = f"class {class_name}: " if class_name else ""
            raise UserError(
                f"{prefix}up ({up}) and front ({front}) must be different axes; give both, as in --up z --front=-y"
            )
        return Axes(normalize_axis(up), normalize_axis(front))


def _resolve_class_names(flag: str, assignments: tuple[str, ...], class_names: set[str]) -> dict[str, str]:
    """Return the axes of the `CLASS=AXIS` `assignments`, keyed by members of `class_names`."""
    axes = {resolve_class_name(name, class_names): axis for name, axis in parse_class_axes(assignments).items()}
    if unknown_names := axes.keys() - class_names:
        known_names = ", ".join(sorted(class_names - {""})) or "no classes"
        raise UserError(f"{flag}: unknown class {min(unknown_names)}; the input has {known_names}")
    return axes
