"""Train and evaluate each row of one of the paper's studies, or of a sweep. The same command resumes it."""

from collections.abc import Sequence

from cpg3d.cli.parsing import parse_options
from cpg3d.config.commands import StudyOptions
from cpg3d.experiments.studies import STUDIES
from cpg3d.experiments.study_plan import plan_study
from cpg3d.runtime.console import console
from cpg3d.runtime.ownership import write_with_checksum


def parse_arguments(argv: Sequence[str]) -> StudyOptions:
    return parse_options(StudyOptions, argv, "cpg3d study", f"{__doc__} The studies are {', '.join(STUDIES)}.")


def main(argv: Sequence[str]) -> None:
    options = parse_arguments(argv)
    plan = plan_study(options)
    from cpg3d.evaluation.reporting.tables import build_split_notes, format_latex
    from cpg3d.experiments.trials import build_comparison_table, run_study

    results = run_study(plan.configs, plan.eval_config, options.out)
    table = build_comparison_table(results)
    reference_results = next(iter(results.values()))
    notes = build_split_notes(reference_results[0])
    console.print(f"\n{plan.name}, {options.seeds} seeds")
    table.print_rows()
    console.print("\n".join(notes))
    latex_path = write_with_checksum(options.out / f"{plan.name}.tex", format_latex([table], notes), "%")
    console.print(f"table: {latex_path}")
