"""The model card: its scores follow the bundle, and the user's edits stay."""

import json
import shutil

import pytest
from huggingface_hub import EvalResult, ModelCard
from support import build_asymmetric_mesh, run_command

from cpg3d.bundle.data_terms import SHAPENET_TERMS
from cpg3d.bundle.format import load_record
from cpg3d.bundle.model_card import CONTENTS_BLOCK_PATTERN, write_card
from cpg3d.config.loading import load_config
from cpg3d.errors import CPG3DWarning


@pytest.fixture
def bundle(trained, tmp_path):
    return shutil.copytree(trained / "model", tmp_path / "bundle")


def read_scores(bundle):
    """Return the card's values, by dataset config and metric type."""
    results = ModelCard.load(bundle / "README.md").data.eval_results
    return {(result.dataset_config, result.metric_type): result.metric_value for result in results}


def test_the_card_has_the_scores_and_describes_the_bank(bundle, data, tmp_path):
    result_path = tmp_path / "result.json"
    run_command("evaluate", bundle, "--data", data, "--views", 1, "--no-baselines", "--card", "--json", result_path)
    result = json.loads(result_path.read_text())
    assert f"| train split | {result['bank']['shapes']} |\n| val split | 0 |" in (bundle / "README.md").read_text()
    assert read_scores(bundle) == {
        ("validation", "iou"): round(load_record(bundle).val_iou, 3),
        ("evaluation", "iou"): round(result["iou"], 3),
        ("evaluation", "fscore"): round(result["fscore"], 3),
    }


def test_added_lines_stay_and_a_change_of_the_bank_removes_the_evaluation(bundle, data, tmp_path):
    path = bundle / "README.md"
    write_card(bundle, load_record(bundle))
    edited_text = path.read_text().replace("license: other", "license: cc-by-4.0")
    edited_text = edited_text.replace("## Limits", "Trained on our chairs.\n    a command\n## Limits") + "Thanks!\n"
    path.write_text(edited_text)
    run_command("evaluate", bundle, "--data", data, "--views", 1, "--classes", "chair", "--card")
    assert ("evaluation", "iou") in read_scores(bundle)

    build_asymmetric_mesh().export(tmp_path / "new.stl")
    run_command("bank", "add", bundle, tmp_path / "new.stl")
    assert CONTENTS_BLOCK_PATTERN.sub("", path.read_text()) == CONTENTS_BLOCK_PATTERN.sub("", edited_text)
    assert "| `cpg3d bank add` | 1 |" in path.read_text()


def test_results_that_the_user_added_stay(bundle):
    card = ModelCard.load(bundle / "README.md")
    user_result = EvalResult("image-to-3d", "scans", "Scans", metric_type="chamfer", metric_value=0.5)
    card.data.eval_results.append(user_result)
    card.save(bundle / "README.md")
    write_card(bundle, load_record(bundle).model_copy(update={"val_iou": 0.9}))
    assert read_scores(bundle) == {("validation", "iou"): 0.9, (None, "chamfer"): 0.5}


def test_a_model_without_a_val_split_gets_a_card_without_scores(bundle):
    (bundle / "README.md").unlink()
    write_card(bundle, load_record(bundle).model_copy(update={"val_iou": None}))
    metadata = ModelCard.load(bundle / "README.md").data.to_dict()
    assert metadata.keys() == {"library_name", "pipeline_tag", "license", "license_name"}


def test_the_card_names_the_base_model_with_its_licence_and_the_terms_of_the_data(bundle):
    (bundle / "README.md").unlink()
    record = load_record(bundle)
    provenance = record.provenance.model_copy(update={"model": load_config("fast", []).model})
    write_card(bundle, record.model_copy(update={"provenance": provenance, "data_terms": [SHAPENET_TERMS]}))
    card = ModelCard.load(bundle / "README.md")
    base_model = "timm/vit_small_patch14_dinov2.lvd142m"
    assert card.data.base_model == [base_model]
    assert card.data.license_name == "research-only"
    assert f"base model {base_model}: apache-2.0\n    data: {SHAPENET_TERMS}" in card.text


def test_the_fixed_description_of_the_bank_in_an_older_card_is_replaced(bundle):
    paragraph = (
        "**The bank holds the training geometry.** Sharing this model shares them, under the terms\nof their data."
    )
    (bundle / "README.md").write_text(f"---\nlibrary_name: cpg3d\n---\nBefore.\n\n{paragraph}\n\nAfter.\n")
    write_card(bundle, load_record(bundle))
    assert (
        CONTENTS_BLOCK_PATTERN.sub("BLOCK", ModelCard.load(bundle / "README.md").text) == "Before.\n\nBLOCK\n\nAfter.\n"
    )


@pytest.mark.parametrize("metadata", ["tags: [unclosed", "- a list", "model-index: [3]"])
def test_a_card_with_invalid_metadata_is_left_unchanged(bundle, metadata):
    text = f"---\n{metadata}\n---\nNotes.\n"
    (bundle / "README.md").write_text(text)
    with pytest.warns(CPG3DWarning, match="its scores were not updated"):
        write_card(bundle, load_record(bundle))
    assert (bundle / "README.md").read_text() == text
