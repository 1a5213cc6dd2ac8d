"""Finding input images and masks, and deriving output names from them.

An image's name is its path relative to the directory that was given, or its file name, without the suffix.
"""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cpg3d.config.schema import MAX_PHOTOS_PER_OBJECT
from cpg3d.errors import UserError
from cpg3d.formats.discovery import find_files
from cpg3d.formats.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES, is_image_file
from cpg3d.runtime.logging import emit_warning

PREVIEW_SUFFIX = ".preview.png"


def get_preview_path(stem: Path) -> Path:
    return Path(f"{stem}{PREVIEW_SUFFIX}")


def normalize_name(name: Path) -> str:
    """Return a key for comparing names on file systems that ignore case and Unicode normalization forms."""
    return unicodedata.normalize("NFC", str(name)).casefold()


def list_images(directory: Path) -> dict[Path, Path]:
    """Return the name of each image under `directory`, by path, whatever its suffix. Previews are skipped."""
    hidden_images = []

    def collect_hidden_image(path: Path) -> None:
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.endswith(PREVIEW_SUFFIX):
            hidden_images.append(path)

    files = find_files(directory, suffixes=None, on_hidden=collect_hidden_image)
    files = [path for path in files if not path.name.endswith(PREVIEW_SUFFIX)]
    if hidden_images:
        emit_warning(
            f"{directory}: skipped {len(hidden_images)} hidden image(s), such as "
            f"{min(hidden_images).relative_to(directory)}"
        )
    if unsupported_paths := [path for path in files if path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES]:
        emit_warning(
            f"{directory}: skipped {len(unsupported_paths)} image(s) in unsupported formats, such as "
            f"{unsupported_paths[0].name}; convert them to JPEG or PNG"
        )
    # A broken link without a suffix may have pointed to a directory of images. Reading it reports the error.
    paths = [path for path in files if is_image_file(path) or not (path.suffix or path.exists())]
    if not paths:
        raise UserError(f"{directory}: no images found")
    return {path: path.relative_to(directory).with_suffix("") for path in paths}


def list_input_images(inputs: Sequence[Path]) -> dict[Path, Path]:
    """Return the name of each image, by path, for `inputs` that are files or directories. Repeats are skipped."""
    names = {}
    absolute_paths = set()
    for input_path in inputs:
        input_names = list_images(input_path) if input_path.is_dir() else {input_path: Path(input_path.stem)}
        for path, name in input_names.items():
            absolute_path = os.path.abspath(path)  # noqa: PTH100 - two symlinks to one file count as two images
            if absolute_path not in absolute_paths:
                absolute_paths.add(absolute_path)
                names[path] = name
    return names


def make_names_unique(names: dict[Path, Path]) -> dict[Path, Path]:
    """Paths that share a name keep their suffixes, and also get a number if they still collide."""
    counts = Counter(map(normalize_name, names.values()))
    used_names = {name for name, count in counts.items() if count == 1}
    unique_names = {}
    for path, name in names.items():
        if counts[normalize_name(name)] == 1:
            unique_names[path] = name
            continue
        candidate = name.with_name(path.name)
        number = 1
        while normalize_name(candidate) in used_names:
            number += 1
            candidate = name.with_name(f"{path.name}-{number}")
        used_names.add(normalize_name(candidate))
        unique_names[path] = candidate
    return unique_names


def group_images(inputs: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return each object's images, by the object's name.

    The files in `inputs` are one object, named after the first in sorted order. Each directory or subdirectory that
    contains images is another, named after the directory.
    """
    input_files = {path for path in inputs if not path.is_dir()}
    first_file = min(input_files, default=Path())
    groups: dict[Path, list[Path]] = {}
    group_names: dict[Path, Path] = {}
    for path, name in list_input_images(inputs).items():
        if path in input_files:
            key = first_file
            group_name = Path(first_file.stem)
        else:
            key = path.parent
            group_name = name.parent if name.parent.name else Path(key.resolve().name)
        group_names.setdefault(key, group_name)
        groups.setdefault(key, []).append(path)

    for key, images in groups.items():
        if len(images) > MAX_PHOTOS_PER_OBJECT:
            raise UserError(f"{key}: {len(images)} photos of one object, and the limit is {MAX_PHOTOS_PER_OBJECT}")
    return {name: groups[key] for key, name in make_names_unique(group_names).items()}


def find_masks(image_names: dict[Path, Path], mask_path: Path) -> dict[Path, list[Path]]:
    """Return each image's candidate masks: the file `mask_path`, or those with its name in that directory."""
    if not mask_path.is_dir():
        return {image: [mask_path] for image in image_names}
    masks_by_name: dict[str, list[Path]] = {}
    for mask, name in list_images(mask_path).items():
        masks_by_name.setdefault(normalize_name(name), []).append(mask)
    return {image: masks_by_name.get(normalize_name(name), []) for image, name in image_names.items()}
