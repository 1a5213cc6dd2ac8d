"""What a bundle contains and under which terms, as the generated block and the licence metadata of its model card."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from cpg3d.bundle.format import RETRIEVER_FILE, TRAINING_SHAPES_FILE, BundleRecord, read_retriever_summary
from cpg3d.config.convert import PIXEL_BACKBONE
from cpg3d.escaping import escape_lines
from cpg3d.models.backbone import check_backbone_name
from cpg3d.retrieval.bank import BankItem

BLOCK_START = "<!-- cpg3d rewrites the text from here to the end marker -->"
BLOCK_END = "<!-- cpg3d end marker -->"
SPLIT_LABELS = {"train": "train split", "val": "val split", "test": "test split", "added": "`cpg3d bank add`"}
UNKNOWN_LICENCE = "unknown"
RESEARCH_ONLY_PATTERN = re.compile(r"research[^.]*\bonly|non-?commercial", re.IGNORECASE)


class CardContents:
    def __init__(self, directory: Path, record: BundleRecord) -> None:
        self.record = record
        self.bank_items: list[BankItem] = []
        model = record.provenance.model
        backbone_names = []
        if model.image_encoder and model.backbone.pretrained and "backbone" not in record.provenance.parts:
            backbone_names.append(model.backbone.name)
        if record.provenance.prior_set:
            retriever_backbone, self.bank_items = read_retriever_summary(directory / RETRIEVER_FILE)
            if retriever_backbone != PIXEL_BACKBONE:
                backbone_names.append(retriever_backbone)
        self.base_model_licences = {
            config.hf_hub_id: config.license or UNKNOWN_LICENCE
            for config in map(check_backbone_name, backbone_names)
            if config and config.hf_hub_id
        }
        """By Hub id, as timm records them."""

    def build_metadata(self) -> dict[str, Any]:
        """Return Hub metadata. The licence is `other`, since a base model's licence does not cover the data."""
        is_research_only = any(RESEARCH_ONLY_PATTERN.search(terms) for terms in self.record.data_terms)
        metadata = {
            "license": "other",
            "license_name": "research-only" if is_research_only else "base-model-and-data-terms",
            "base_model": list(self.base_model_licences),
            "base_model_licenses": self.base_model_licences,
            "data_terms": self.record.data_terms,
        }
        return {key: value for key, value in metadata.items() if value}

    def format_block(self) -> str:
        return "\n\n".join([BLOCK_START, *self._format_geometry(), *self._format_terms(), BLOCK_END])

    def _format_geometry(self) -> list[str]:
        if self.bank_items:
            counts: Counter[str] = Counter(item.split for item in self.bank_items)
            resolution = max(item.resolution for item in self.bank_items)
            rows = [f"| {label} | {counts[split]} |" for split, label in SPLIT_LABELS.items()]
            paragraphs = [
                f"**This bundle holds the geometry of {len(self.bank_items)} shapes.** `{RETRIEVER_FILE}` has the id, "
                f"class, file name, size and grid (up to {resolution}^3) of each. Sharing the bundle shares them. "
                "`cpg3d bank list` prints them, and `cpg3d bank remove` deletes them.",
                "\n".join(["| origin | shapes |", "|---|---|", *rows]),
            ]
        else:
            paragraphs = ["**This bundle has no bank, and holds no shape's grid.**"]
        if self.record.has_training_shapes:
            paragraphs.append(
                f"`{TRAINING_SHAPES_FILE}` has the id and a 256-byte sketch of each training shape, for evaluation's "
                "leak check. The model works without it."
            )
        return paragraphs

    def _format_terms(self) -> list[str]:
        lines = [f"base model {name}: {licence}" for name, licence in self.base_model_licences.items()]
        lines += [f"data: {' '.join(terms.split())}" for terms in self.record.data_terms or ["no terms were recorded"]]
        # As an indented code block, so that a recipe's text is not interpreted as Markdown.
        terms_block = "\n".join(f"    {escape_lines(line)}" for line in lines)
        return ["**Terms.** These apply to the weights and the geometry. Added shapes keep their own.", terms_block]
