"""The job of `cpg3d reconstruct`: image files in, mesh files and previews out.

Each object passes through four stages: load, reconstruct, encode and save. Loading and encoding run in a thread each,
and several threads run the networks. At most a few batches are in memory.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import batched, chain
from os.path import realpath
from pathlib import Path
from typing import Any, NamedTuple, Self

from cpg3d.bundle.format import find_bundle
from cpg3d.config.commands import ReconstructOptions
from cpg3d.config.mesh_size import check_mesh_size
from cpg3d.errors import UserError
from cpg3d.formats.images import IMAGE_SUFFIXES
from cpg3d.inference.file_names import find_masks, get_preview_path, group_images, list_input_images, make_names_unique
from cpg3d.inference.fingerprints import compute_job_fingerprint, compute_object_fingerprint
from cpg3d.inference.image_loading import LoadedImage, load_image
from cpg3d.inference.model_options import select_model_options
from cpg3d.inference.output_files import (
    EncodedResult,
    ResultDescription,
    check_result_paths,
    encode_result,
    find_current_result,
    get_output_path,
    save_result,
)
from cpg3d.inference.reconstructor import PHOTOS_PER_BATCH, Reconstructor
from cpg3d.inference.record_file import RecordFile
from cpg3d.inference.result import Reconstruction
from cpg3d.runtime.progress import track_progress
from cpg3d.runtime.signals import defer_stop_signals
from cpg3d.runtime.threads import map_in_threads, map_inference_batches


class SavedResult(NamedTuple):
    images: list[Path]
    """The object's images that could be used."""
    files: list[Path]
    """The result's files, without the preview."""
    description: ResultDescription
    is_skipped: bool
    """Whether an earlier job wrote the files."""

    @property
    def label(self) -> str:
        if len(self.images) == 1:
            return str(self.images[0])
        return f"{self.images[0]} and {len(self.images) - 1} more"

    def to_record(self) -> dict[str, Any]:
        return {"photos": list(map(str, self.images)), "files": list(map(str, self.files))} | self.description.record


class ImageFailure(NamedTuple):
    image: Path
    cause: str

    @classmethod
    def from_error(cls, image: Path, error: UserError) -> Self:
        return cls(image, str(error).removeprefix(f"{image}: "))


@dataclass
class ObjectTask:
    """The state of one object, which each stage advances."""

    stem: Path
    images: list[Path]
    """The images that have not failed."""
    failures: list[ImageFailure] = field(default_factory=list)
    fingerprint: str | None = None
    current_result: ResultDescription | None = None
    """An earlier job's result with this fingerprint. The other stages skip such an object."""
    loaded_images: dict[Path, LoadedImage] = field(default_factory=dict)
    reconstruction: Reconstruction | None = None
    encoded_result: EncodedResult | None = None

    def reject_image(self, image: Path, error: UserError) -> None:
        self.failures.append(ImageFailure.from_error(image, error))
        self.images.remove(image)
        # The next job must try the image again, and report its failure.
        self.fingerprint = None


def reconstruct_files(options: ReconstructOptions) -> Generator[SavedResult | ImageFailure]:
    """Reconstruct and save each object whose result is not up to date, yielding each result and each failure.

    A failure does not stop the other images. If there was one, a UserError is raised after all files are written.
    """
    job = FileJob(options)
    failure_count = 0
    with closing(job.process_objects()) as outcomes:
        for outcome in outcomes:
            if isinstance(outcome, ImageFailure):
                failure_count += 1
            yield outcome
    if failure_count:
        raise UserError(f"{failure_count} of {len(job.image_names)} images failed")


class FileJob:
    """Construction checks the options and the paths, and then loads the model.

    An object's stem is its output path without a suffix.
    """

    def __init__(self, options: ReconstructOptions) -> None:
        self.options = options
        check_mesh_size(options.size, options.format, height=options.height, max_faces=options.max_faces)
        if options.json_file and options.json_file.suffix.lower() in IMAGE_SUFFIXES:
            raise UserError(f"--json takes the file to write, and would replace the image {options.json_file}")
        self.record_file = RecordFile(options.json_file) if options.json_file else None
        self.image_names = list_input_images(options.images)
        self.mask_candidates = find_masks(self.image_names, options.mask) if options.mask else {}
        if options.together:
            images_by_name = group_images(options.images)
        else:
            images_by_name = {name: [image] for image, name in make_names_unique(self.image_names).items()}
        self.images_by_stem = {options.out / name: images for name, images in images_by_name.items()}
        self.check_outputs()

        # This precedes loading the model, so that a result never has the fingerprint of a newer one.
        bundle_directory = find_bundle(options.run)
        self.fingerprint = compute_job_fingerprint(options, bundle_directory)
        self.model = Reconstructor(bundle_directory)
        self.model_options = select_model_options(options)
        self.model.reconstruct_objects([], **self.model_options)

    def check_outputs(self) -> None:
        preview_paths = {realpath(get_preview_path(stem)) for stem in self.images_by_stem}
        if conflicts := preview_paths & set(map(realpath, self.image_names)):
            raise UserError(f"{min(conflicts)} is an input, and a preview would replace it; choose another --out")
        if not self.options.overwrite:
            for stem in self.images_by_stem:
                check_result_paths(stem, self.options.format)

    def process_objects(self) -> Generator[SavedResult | ImageFailure]:
        batch_size = max(1, PHOTOS_PER_BATCH // max(map(len, self.images_by_stem.values())))
        with ExitStack() as stack:
            if self.record_file:
                stack.callback(self.record_file.close)
            loaded_tasks = map_in_threads(self.load_object, self.images_by_stem, batch_size)
            stack.callback(loaded_tasks.close)
            batch_count = math.ceil(len(self.images_by_stem) / batch_size)
            batches = map_inference_batches(self.reconstruct_batch, batched(loaded_tasks, batch_size), batch_count)
            stack.callback(batches.close)
            tasks = map_in_threads(self.encode_object, chain.from_iterable(batches), batch_size)
            stack.callback(tasks.close)
            if len(self.images_by_stem) > batch_size:
                tasks = track_progress(tasks, len(self.images_by_stem), "reconstructing")
                stack.callback(tasks.close)
            for task in tasks:
                yield from task.failures
                yield from self.save_object(task)
            # A complete job replaces an earlier job's records even if every image failed.
            if self.record_file:
                self.record_file.open()

    def load_object(self, stem: Path) -> ObjectTask:
        task = ObjectTask(stem, list(self.images_by_stem[stem]))
        # An error of `get_mask` is reported below.
        with suppress(UserError):
            masks = filter(None, map(self.get_mask, task.images))
            task.fingerprint = compute_object_fingerprint(self.fingerprint, [*task.images, *masks])
        if task.fingerprint:
            task.current_result = find_current_result(stem, self.options.format, task.fingerprint)
        if task.current_result:
            return task
        for image in self.images_by_stem[stem]:
            try:
                task.loaded_images[image] = load_image(image, self.get_mask(image), self.options.box)
            except UserError as error:
                task.reject_image(image, error)
        return task

    def get_mask(self, image: Path) -> Path | None:
        if not self.options.mask:
            return None
        candidates = self.mask_candidates[image]
        if len(candidates) != 1:
            raise UserError(
                f"{self.options.mask} has {len(candidates)} masks named {self.image_names[image]}; expected exactly one"
            )
        return candidates[0]

    def reconstruct_batch(self, tasks: Sequence[ObjectTask]) -> Sequence[ObjectTask]:
        loaded_images = {path: image for task in tasks for path, image in task.loaded_images.items()}
        outcomes = self.model.preprocessor.preprocess_batch(
            list(loaded_images.values()), self.options.remove_background
        )
        outcomes_by_path = dict(zip(loaded_images, outcomes, strict=True))
        pending_tasks = []
        objects = []
        for task in tasks:
            photos = []
            for path in task.loaded_images:
                outcome = outcomes_by_path[path]
                if isinstance(outcome, UserError):
                    task.reject_image(path, outcome)
                else:
                    photos.append(outcome)
            task.loaded_images.clear()
            if photos:
                pending_tasks.append(task)
                objects.append(photos)
        if objects:
            reconstructions = self.model.reconstruct_objects(objects, **self.model_options)
            for task, reconstruction in zip(pending_tasks, reconstructions, strict=True):
                task.reconstruction = reconstruction
        return tasks

    def encode_object(self, task: ObjectTask) -> ObjectTask:
        if task.reconstruction:
            try:
                task.encoded_result = encode_result(task.reconstruction, task.stem, self.options, task.fingerprint)
            except UserError as error:
                task.reject_image(task.images[0], error)
            task.reconstruction = None
        return task

    def save_object(self, task: ObjectTask) -> Iterator[SavedResult | ImageFailure]:
        """Write the object's files and append its record. A signal cannot separate the two."""
        description = task.encoded_result.description if task.encoded_result else task.current_result
        if description is None:
            return
        files = [get_output_path(task.stem, file_format) for file_format in dict.fromkeys(self.options.format)]
        outcome: SavedResult | ImageFailure = SavedResult(task.images, files, description, not task.encoded_result)
        with defer_stop_signals():
            if task.encoded_result:
                try:
                    save_result(task.encoded_result, task.stem, self.options.overwrite)
                except UserError as error:
                    outcome = ImageFailure.from_error(task.images[0], error)
            if self.record_file and isinstance(outcome, SavedResult):
                self.record_file.append_record(outcome.to_record())
        yield outcome
