"""Converting data, and adding shapes or priors to a dataset: `cpg3d shard`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from cpg3d.config.commands import PriorsOptions
from cpg3d.config.convert import SOURCE_SPECIFIC_KEYS, AddConfig, ConvertConfig, DatasetConfig
from cpg3d.config.loading import apply_overrides, load_recipe, validate_config
from cpg3d.config.paths import parse_local_path
from cpg3d.errors import UserError

if TYPE_CHECKING:
    from cpg3d.convert.build import ListedSource
    from cpg3d.retrieval.shape_names import RankShapes


def convert_dataset(source: str | Path, root: str | Path | None = None, **options: Any) -> Path:
    """Convert the directory `root` and fit its priors, as `cpg3d shard` does. Return the dataset's location.

    `source` is a kind of input, such as "meshes", or a recipe file. `options` are a recipe's keys, such as
    `out="shards/mine"`, `views=8` or `retriever={"match": False}`.
    """
    if root is not None:
        options["root"] = root
    config: DatasetConfig
    if source in SOURCE_SPECIFIC_KEYS:
        config = validate_config(ConvertConfig, apply_overrides({"source": source}, options), "options")
    else:
        config = load_recipe(parse_local_path(source), options)
    run_conversion(config)
    return config.out


def add_to_dataset(data: str | Path, meshes: str | Path, **options: Any) -> None:
    """Add the directory `meshes` to a dataset, as `cpg3d shard add` does. `options` are as in `convert_dataset`."""
    run_conversion(validate_config(AddConfig, apply_overrides({"out": data, "root": meshes}, options), "options"))


def run_conversion(config: DatasetConfig | AddConfig) -> None:
    from cpg3d.preparation.conversion import add_meshes_to_dataset, write_dataset

    if isinstance(config, AddConfig):
        add_meshes_to_dataset(config, _attach_photos)
    else:
        write_dataset(config, _attach_photos)


def _attach_photos(source: "ListedSource") -> "ListedSource":
    if not source.config.photos:
        return source
    from cpg3d.inference.photo_views import attach_photos

    return attach_photos(source)


def add_priors(data: str | Path, rankings: "str | Path | RankShapes | None" = None, **options: Any) -> str:
    """Add a prior set to a dataset, as `cpg3d shard priors` does, and return the set's name.

    `rankings` is a file of ranked priors, or a function that ranks them. Without it, the built-in retriever is fitted.
    `options` are `allow_overfit`, and the keys of a recipe's `retriever`, such as `match=False`.
    """
    if "task" in options:
        raise UserError("options: task applies only to the command")
    values = {"data": data, "allow_overfit": options.pop("allow_overfit", False), "retriever": options}
    if callable(rankings):
        return run_prior_job(validate_config(PriorsOptions, values, "options"), rankings)
    return run_prior_job(validate_config(PriorsOptions, values | {"rankings": rankings}, "options"))


def run_prior_job(options: PriorsOptions, rank_shapes: "RankShapes | None" = None) -> str:
    """Return the new set's name, or "" if `options.task` has only extracted features."""
    from cpg3d.preparation.conversion import prepare_priors

    rankings = rank_shapes or options.rankings
    if not rankings:
        return prepare_priors(options.data, options.retriever, options.task)
    from cpg3d.preparation.prior_import import import_priors

    return import_priors(options.data, rankings, options.retriever, options.allow_overfit)
