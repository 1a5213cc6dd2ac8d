"""The paper's ablations, and sweeps, as rows of config overrides. A study's first row is its reference."""

import re
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from cpg3d.errors import UserError

UNSWEEPABLE_KEYS = ("train.seed", "data.without_classes")
"""All rows must agree on these, so that their scores can be paired."""
UNSPLIT_KEYS = ("data.path", "data.stage_to", "data.cache_gb", "run.dir")
"""A comma in the value of one of these keys does not separate values."""
VALUE_SEPARATOR = re.compile(r",(?![^\[]*\])")
"""A comma outside square brackets."""


class StudyRow(NamedTuple):
    label: str
    overrides: tuple[str, ...] = ()
    refitted: bool = False
    """Evaluate with the retriever and bank of all classes, in place of those that the model was trained with."""


def _make_row(label: str, *overrides: str) -> StudyRow:
    return StudyRow(label, overrides)


FULL_MODEL = _make_row("full model")
PART_ABLATIONS = {
    "refiner": "model.refiner=false",
    "shape encoder": "model.priors=0",
    "image encoder": "model.image_encoder=false",
}
"""The override that removes each part of the model."""
CLASSIFICATION_L2D = "model.image_classes=true"
SKIP_SUBSETS = ([4], [3], [2], [1], [2, 3, 4], [1, 3, 4], [1, 2, 4], [1, 2, 3])

STUDIES = {
    "structure": [FULL_MODEL, *(_make_row(f"no {part}", override) for part, override in PART_ABLATIONS.items())],
    "structure-batch": [
        FULL_MODEL,
        *(
            _make_row(f"no {part}, batch {batch_size}", override, f"train.batch_size={batch_size}")
            for part, override in PART_ABLATIONS.items()
            for batch_size in (35, 29, 8)
        ),
    ],
    "losses": [
        _make_row("BCEs + L2D + L3D"),
        _make_row("BCEs", "loss.l2d=0", "loss.l3d=0"),
        _make_row("BCEs + L2D(CE)", CLASSIFICATION_L2D, "loss.l3d=0"),
        _make_row("BCEs + L3D", "loss.l2d=0"),
        _make_row("BCEs + L2D(CE) + L3D", CLASSIFICATION_L2D),
        _make_row("BCEs + L2D", "loss.l3d=0"),
    ],
    "skips": [
        FULL_MODEL,
        *(_make_row("skips " + " + ".join(map(str, skips)), f"model.skips={skips}") for skips in SKIP_SUBSETS),
    ],
    "fusion": [
        FULL_MODEL,
        *(_make_row(kind, f"model.fusion.kind={kind}") for kind in ("add", "concat", "mean", "max")),
    ],
    "batch": [FULL_MODEL, *(_make_row(f"batch {size}", f"train.batch_size={size}") for size in (4, 8, 16, 35))],
    "priors": [FULL_MODEL, *(_make_row(f"{count} priors", f"model.priors={count}") for count in (0, 1, 3, 7, 10))],
    "mismatched": [
        _make_row("10 priors", "model.priors=10"),
        *(
            _make_row(f"{count} mismatched", "model.priors=10", f"data.mismatched_priors={count}")
            for count in (1, 3, 5, 10)
        ),
    ],
    "printed": [
        FULL_MODEL,
        _make_row("equation 1 as printed", "loss.temperature=null"),
        _make_row("equation 6 as printed", "model.fusion.residual=side"),
    ],
    "unseen": [
        _make_row("bank without the classes"),
        StudyRow("bank with them, retriever refitted", refitted=True),
        _make_row("no priors", "model.priors=0"),
    ],
}


def build_sweep(overrides: Sequence[str]) -> tuple[list[StudyRow], list[str]]:
    """Return a row for each combination of the `key=a,b` overrides, and the overrides that have a single value."""
    sweep_axes = []
    common_overrides = []
    for override in overrides:
        key, _, text = override.partition("=")
        values = [value.strip() for value in VALUE_SEPARATOR.split(text)]
        if len(values) == 1 or key in UNSPLIT_KEYS:
            common_overrides.append(override)
        elif key in UNSWEEPABLE_KEYS:
            raise UserError(f"{key} cannot be swept: all rows are scored on the same samples and seeds")
        else:
            sweep_axes.append([f"{key}={value}" for value in values])
    if not sweep_axes:
        raise UserError(f"name a study ({', '.join(STUDIES)}), or give a key several values, as in optim.lr=1e-3,3e-3")
    rows = [StudyRow(" ".join(combination), combination) for combination in product(*sweep_axes)]
    return rows, common_overrides
