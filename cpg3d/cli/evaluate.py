"""Score a model on a dataset or on your own photos, or another method's predictions: IoU, F-score@1% and Chamfer."""

from collections.abc import Sequence

from cpg3d.cli.parsing import build_parser, get_option_label, validate_options
from cpg3d.config.commands import EvaluateOptions
from cpg3d.runtime.processes import import_and_freeze, tune_allocator


def parse_arguments(argv: Sequence[str]) -> EvaluateOptions:
    parser = build_parser(EvaluateOptions, "cpg3d evaluate", __doc__)
    options = validate_options(EvaluateOptions, vars(parser.parse_args(argv)))
    if keys := options.find_inapplicable_keys():
        key = min(keys)
        flag = "--no-baselines" if key == "baselines" else get_option_label(key, EvaluateOptions.model_fields[key])
        parser.error(f"{flag} does not go with --{options.input_key}")
    return options


def main(argv: Sequence[str]) -> None:
    options = parse_arguments(argv)
    if options.data:
        tune_allocator()
        import_and_freeze("cpg3d.evaluation.jobs")
    from cpg3d.evaluation.jobs import run_dataset_evaluation, run_photo_evaluation

    if options.data:
        run_dataset_evaluation(options)
    else:
        run_photo_evaluation(options)
