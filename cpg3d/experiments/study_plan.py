"""Expansion of the options of `cpg3d study` into validated configs, before any training starts."""

from typing import NamedTuple

from cpg3d.config.commands import StudyOptions
from cpg3d.config.loading import load_config
from cpg3d.config.schema import Config, EvalConfig
from cpg3d.errors import UserError
from cpg3d.experiments.studies import STUDIES, StudyRow, build_sweep

SWEEP_NAME = "sweep"


class StudyPlan(NamedTuple):
    name: str
    """A key of STUDIES, or SWEEP_NAME."""
    configs: dict[StudyRow, list[Config]]
    """For each row, a config for each seed."""
    eval_config: EvalConfig


def plan_study(options: StudyOptions) -> StudyPlan:
    is_sweep = options.study not in STUDIES
    rows, shared_overrides = select_rows(options.study, list(options.overrides))
    base_config = load_config(options.config, shared_overrides)
    if options.study == "unseen" and not base_config.data.without_classes:
        raise UserError("the study unseen requires the unseen classes, such as 'data.without_classes=[lamp, bed]'")

    seeds = range(base_config.train.seed, base_config.train.seed + options.seeds)
    configs = {
        row: [load_config(options.config, [*shared_overrides, *row.overrides, f"train.seed={seed}"]) for seed in seeds]
        for row in rows
    }
    # A sweep selects settings, so by default it does not use the test split.
    split = options.split or ("val" if is_sweep else "test")
    return StudyPlan(
        name=SWEEP_NAME if is_sweep else options.study,
        configs=configs,
        eval_config=EvalConfig(split=split, views=options.views, baselines=False),
    )


def select_rows(study: str, overrides: list[str]) -> tuple[list[StudyRow], list[str]]:
    """Return the rows, and the overrides that apply to all of them. `study` may be a sweep's first override."""
    if study in STUDIES:
        return STUDIES[study], overrides
    if study == SWEEP_NAME:
        return build_sweep(overrides)
    if "=" in study:
        return build_sweep([study, *overrides])
    raise UserError(f"there is no study {study}; expected a sweep, or one of {', '.join(STUDIES)}")
