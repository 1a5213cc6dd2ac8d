"""The bundle's model card.

Its text and its licence metadata are written once, and are then the user's to edit. Two parts are updated: the block
that states the bundle's geometry and terms, and the scores, as the `model-index` that the Hub displays.
"""

import re
import textwrap
from pathlib import Path
from typing import Any, cast

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from cpg3d.bundle.card_contents import BLOCK_END, BLOCK_START, CardContents
from cpg3d.bundle.format import BundleRecord
from cpg3d.migrations import migrate_card_text
from cpg3d.runtime.files import write_atomic
from cpg3d.runtime.logging import emit_warning

CARD_FILE = "README.md"
MODEL_NAME = "CPG3D"
TASK_TYPE = "image-to-3d"
DATASET_TYPE = "cpg3d"
"""Marks the results that `write_card` replaces. Results with another dataset type are the user's."""
METRIC_NAMES = {"iou": "IoU", "fscore": "F-score@1%"}
SCORE_DECIMALS = 3
CONTENTS_BLOCK_PATTERN = re.compile(rf"^{re.escape(BLOCK_START)}.*?^{re.escape(BLOCK_END)}", re.DOTALL | re.MULTILINE)

CARD_TEMPLATE = """---
library_name: cpg3d
pipeline_tag: {task_type}
---

# A CPG3D model

It turns one image of an object into a voxel shape, helped by shapes retrieved from its bank.

    cpg3d reconstruct THIS_DIRECTORY_OR_HUB_ID photo.jpg --out out

{contents_block}

## Scores

IoU at a threshold of 0.4 and F-score@1%, as means by sample. Val chose this model among those of its run.

The scores are in this card's metadata, under `model-index`.

## Limits

It knows the classes below, and the viewpoints and backgrounds of its training views. What the image does not show
is a guess, and only a match has a real size.

## Classes and settings

{settings}"""


def write_card(directory: Path, record: BundleRecord, evaluation: dict[str, Any] | None = None) -> None:
    """Create the card, or update its contents block, and its scores to those of `record` and an `evaluation` result.

    A card whose metadata cannot be parsed is left unchanged, with a warning.
    """
    path = directory / CARD_FILE
    exists = path.exists()
    contents = CardContents(directory, record)
    contents_block = contents.format_block()
    content = path.read_bytes().decode(errors="surrogateescape") if exists else format_card(record, contents_block)
    try:
        card = ModelCard(content)
    except (yaml.YAMLError, ValueError, TypeError, AttributeError):
        emit_warning(f"{path}: its metadata is not valid, so its scores were not updated, nor its list of contents")
        return
    metadata = cast(ModelCardData, card.data)
    previous_results = metadata.eval_results or []
    user_results = [result for result in previous_results if result.dataset_type != DATASET_TYPE]
    results = build_val_results(record) + build_evaluation_results(evaluation) + user_results
    text = CONTENTS_BLOCK_PATTERN.sub(lambda _: contents_block, migrate_card_text(card.text, contents_block), count=1)
    if exists and results == previous_results and text == card.text:
        return
    if not metadata.license:
        for key, value in contents.build_metadata().items():
            metadata[key] = metadata.get(key) or value
    metadata.eval_results = results or None
    metadata.model_name = (metadata.model_name or MODEL_NAME) if results else None
    card.text = text
    write_atomic(path, card.content.encode(errors="surrogateescape"))


def format_card(record: BundleRecord, contents_block: str) -> str:
    settings = {"classes": record.classes, **record.provenance.model_dump(mode="json")}
    settings_text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None)
    # As an indented code block, so that class names are not interpreted as Markdown.
    return CARD_TEMPLATE.format(
        task_type=TASK_TYPE, contents_block=contents_block, settings=textwrap.indent(settings_text, "    ")
    )


def build_val_results(record: BundleRecord) -> list[EvalResult]:
    if record.val_iou is None:
        return []
    result = EvalResult(
        task_type=TASK_TYPE,
        dataset_type=DATASET_TYPE,
        dataset_name="the training dataset",
        dataset_config="validation",
        dataset_split="val",
        dataset_args={"step": record.step},
        metric_type="iou",
        metric_name=METRIC_NAMES["iou"],
        metric_value=round(record.val_iou, SCORE_DECIMALS),
    )
    return [result]


def build_evaluation_results(evaluation: dict[str, Any] | None) -> list[EvalResult]:
    """`evaluation` is the JSON result of `cpg3d evaluate --data`."""
    if not evaluation:
        return []
    return [
        EvalResult(
            task_type=TASK_TYPE,
            dataset_type=DATASET_TYPE,
            dataset_name=evaluation["dataset"]["source"],
            dataset_config="evaluation",
            dataset_split=evaluation["protocol"]["split"],
            dataset_args={key: evaluation[key] for key in ("samples", "protocol", "dataset", "bank")},
            metric_type=metric_type,
            metric_name=metric_name,
            metric_value=round(evaluation[metric_type], SCORE_DECIMALS),
        )
        for metric_type, metric_name in METRIC_NAMES.items()
    ]
