import json
import re
from pathlib import Path

import pytest
from support import TOY_CONFIG, load_toy_config, read_directory, run_command, run_shard

from cpg3d.experiments.studies import STUDIES
from cpg3d.experiments.trials import build_comparison_table, hash_trial
from cpg3d.storage.reader import DatasetReader


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    """A dataset whose parent directory also holds the studies' output directory, `runs`."""
    path = tmp_path_factory.mktemp("studies") / "data"
    run_shard("synthetic", "--out", path, "--shapes", 96, "--views", 1, "--resolutions", 32, "--retriever-steps", 3)
    return path


def run_study_command(name, data, *arguments):
    options = ("--config", TOY_CONFIG, "--out", data.parent / "runs")
    run_command("study", name, *options, f"data.path={data}", "train.max_steps=1", "train.batch_size=4", *arguments)


def find_result_paths(output):
    return [Path(path) for path in re.findall("scores: (.*)", output)]


def assert_table_matches_study(name, data, output):
    table_lines = output.split("──\n")[1].split("\n\n")[0].splitlines()
    labels = [line.split("  ")[0].strip() for line in table_lines]
    assert labels == [row.label for row in STUDIES[name]]
    latex = (data.parent / f"runs/{name}.tex").read_text()
    assert latex.count(r"\\") == 1 + len(STUDIES[name])


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name == "structure" else pytest.mark.slow) for name in STUDIES if name != "unseen"],
)
def test_study_reports_every_row(name, small_data, capsys):
    run_study_command(name, small_data, "--seeds", 1)
    assert_table_matches_study(name, small_data, capsys.readouterr().out)


def test_unseen_study_evaluates_one_model_with_and_without_the_classes_in_the_bank(small_data, capsys):
    run_study_command("unseen", small_data, "--seeds", 1, "data.without_classes=[lamp, bed]")
    output = capsys.readouterr().out
    assert_table_matches_study("unseen", small_data, output)

    reduced_result, refitted_result, _ = (json.loads(path.read_text()) for path in find_result_paths(output))
    assert set(reduced_result["classes"]) <= {"lamp", "bed"}
    assert reduced_result["model"] == refitted_result["model"]
    assert reduced_result["protocol"]["priors"] is None
    assert refitted_result["protocol"]["priors"] == "v1"
    dataset = DatasetReader(small_data)
    prior_indices = dataset.read_prior_indices(reduced_result["model"]["provenance"]["prior_set"])
    assert not dataset.get_class_mask(["lamp", "bed"])[prior_indices].any()
    assert dataset.select_prior_set(None) == "v1"


@pytest.mark.slow
def test_adding_a_seed_repeats_no_finished_run(small_data):
    run_study_command("printed", small_data, "--seeds", 1)
    files_before = read_directory(small_data.parent / "runs")
    run_study_command("printed", small_data, "--seeds", 2)
    files_after = read_directory(small_data.parent / "runs")
    assert [str(path) for path in files_before if files_after[path] != files_before[path]] == ["printed.tex"]
    new_runs = {path.parts[0] for path in files_after} - {path.parts[0] for path in files_before}
    assert len(new_runs) == 3


def test_changing_the_logging_interval_retrains_nothing(small_data):
    run_study_command("printed", small_data, "--seeds", 1)
    files_before = read_directory(small_data.parent / "runs")
    run_study_command("printed", small_data, "--seeds", 1, "train.log_every_steps=7")
    assert read_directory(small_data.parent / "runs") == files_before


def test_trial_hash_depends_on_the_selected_prior_set(data_with_two_prior_sets):
    dataset = DatasetReader(data_with_two_prior_sets)
    first_hash = hash_trial(load_toy_config(dataset.root, "data.priors=v1"), dataset)
    second_hash = hash_trial(load_toy_config(dataset.root, "data.priors=v2"), dataset)
    default_hash = hash_trial(load_toy_config(dataset.root), dataset)
    assert first_hash != second_hash == default_hash


def test_trial_hash_depends_on_the_initial_backbone_weights(data, tmp_path):
    dataset = DatasetReader(data)
    config = load_toy_config(data, f"model.backbone.weights={tmp_path}")
    assert hash_trial(config, dataset) != hash_trial(load_toy_config(data), dataset)


def test_differences_are_paired_by_seed_and_sample():
    def build_result(iou_offset):
        scores = [[index / 100 + iou_offset, 0.5] for index in range(50)]
        return {"sample_scores": scores, "sample_shapes": list(range(50)), "peak_memory_gb": 1.5}

    results = {"a": [build_result(0), build_result(0.2)], "b": [build_result(0.01), build_result(0.21)]}
    expected_row = ["b", "0.355", "+0.010 (+0.010 to +0.010)", "0.500", "+0.000 (+0.000 to +0.000)", "1.50"]
    assert build_comparison_table(results).rows[1] == expected_row


def test_edited_latex_table_is_not_overwritten(small_data):
    run_study_command("printed", small_data, "--seeds", 1)
    table_path = small_data.parent / "runs/printed.tex"
    edited_text = table_path.read_text() + "% user comment"
    table_path.write_text(edited_text)
    run_study_command("printed", small_data, "--seeds", 1)
    assert table_path.read_text() == edited_text
    # Restore an unedited table for the other tests that share this directory.
    table_path.with_name("printed-2.tex").replace(table_path)


@pytest.mark.slow
def test_sweep_runs_each_combination_and_compare_lists_differing_settings(small_data, capsys):
    run_study_command("optim.lr=1e-3,3e-3", small_data, "model.skips=[1, 2],[4]", "--seeds", 1)
    output = capsys.readouterr().out
    assert "optim.lr=3e-3 model.skips=[1, 2]" in output
    assert " val shapes at 32^3" in output

    result_paths = find_result_paths(output)
    runs = [path.parent for path in result_paths]
    run_command("compare", *runs, runs[0] / "model", "--data", small_data, "--split", "val")
    table_lines = capsys.readouterr().out.split("done in")[-1].splitlines()[1:8]
    header, _, *rows = (re.split(r"\s\s+", line.strip()) for line in table_lines)
    assert header == ["run", "val IoU", "IoU", "95%", "F@1%", "Chamfer", "step", "model.skips", "optim.lr"]
    expected_settings = [["[1, 2]", "0.001"], ["[4]", "0.001"], ["[1, 2]", "0.003"], ["[4]", "0.003"], ["[1, 2]", "?"]]
    assert [row[-2:] for row in rows] == expected_settings
    expected_ious = [f"{json.loads(path.read_text())['iou']:.3f}" for path in result_paths]
    assert [row[header.index("IoU")] for row in rows[:4]] == expected_ious


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [("strukture", "no study"), ("optim.lr=1", "several values"), ("train.seed=1,2", "cannot be swept")],
)
def test_invalid_study_or_sweep_is_refused(argument, expected_message, small_data):
    with pytest.raises(SystemExit, match=expected_message):
        run_study_command(argument, small_data)
