"""Training, loading and evaluating a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cpg3d.config.commands import NETWORK_EVALUATION_KEYS
from cpg3d.config.convert import AxisOptions
from cpg3d.config.loading import find_config_file, load_config, validate_config
from cpg3d.config.paths import parse_local_path, parse_model_path, parse_readable_path
from cpg3d.config.schema import EvalConfig
from cpg3d.errors import UserError
from cpg3d.runtime.processes import tune_allocator

if TYPE_CHECKING:
    from cpg3d.inference.reconstructor import Reconstructor
    from cpg3d.models.cpg3d import Parts
    from cpg3d.models.losses import LossTerm
    from cpg3d.retrieval.shape_names import RankShapes


def load(
    run: str | Path, device: str | None = None, *, parts: "Parts | None" = None, retriever: "RankShapes | None" = None
) -> "Reconstructor":
    """Load a run directory, its bundle, or `hf://OWNER/NAME` onto `device` (default: the GPU if there is one).

    `parts` are the classes that were passed to `fit`. `retriever` ranks the priors in place of the built-in one.
    """
    from cpg3d.inference.reconstructor import Reconstructor

    return Reconstructor(parse_model_path(run), device, parts, retriever)


def fit(
    config: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    parts: "Parts | None" = None,
    losses: "Mapping[str, LossTerm] | None" = None,
) -> Path:
    """Start or resume a run, as `cpg3d train` does, and return its directory. Every rank must call it.

    `config` is a preset or a YAML file, and `overrides` has dotted keys. `parts` replaces parts of the model by the
    caller's classes, and `losses` adds named terms to the loss. On a stop request, the run saves a checkpoint and
    raises SystemExit or KeyboardInterrupt, so the caller never continues with an unfinished model.
    """
    run_config = load_config(str(config), overrides or {})
    # The allocator must be configured before torch is imported.
    tune_allocator()
    from cpg3d.training.trainer import train

    is_complete = train(run_config, find_config_file(str(config)), parts, losses)
    if not is_complete:
        raise SystemExit(0)
    return run_config.run.dir


def evaluate(
    run: str | Path,
    data: str | Path,
    *,
    parts: "Parts | None" = None,
    retriever: "RankShapes | None" = None,
    **options: Any,
) -> dict[str, Any]:
    """Return the result of `cpg3d evaluate --json`. `options` are the command's, such as `split="val"` or `views=4`."""
    from cpg3d.evaluation.evaluator import Evaluator
    from cpg3d.evaluation.summary import summarize_samples
    from cpg3d.runtime.distributed import DistributedContext

    config = validate_config(EvalConfig, options, "options")
    evaluator = Evaluator(
        parse_model_path(run), parse_readable_path(data), config, DistributedContext(), parts, retriever
    )
    samples = evaluator.run()
    evaluator.context.close()
    return summarize_samples(evaluator, samples)


def evaluate_predictions(
    directory: str | Path, data: str | Path, *, up: str | None = None, front: str | None = None, **options: Any
) -> dict[str, Any]:
    """Return the result of `cpg3d evaluate --predictions --json`. `options` are the command's, such as `views=1`."""
    from cpg3d.evaluation.prediction_evaluator import PredictionEvaluator
    from cpg3d.evaluation.summary import summarize_samples
    from cpg3d.runtime.distributed import DistributedContext

    if keys := options.keys() & NETWORK_EVALUATION_KEYS:
        raise UserError(f"options: {min(keys)} does not apply to predictions")
    config = validate_config(EvalConfig, options, "options")
    axis_options = validate_config(AxisOptions, {"up": up, "front": front}, "options")
    context = DistributedContext()
    evaluator = PredictionEvaluator(
        parse_local_path(directory), parse_readable_path(data), config, context, axis_options
    )
    samples = evaluator.run()
    context.close()
    return summarize_samples(evaluator, samples)
